"""Calls that the virtual GPU runs by itself, once the hook has seen their like."""

import sys

import pytest
import torch
from _vramscope._agent.operators.hook import Hook
from _vramscope._agent.values.computing import memory

#: More than it takes to learn a call.
REPEATS = 5


def unknown(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="cuda")


def hooked(work):
    """How many of the operators of `work` reach Python."""
    calls = []
    sys.setprofile(
        lambda frame, event, _: calls.append(event == "call" and frame.f_code is Hook.__call__.__code__)
    )
    try:
        work()
    finally:
        sys.setprofile(None)
    return sum(calls)


def milliseconds(work):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    start.record()
    work()
    end.record()
    return start.elapsed_time(end)


@pytest.mark.parametrize(
    "work",
    [
        lambda x: (x @ x).softmax(-1) * 2,
        lambda x: torch.cat([x, x], 1).float(),
        lambda x: torch._foreach_mul_([x, x.clone()], 0.5),
        lambda x: torch.nn.functional.layer_norm(x, x.shape[1:]),
        lambda _: torch.ones(3) + 1,
    ],
)
def test_a_call_that_was_seen_runs_no_python_and_takes_the_same_time(work):
    x = unknown(1032, 1032)
    times = [milliseconds(lambda: work(x)) for _ in range(REPEATS)]
    assert times == pytest.approx(times[:1] * REPEATS, rel=1e-3)
    assert hooked(lambda: work(x)) == 0


def test_inputs_with_values_are_still_computed():
    assert hooked(lambda: torch.arange(3.0, device="cuda") * 2) > 0
    for _ in range(REPEATS):
        unknown(3, dtype=torch.float32) * 2
    assert (torch.arange(3.0, device="cuda") * 2).tolist() == [0, 2, 4]


@pytest.mark.parametrize(
    "overwrite",
    [
        lambda known, other: known.add_(other),
        lambda known, other: torch.add(other, other, out=known.resize_(0)),
        lambda known, other: torch._foreach_add_([other.clone(), known], [other, other]),
    ],
)
def test_what_it_writes_loses_its_values_and_no_more(overwrite):
    for _ in range(REPEATS):
        both = torch.ones(2, 5, dtype=torch.float16, device="cuda")
        overwrite(both[0], unknown(5))
        assert [memory.level(row) for row in both] == [memory.UNKNOWN, memory.KNOWN]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_the_bytes_that_it_writes_follow_the_dtype(dtype):
    for _ in range(REPEATS):
        three = torch.ones(3, dtype=dtype, device="cuda")
        three[:2].add_(unknown(2, dtype=dtype))
        assert [memory.level(each) for each in three] == [memory.UNKNOWN, memory.UNKNOWN, memory.KNOWN]


def test_an_error_within_it_is_the_programs_and_leaves_nothing_open():
    x = unknown(1 << 28)
    times = [milliseconds(lambda: x * 2) for _ in range(REPEATS)]
    torch.cuda.empty_cache()
    filler = unknown(torch.cuda.mem_get_info()[0] - (1 << 25), dtype=torch.int8)
    with pytest.raises(torch.OutOfMemoryError):
        x * 2
    del filler
    torch.cuda.empty_cache()
    assert milliseconds(lambda: x * 2) == pytest.approx(times[0], rel=1e-3)
    assert memory.watch(0) == 0


def test_a_setting_that_changes_a_time_is_followed(request):
    x = unknown(4096, 4096, dtype=torch.float32)
    exact = min(milliseconds(lambda: x @ x) for _ in range(REPEATS))
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    assert milliseconds(lambda: x @ x) < exact / 3

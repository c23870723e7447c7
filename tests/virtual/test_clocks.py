"""The virtual clock, as a program sees it through CUDA's events."""

import importlib
import threading

import pytest
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from vramscope._worker.measuring import clocks

HALF = {"device": "cuda", "dtype": torch.bfloat16}
#: About half a second on an H100.
CYCLES = 1_000_000_000


def seconds(work):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def test_a_cuda_call_is_timed_by_events_between_two_synchronises(flagged):
    torch.cuda._sleep(5 * CYCLES)
    sample = clocks.sample(clocks.CudaClock(), lambda: torch.cuda._sleep(CYCLES), generating=False)
    assert (sample.seconds, flagged()) == (pytest.approx(0.5, rel=0.05), {"virtual_time"})


def test_a_large_product_runs_near_the_published_rate_of_its_dtype():
    def teraflops(dtype):
        matrix = torch.empty(8192, 8192, device="cuda", dtype=dtype)
        return 2 * 8192**3 / seconds(lambda: matrix @ matrix) / 1e12

    assert teraflops(torch.bfloat16) == pytest.approx(620, rel=0.05)
    assert teraflops(torch.float32) == pytest.approx(52, rel=0.1)
    torch.set_float32_matmul_precision("high")
    try:
        assert teraflops(torch.float32) == pytest.approx(teraflops(torch.bfloat16) / 2, rel=0.05)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("is_transposed", [False, True])
def test_packed_weights_are_unpacked_for_a_gradient_and_not_for_a_pass_that_is_recomputed(is_transposed):
    packing = importlib.import_module("_vramscope._agent.timing.packing")
    # They are large enough that the host's time to call cuBLAS does not show.
    whole, packed = (torch.empty(1 << 16, 1 << 16, **HALF) for _ in range(2))
    packing.declare(packed, packing.Packing(4, is_transposed=is_transposed))
    row = torch.empty(1, 1 << 16, **HALF, requires_grad=True)

    def layer(row, weight=packed):
        return (row @ weight if is_transposed else functional.linear(row, weight)).relu()

    def backward(output):
        return seconds(lambda: output.backward(output))

    plain = seconds(lambda: layer(row, whole))
    assert seconds(lambda: layer(row)) == pytest.approx(plain / 4, rel=0.1)
    assert backward(layer(row)) == pytest.approx((1 / 4 + 1 + 1) * plain, rel=0.1)
    again = backward(checkpoint(layer, row, use_reentrant=False)) - backward(layer(row))
    assert again == pytest.approx(plain / 4, rel=0.1)


def test_a_kernel_that_broadcasts_is_slower_than_its_bytes():
    rows, scale = torch.empty(1 << 15, 8192, **HALF), torch.empty(8192, **HALF)
    plain = seconds(lambda: rows * 2)
    assert 2 * rows.nbytes / plain == pytest.approx(3e12, rel=0.15)
    assert seconds(lambda: rows * scale) > 2 * plain


def test_a_lookup_costs_what_it_picks_and_not_the_table():
    table, picks = torch.empty(1 << 20, 1024, **HALF), torch.zeros(8, dtype=torch.long, device="cuda")
    assert seconds(lambda: functional.embedding(picks, table)) < 1e-4


def test_attention_is_timed_by_its_backend_its_mask_and_its_direction():
    q = torch.empty(2, 16, 8192, 128, **HALF, requires_grad=True)

    def attend(backend, is_causal=True):
        with sdpa_kernel(backend):
            return functional.scaled_dot_product_attention(q, q, q, is_causal=is_causal)

    flops = 2 * 2 * 16 * 8192**2 * 128
    flash = seconds(lambda: attend(SDPBackend.FLASH_ATTENTION))
    assert flops / flash == pytest.approx(322e12, rel=0.15)
    assert seconds(lambda: attend(SDPBackend.FLASH_ATTENTION, False)) == pytest.approx(2 * flash, rel=0.1)
    assert seconds(lambda: attend(SDPBackend.EFFICIENT_ATTENTION)) > 1.3 * flash
    output = attend(SDPBackend.FLASH_ATTENTION)
    assert 2.5 * flash < seconds(lambda: output.backward(output)) < 3.5 * flash


def test_an_operator_is_timed_under_the_compilers_dispatcher():
    matrix = torch.empty(8192, 8192, device="cuda", dtype=torch.bfloat16)
    with enable_python_dispatcher():
        under_it = [seconds(lambda: matrix @ matrix * 2) for _ in range(3)]
    assert under_it == pytest.approx([seconds(lambda: matrix @ matrix * 2)] * 3, rel=0.01)


def test_a_transposed_convolution_takes_as_long_as_the_gradient_that_it_is():
    def empty(*shape):
        return torch.empty(shape, device="cuda", dtype=torch.half)

    large, small, weight = empty(64, 256, 64, 64), empty(64, 256, 32, 32), empty(256, 1, 2, 2)
    settings = {"stride": 2, "groups": 256}
    transposed = seconds(lambda: torch.conv_transpose2d(small, weight, **settings))
    gradient = seconds(lambda: torch.nn.grad.conv2d_input(large.shape, weight, small, **settings))
    assert transposed == pytest.approx(gradient, rel=0.15)
    assert transposed > 2 * seconds(lambda: torch.conv2d(large, weight, **settings))


def test_a_graph_takes_the_hosts_time_away():
    small = torch.empty(64, **HALF)

    def work():
        for _ in range(200):
            small.mul_(2)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    assert 200 * 1e-6 < seconds(graph.replay) < seconds(work) / 1.5
    assert seconds(work) == pytest.approx(200 * 4e-6, rel=0.05)


def test_a_copy_on_another_stream_hides_behind_a_kernel():
    side, pinned = torch.cuda.Stream(), torch.empty(1 << 28, dtype=torch.uint8, pin_memory=True)
    matrix = torch.empty(16384, 16384, **HALF)

    def both():
        with torch.cuda.stream(side):
            pinned.cuda(non_blocking=True)
        matrix @ matrix
        torch.cuda.current_stream().wait_stream(side)

    copy, product = seconds(lambda: pinned.cuda(non_blocking=True)), seconds(lambda: matrix @ matrix)
    assert pinned.nbytes / copy == pytest.approx(51e9, rel=0.05)
    assert seconds(both) == pytest.approx(max(copy, product), rel=0.02)


def test_an_event_is_pending_until_the_program_waits_for_it():
    event, seen = torch.cuda.Event(), []
    torch.cuda._sleep(CYCLES)
    event.record()
    watchdog = threading.Thread(target=lambda: seen.append(event.query()))
    watchdog.start()
    watchdog.join()
    assert (seen, event.query(), torch.cuda.current_stream().query()) == ([True], False, False)
    assert any(event.query() for _ in range(20))
    assert torch.cuda.current_stream().query()


def test_events_can_be_read_without_a_wait():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    torch.cuda._sleep(CYCLES)
    end.record()
    assert start.elapsed_time(end) == pytest.approx(500, rel=0.05)


def test_a_stub_takes_the_time_of_its_work_and_cannot_do_without_it():
    stubs = importlib.import_module("_vramscope._agent.stubs")
    work = importlib.import_module("_vramscope._protocol.work")
    sleep = stubs.stub(lambda: stubs.Launch("sleep", work.Spin(CYCLES), "result"))
    assert (seconds(sleep), sleep()) == (pytest.approx(0.5, rel=0.05), "result")
    with pytest.raises(TypeError, match="must return a Launch"):
        stubs.stub(torch.empty_like)(torch.empty(1, **HALF))


@pytest.mark.parametrize("inplace", [False, True])
def test_the_rotary_stub_reads_and_writes_its_input(inplace):
    rotary = importlib.import_module("_vramscope._agent.attention.stubs.rotary")
    x = torch.empty(8, 8192, 32, 128, **HALF)
    taken = seconds(lambda: rotary.apply_rotary_emb(x, x, x, inplace=inplace))
    assert 2 * x.nbytes / taken == pytest.approx(3e12, rel=0.15)

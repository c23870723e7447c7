"""The API's figures against `torch.cuda`'s own. `test_api.py` runs these on two virtual cards, in each of
the ways that the API can find itself."""

import asyncio
import contextlib
import logging
import pickle
import threading
from functools import partial

import pytest
import torch
import vramscope
from torch import nn

MIB = 1 << 20
CONTEXT = 676 * MIB


def block(mebibytes, device="cuda"):
    return torch.empty(mebibytes * MIB, dtype=torch.uint8, device=device)


@pytest.fixture(autouse=True)
def empty_cache():
    torch.cuda.empty_cache()


def test_nothing_starts_cuda():
    with vramscope.track() as tracker, vramscope.track(device=5) as absent:
        assert vramscope.usage(1) == vramscope.Usage(0, 0, 0)
        assert not torch.cuda.is_initialized()
        block(64)
    assert (tracker.peak_allocated, vramscope.usage(1)) == (64 * MIB, vramscope.Usage(0, 0, 0))
    with pytest.raises(ValueError, match="no device cuda:5"):
        print(absent.peak_allocated)


@pytest.mark.parametrize("device", [0, 1, "cuda:1", "1", torch.device("cuda", 0), None, "auto", "cuda"])
def test_usage_is_each_cards_own(device):
    held = [block(100, 0), block(300, 1)]
    block(40, 0), block(60, 1)
    index = 0 if device in (None, "auto", "cuda", 0, torch.device("cuda", 0)) else 1
    found = vramscope.usage(device)
    assert found.allocated == torch.cuda.memory_allocated(index) == held[index].nbytes
    assert (found.reserved, found.misc) == (torch.cuda.memory_reserved(index), CONTEXT)
    assert vramscope.usage("cpu") == vramscope.Usage()


@pytest.mark.parametrize("call", [vramscope.usage, vramscope.track, partial(vramscope.Collector, nn.ReLU())])
def test_a_device_that_is_not_there_is_an_error(call):
    with pytest.raises(ValueError, match="no device cuda:5"):
        call(device=5)


def test_hidden_process_ids_give_the_cards_total(monkeypatch, caplog):
    held = block(100)
    monkeypatch.setenv("VRAMSCOPE_HIDE_PIDS", "1")
    with caplog.at_level(logging.INFO):
        found = vramscope.log_usage(logging.getLogger(), "at 100%")
    assert (found.misc, found.card_used) == (None, held.nbytes + CONTEXT)
    assert "process ids are hidden" in caplog.text


def test_block_usage_agrees_with_the_snapshot():
    held = block(30, 1)
    block(90, 1)
    assert vramscope.block_usage(1) == vramscope.BlockUsage(held.nbytes / (120 * MIB), 90 * MIB)
    assert vramscope.block_usage(0) == vramscope.BlockUsage(0, 0)


def test_track_nests_and_leaves_pytorchs_counters_alone():
    block(1000)
    torch.cuda.empty_cache()
    held = block(10)
    with vramscope.track() as outer:
        block(200)
        with vramscope.track() as inner, outer.phase("small"):
            block(20)
        for size in (50, 30):
            with outer.phase("step"):
                block(size)
        assert torch.cuda.max_memory_allocated() == 1000 * MIB
        torch.cuda.reset_peak_memory_stats()
        assert outer.peak_allocated == held.nbytes + 200 * MIB
    block(500)
    assert (outer.peak_allocated, inner.peak_allocated, inner.peak_reserved) == (
        210 * MIB,
        30 * MIB,
        210 * MIB,
    )
    assert outer.phases["step"] == vramscope.Phase(2, 60 * MIB, 210 * MIB)
    (run,) = outer.report.to_dict()["runs"]
    assert (run["devices"][0]["peak_process"], run["caveats"]) == (210 * MIB + CONTEXT, [])


def test_track_covers_the_whole_of_an_async_generator():
    @vramscope.track
    async def stream():
        yield 1
        block(500)
        yield 2

    async def drain():
        return [each async for each in stream()]

    assert (asyncio.run(drain()), stream.tracker.peak_allocated) == ([1, 2], 500 * MIB)


def test_blocks_in_two_threads_keep_their_own_peaks():
    tracker, second_began, first_ended = vramscope.track(), threading.Event(), threading.Event()

    def second():
        with tracker:
            second_began.set()
            first_ended.wait()

    with tracker:
        block(1000)
        (thread := threading.Thread(target=second)).start()
        second_began.wait()
        first = tracker.peak_allocated
    first_ended.set()
    thread.join()
    assert (first, tracker.peak_allocated) == (1000 * MIB, 0)


def test_calls_that_overlap_in_one_thread_keep_their_own_peaks():
    @vramscope.track
    def serve(mebibytes):
        block(mebibytes)
        yield

    large, small = serve(1000), serve(2)
    for call in (large, small, large, small):
        next(call, None)
    assert serve.tracker.peak_allocated == 2 * MIB


def test_an_out_of_memory_error_that_is_caught_makes_that_card_tight():
    with vramscope.track() as both, vramscope.track(device=1) as other:
        block(1, 1)
        with contextlib.suppress(torch.OutOfMemoryError):
            block(99_000, 0)
    with vramscope.track() as later:
        block(1)
    assert [each.report.runs[0].verdict for each in (both, other, later)] == ["tight", "fits", "fits"]
    assert "caught the error" in str(both.report)


def test_track_equals_pytorchs_peaks_over_a_training_step_on_the_second_card():
    model = nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024)).to(1)
    torch.cuda.reset_peak_memory_stats(1)

    @vramscope.track(device="cuda:1")
    def step():
        model(torch.empty(8192, 1024, device=1)).sum().backward()

    step()
    assert step.tracker.peak_allocated == torch.cuda.max_memory_allocated(1)
    assert step.tracker.peak_reserved == torch.cuda.max_memory_reserved(1)
    assert "step peaked at" in str(step.tracker.report)


def test_running_out_saves_a_snapshot(tmp_path):
    with pytest.raises(torch.OutOfMemoryError), vramscope.track(on_oom=tmp_path / "{rank}.pickle") as tracker:
        [block(30_000) for _ in range(3)]
    trace = pickle.loads((tmp_path / "0.pickle").read_bytes())["device_traces"][0]
    assert [event["action"] for event in trace if event["action"] in ("alloc", "oom")] == [
        "alloc",
        "alloc",
        "oom",
    ]
    assert tracker.report.to_dict()["runs"][0]["verdict"] == "oom"
    assert not torch._C._cuda_isHistoryEnabled()

    with vramscope.track(on_oom=tmp_path / "unused.pickle"):
        block(1)
    assert not (tmp_path / "unused.pickle").exists()


def test_the_collector_tells_model_data_from_the_peak():
    model = nn.Linear(1024, 1024, bias=False).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    collector = vramscope.Collector(model, optimizer)
    peaks = []

    def sample():
        collector.sample()
        peaks.append(torch.cuda.max_memory_allocated())
        torch.cuda.reset_peak_memory_stats()

    torch.cuda.reset_peak_memory_stats()
    collector.start()
    block(100)
    sample()
    model(torch.empty(8, 1024, device="cuda")).sum().backward()
    sample()
    optimizer.step()
    sample()
    collector.finish()
    assert [each.model_data for each in collector.samples] == [4 * MIB, 8 * MIB, 16 * MIB]
    assert [each.overall for each in collector.samples] == peaks

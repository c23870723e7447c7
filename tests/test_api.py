import asyncio
import copy
import csv
import io
import json
import logging
import random
import re
import socket
import subprocess
import sys

import numpy
import pytest
import torch
import vramscope
from conftest import ROOT
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

MIB = 1 << 20

#: Keeps the virtual GPU and drops the probe and the agent, which is how plain `python` runs on a real card.
PLAIN = ["sh", "-c", 'unset VRAMSCOPE_RECORD PYTHONPATH; LD_PRELOAD=${LD_PRELOAD%%:*} exec "$@"', "sh"]


@pytest.mark.parametrize(
    "wrapper",
    [[], pytest.param(PLAIN, marks=pytest.mark.slow), [*PLAIN, "env", "CUDA_VISIBLE_DEVICES=2,0"]],
    ids=["probe", "plain", "plain and reordered"],
)
def test_every_figure_equals_pytorchs_own(cli, wrapper):
    tests = [sys.executable, "-m", "pytest", "-q", "--tb=short", ROOT / "tests/api_on_gpu.py"]
    outcome = cli("run", "--gpu", "h100", "--count", 3, "--", *wrapper, *tests)
    assert re.search(r"\b\d\d passed", outcome.stdout), outcome.stdout
    assert outcome.status == 0, outcome.stdout


def test_another_process_is_not_our_misc(cli):
    outcome = cli.run("""
        import subprocess, sys, torch
        held = torch.empty(1 << 30, device="cuda")
        code = "import torch, vramscope; torch.ones(1, device='cuda'); print(vramscope.usage().misc)"
        subprocess.run([sys.executable, "-c", code])
    """)
    assert outcome.printed == 676 * MIB


def test_a_mig_instance_is_found_beside_a_lost_card(cli, odd_cards):
    source = """
        import json, torch, vramscope
        with vramscope.track() as tracker:
            held = [torch.empty(card * 20 << 20, dtype=torch.uint8, device=card) for card in (1, 2)]
        peaks = [device["peak_process"] for device in tracker.report.to_dict()["runs"][0]["devices"]]
        print(json.dumps([peaks, [vramscope.usage(card).misc for card in (1, 2)]]))
    """
    program = [*odd_cards("lms"), sys.executable, cli.write("train.py", source)]
    peaks, misc = cli("run", "--gpu", "h100", "--count", 3, "--", *program).printed
    assert misc[0] == misc[1] > 0
    assert peaks == [misc[0] + 20 * MIB, misc[0] + 40 * MIB]


def test_failing_nvml_and_an_unhooked_allocator_are_flagged(cli):
    outcome = cli.run("""
        import json, warnings, torch, vramscope
        vramscope._devices.uuid = lambda index: "gone"
        vramscope._peaks._ALLOCATOR_LIBRARY = "librenamed.so"
        with vramscope.track() as tracker, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.empty(1024, device="cuda")
            misc = [vramscope.usage().misc for _ in range(3)]
        (run,) = tracker.report.to_dict()["runs"]
        print(json.dumps([misc, len(caught), tracker.peak_allocated, run["caveats"][0]["kind"]]))
    """)
    assert outcome.printed == [[None] * 3, 1, 4096, "unmeasured"]


def test_importing_and_asking_do_not_import_torch():
    code = (
        "import sys, vramscope as v; print(v.usage(), v.block_usage().active_ratio, 'torch' in sys.modules)"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", code])
        == b"0 B allocated, 0 B cache, 0 B misc 0.0 False\n"
    )


@pytest.mark.parametrize(
    "device", [None, "auto", "cpu", 0, "cuda:3", torch.device("cpu"), torch.device("cuda")]
)
@pytest.mark.filterwarnings("ignore:No GPU was used")
def test_every_call_is_harmless_with_no_gpu(device, tmp_path):
    with vramscope.track(device=device, on_oom=tmp_path / "unused") as tracker:
        assert vramscope.usage(device) == vramscope.Usage(0, 0, 0)
        assert vramscope.block_usage(device) == vramscope.BlockUsage(0, 0)
    assert (tracker.peak_allocated, tracker.peak_reserved) == (0, 0)
    assert vramscope.gather_usage(device).worst.rank == 0


@pytest.mark.parametrize("device", ["gpu", "cuda:", "cuda:x", -1, "", 1.5, True])
def test_what_is_no_device_is_refused(device):
    with pytest.raises(ValueError, match="is not a device"):
        vramscope.usage(device)


def test_the_log_line_is_the_callers(caplog):
    with caplog.at_level(logging.INFO):
        vramscope.log_usage(logging.getLogger("job"), "after 100%s load")
    (record,) = caplog.records
    assert record.getMessage() == "GPU memory after 100%s load: 0 B allocated, 0 B cache, 0 B misc"
    assert record.funcName == "test_the_log_line_is_the_callers"


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_shared_parameters_count_once(device):
    with torch.device(device):
        model = nn.Sequential(
            nn.Embedding(100, 8), nn.BatchNorm1d(8).half(), nn.Linear(8, 100), nn.LazyLinear(3)
        )
    model[2].weight = model[0].weight
    model[0].requires_grad_(False)
    size = vramscope.model_size(model)
    assert (size.parameters, size.trainable, size.bytes, size.buffer_bytes) == (916, 116, 3632, 40)
    assert size.bytes_by_dtype == {torch.float32: 3600, torch.float16: 32}
    assert (size.largest_module, size.largest_module_name) == (900, "2")
    assert vramscope.model_size(nn.ReLU()).largest_module == 0


def test_counts_are_formatted():
    counts = [0, 999, 1_500_000_000, 7e9, -1200]
    assert list(map(vramscope.format_count, counts)) == ["0", "999", "1.5B", "7B", "-1.2K"]


def test_track_sees_the_host_and_its_report_saves_and_shows(tmp_path):
    with vramscope.track("<b>load</b>") as tracker:
        before = tracker.peak_resident
        with tracker.phase("fill"):
            held = torch.ones(200 * MIB, dtype=torch.uint8)
    assert tracker.peak_resident - before > held.nbytes * 0.9
    tracker.report.save(tmp_path / "new/report.json")
    assert json.loads((tmp_path / "new/report.json").read_text())["runs"][0]["phases"][0]["name"] == "fill"
    assert "<b>" not in tracker.report._repr_html_()
    with pytest.raises(ValueError, match=r"Use \.json"):
        tracker.report.save(tmp_path / "report.xlsx")


def test_the_decorator_covers_the_whole_of_a_coroutine_and_a_generator():
    @vramscope.track
    async def waits():
        with waits.tracker.phase("inside"):
            return 1

    @vramscope.track()
    def yields():
        yield 2
        with yields.tracker.phase("inside"):
            yield 3

    assert [asyncio.run(waits()), *yields()] == [1, 2, 3]
    assert waits.tracker.phases["inside"].calls == yields.tracker.phases["inside"].calls == 1


def test_a_tracked_async_generator_gets_what_is_sent_and_thrown_and_may_be_left_early():
    seen = []

    @vramscope.track
    async def echo():
        try:
            yield (yield "first")
        except KeyError:
            yield "caught"
        finally:
            seen.append("closed")

    async def drive():
        stream = echo()
        seen.extend([await anext(stream), await stream.asend("sent"), await stream.athrow(KeyError())])
        await stream.aclose()

    asyncio.run(drive())
    assert seen == ["first", "sent", "caught", "closed"]
    assert echo.tracker.report.runs[0].verdict == "fits"


def test_a_copy_of_a_model_has_none_of_the_collectors_hooks():
    model = nn.Sequential(nn.Linear(4, 4))
    model[0].register_forward_hook(print)
    collector = vramscope.Collector(model).attach()
    collector.start()
    torch.save(model, saved := io.BytesIO())
    assert b"vramscope" not in saved.getvalue()
    for twin in (torch.load(io.BytesIO(saved.getvalue()), weights_only=False), copy.deepcopy(model)):
        twin(torch.ones(4))
        assert (list(twin[0]._forward_hooks.values()), len(collector)) == ([print], 0)
        assert not twin[0]._forward_pre_hooks_with_kwargs
    model(torch.ones(4))
    assert len(collector) == 2


def test_the_collector_plays_its_samples_back():
    model = nn.Linear(10, 10, bias=False)
    collector = vramscope.Collector(model)
    assert collector.sample() is None
    collector.start()
    first = collector.sample()
    model(torch.ones(10)).sum().backward()
    second = collector.sample()
    collector.finish()
    collector.sample()

    assert [collector.fetch(), collector.fetch()] == [first, second]
    assert (first.model_data, first.overall, first.host_model_data, second.host_model_data) == (
        0,
        0,
        400,
        800,
    )
    with pytest.raises(IndexError, match="rewind"):
        collector.fetch()
    collector.rewind()
    assert collector.fetch() is first
    collector.clear()
    with pytest.raises(IndexError, match="start"):
        collector.fetch()


def test_attach_samples_around_each_module_even_one_that_works_in_place():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 4))
    collector = vramscope.Collector(model).attach()
    collector.start()
    model(torch.ones(2, 4)).sum().backward()
    passes = [("forward", "012"), ("backward", "210")]
    expected = [
        f"{when} {name} {way}" for way, names in passes for name in names for when in ("before", "after")
    ]
    assert [sample.label for sample in collector.samples] == expected
    assert collector.samples[-1].host_model_data == 2 * collector.samples[0].host_model_data
    collector.detach()
    model(torch.ones(2, 4))
    assert len(collector) == 12


def test_seeding_repeats_every_generator(monkeypatch):
    def draw(**options):
        vramscope.seed_all(1 << 40, **options)
        return random.random(), numpy.random.rand(), torch.rand(1).item()

    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")
    assert draw() == draw(deterministic=True)
    assert torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(False)


def test_no_dispatch_hides_operators_from_a_mode():
    seen = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    ones = torch.ones(1)
    with Spy():
        with vramscope.no_dispatch():
            ones.neg()
        ones.abs()
    assert seen == [torch.ops.aten.abs.default]


JOB = """
    import time, torch, vramscope
    place = vramscope.init_distributed("gloo")
    assert vramscope.init_distributed() == place
    if torch.cuda.is_available():
        torch.empty((1 + place.rank) << 20, device=place.local_rank)
    if place.rank == 1:
        vramscope.print_rank_0("only rank 1 got here")
    table = vramscope.gather_usage(place.local_rank)
    assert (table is None) == (place.rank == 1)
    vramscope.print_rank_0(table)
    # torch 2.6 can deadlock if the group goes while gloo's thread still holds the last tensors.
    time.sleep(0.5)
    torch.distributed.destroy_process_group()
"""


@pytest.fixture
def job(cli):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    return [*torchrun, "--local-addr=127.0.0.1", cli.write("job.py", JOB)]


@pytest.mark.slow
def test_a_torchrun_job_with_no_gpu_gets_its_table_too(job):
    assert len(subprocess.check_output(job, timeout=120).splitlines()) == 3


def test_a_torchrun_job_gives_rank_0_a_table_with_the_worst_marked(cli, job):
    outcome = cli("run", "--gpu", "t4", "--count", 2, "--json", cli.report, "--", *job)
    _, first, second = outcome.stdout.splitlines()
    assert (first.endswith("4.0 MiB"), second.endswith("8.0 MiB  worst")) == (True, True), outcome.stdout
    assert [(device["rank"], device["index"]) for device in outcome.run["devices"]] == [(0, 0), (1, 1)]


def test_a_job_starts_on_an_ipv6_address(monkeypatch):
    try:
        with socket.create_server(("::1", 0), family=socket.AF_INET6) as free:
            port = free.getsockname()[1]
    except OSError:
        pytest.skip("this machine has no IPv6")
    for name, value in {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "::1", "MASTER_PORT": port}.items():
        monkeypatch.setenv(name, str(value))
    assert vramscope.init_distributed() == vramscope.Placement(0, 1, 0, torch.device("cpu"))
    torch.distributed.destroy_process_group()


def test_a_missing_variable_is_named(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    with pytest.raises(RuntimeError, match="no WORLD_SIZE, MASTER_PORT, MASTER_ADDR"):
        vramscope.init_distributed()


def test_the_trainers_callback_logs_each_steps_own_peak(cli):
    outcome = cli.run("""
        import json, torch, transformers
        from vramscope.callbacks.transformers import MemoryCallback
        config = transformers.GPT2Config(n_layer=1, n_embd=96)
        class Shrinking(torch.utils.data.IterableDataset):
            def __iter__(self):
                return ({"input_ids": [1] * length, "labels": [1] * length} for length in (1024, 8))
        arguments = transformers.TrainingArguments(
            "out", max_steps=2, logging_steps=1, per_device_train_batch_size=1, report_to=[]
        )
        model = transformers.GPT2LMHeadModel(config)
        trainer = transformers.Trainer(model, arguments, train_dataset=Shrinking())
        MemoryCallback().attach(trainer)
        trainer.train()
        peaks = [entry["memory/peak_allocated"] for entry in trainer.state.log_history[:2]]
        print(json.dumps([*peaks, torch.cuda.max_memory_allocated()]))
    """)
    first, second, overall = outcome.printed
    assert overall == first > 2 * second > 0


@pytest.mark.slow
def test_lightnings_callback_logs_to_its_loggers(cli):
    source = """
        import lightning, torch
        from vramscope.callbacks.lightning import MemoryCallback
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(2048, 2048)
            def training_step(self, batch):
                return self.layer(batch).sum()
            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())
        logger = lightning.pytorch.loggers.CSVLogger(".", name="", version="")
        trainer = lightning.Trainer(
            max_epochs=1, logger=logger, log_every_n_steps=2, callbacks=[MemoryCallback()]
        )
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(4, 2048)))
    """
    outcome = cli.run(source, "--allow-writes")
    rows = list(csv.DictReader((cli.folder / "metrics.csv").read_text().splitlines()))
    assert [row["step"] for row in rows] == ["2", "4"]
    assert max(int(row["memory/peak_allocated"]) for row in rows) == outcome.device["peak_allocated"]
    assert outcome.device["at_peak"]["optimizer"] >= 32 * MIB


def test_the_examples_in_the_manual_print_what_it_says(cli):
    page = (ROOT / "docs/api.md").read_text()
    examples = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    variables = {
        "RANK": "0",
        "LOCAL_RANK": "0",
        "WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }
    outcome = cli.run(examples, env=variables)
    assert outcome.status == 0, outcome.stderr
    promised = re.findall(r"^# => (.*)", examples, re.MULTILINE)
    assert len(promised) >= 5
    assert [line for line in outcome.stdout.splitlines() if line in promised] == promised, outcome.stdout

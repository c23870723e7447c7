import json
import os
import pty
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import VRAMSCOPE

MIB, GIB = 1 << 20, 1 << 30

TRAINING = """
    import json, torch
    model = torch.nn.Sequential(*[torch.nn.Linear(2048, 2048, bias=False) for _ in range(4)]).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    batch = torch.ones(32768, 2048, device="cuda")
    for step in range(5):
        loss = model(batch).sum()
        optimizer.zero_grad(set_to_none=False)
        loss.backward()
        optimizer.step()
        print(json.dumps([torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()]))
"""


def test_the_report_has_pytorchs_peaks_their_split_and_their_lines(cli):
    outcome = cli.run(TRAINING)
    device, weights = outcome.device, 64 * MIB
    assert (outcome.status, outcome.run["verdict"], outcome.run["steps"]) == (0, "fits", 5)
    assert [device["peak_allocated"], device["peak_reserved"]] == outcome.printed
    assert device["load_allocated"] == weights
    assert device["first_step_peak"] < device["last_step_peak"] == device["peak_allocated"]
    split = device["at_peak"]
    assert (split["parameters"], split["gradients"], split["optimizer"]) == (weights, weights, 2 * weights)
    assert split["activations"] >= 3 * 256 * MIB
    assert sum(size or 0 for size in split.values()) == device["peak_allocated"]
    assert (device["top_sites"][0]["file"], device["top_sites"][0]["line"]) == ("train.py", 6)
    assert outcome.run["caveats"] == []
    assert "timing" not in outcome.run
    assert "Fits on one NVIDIA H100" in outcome.stderr


def test_the_values_layer_leaves_the_peaks_as_they_were(cli):
    source = """
        import json, torch
        from torch import nn
        layer = nn.TransformerEncoderLayer(256, 4, batch_first=True)
        body = nn.TransformerEncoder(layer, 2)
        model = nn.Sequential(nn.Embedding(1000, 256), body, nn.Linear(256, 1000)).cuda()
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            tokens = torch.randint(1000, (8, 128), device="cuda")
            with torch.autocast("cuda", torch.bfloat16):
                loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        # Autocast empties its cache in the order of host addresses, so how often blocks merge varies.
        print(json.dumps({k: v for k, v in torch.cuda.memory_stats().items() if "inactive_split" not in k}))
    """
    assert cli.run(source).printed == cli.run(source, env={"VRAMSCOPE_VALUES": "off"}).printed


def test_the_hooks_leave_cpu_results_bit_identical(cli):
    outcome = cli.run("""
        import json, torch
        def results():
            found = []
            for dtype in (torch.int32, torch.bfloat16, torch.float32, torch.float64):
                for x in (torch.arange(1, 50).to(dtype) * 7, torch.tensor(3).to(dtype)):
                    for n in (0.1234567891234, 3):
                        found += [x * n, n - x, x / n, x // n, x % n, n % x, x.fmod(n), n**x, x.xlogy(n)]
                        found += [torch.where(x > 9, x, n), x.clone().copy_(n), x.copysign(n)]
            return [(str(each.dtype), each.tolist()) for each in found]
        before = results()
        torch.cuda.init()
        print(json.dumps([before, results()]))
    """)
    before, after = outcome.printed
    assert before == after


@pytest.mark.slow
def test_transformers_exports_what_it_does_without_the_agent(cli):
    source = "import transformers.models; print(sorted(transformers.__all__ + transformers.models.__all__))"
    assert cli.run(source).stdout == subprocess.check_output([sys.executable, "-c", source], text=True)


def test_peaks_cover_the_whole_run_although_the_program_resets_them_and_meet_a_budget(cli):
    source = """
        import torch
        big = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
        del big
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        torch.ones(1, device="cuda")
    """
    outcome = cli.run(source, "--budget", "20GiB")
    assert outcome.status == 0
    assert (outcome.device["peak_allocated"], outcome.device["peak_reserved"]) == (GIB, GIB)
    assert outcome.device["top_sites"] == [{"file": "train.py", "line": 2, "bytes": GIB}]


def test_steps_stop_the_program_and_a_budget_fails_it(cli):
    outcome = cli.run(TRAINING, "--steps", 2, "--budget", "1GiB")
    assert (outcome.status, outcome.run["verdict"], outcome.run["steps"]) == (3, "fits", 2)
    assert "over the budget" in outcome.stderr
    assert "as far as it ran" in outcome.headline
    assert "The rest of the program, such as evaluation, was not run." in outcome.headline
    assert [caveat["decisive"] for caveat in outcome.caveats("incomplete")] == [True]


def test_running_out_says_where_and_how_much_is_needed(cli):
    source = """
        import torch
        held = [torch.empty(5 << 30, dtype=torch.uint8, device="cuda") for _ in range(6)]
    """
    outcome = cli.run(source, gpu="t4")
    assert (outcome.status, outcome.run["verdict"], outcome.run["exit_code"]) == (3, "oom", 1)
    (oom,) = outcome.run["ooms"]
    assert (oom["requested"], oom["allocated"], oom["cause"], oom["line"]) == (5 * GIB, 10 * GIB, "full", 2)
    assert outcome.run["needed_at_least"] == 30 * GIB + outcome.device["context"]


@pytest.mark.parametrize(
    "pressure",
    [
        "[torch.empty(size << 30, dtype=torch.uint8, device='cuda').shape for size in (6, 7, 8)]",
        "with contextlib.suppress(torch.OutOfMemoryError): torch.empty(1 << 40, device='cuda')",
        "torch.empty(14 << 30, dtype=torch.uint8, device='cuda')",
    ],
    ids=["cache given back", "error caught", "within the estimate"],
)
def test_a_run_that_only_just_finishes_is_tight(cli, pressure):
    outcome = cli.run(f"import contextlib, torch\n{pressure}", gpu="t4")
    assert (outcome.status, outcome.run["verdict"]) == (0, "tight")
    assert outcome.caveats("tight")


def test_expandable_segments_reuse_what_plain_segments_cannot(cli):
    source = (
        "import torch\nfor size in range(1, 9): torch.empty(size << 28, dtype=torch.uint8, device='cuda')"
    )
    plain = cli.run(source).device["peak_reserved"]
    outcome = cli.run(source, env={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
    assert plain == 9 * GIB
    assert 2 * GIB <= outcome.device["peak_reserved"] <= 2 * GIB + 20 * MIB
    assert outcome.report["allocator_settings"] == "expandable_segments:True"


@pytest.mark.parametrize(
    ("ending", "code", "reason"),
    [
        ("raise KeyError('x')", 1, "KeyError"),
        ("sys.exit(7)", 7, "status 7"),
        ("os.kill(os.getpid(), 9)", 137, "KILL"),
    ],
)
def test_a_crash_still_reports(cli, ending, code, reason):
    outcome = cli.run(f"import os, sys, torch\nheld = torch.empty(1 << 20, device='cuda')\n{ending}")
    assert (outcome.status, outcome.run["verdict"], outcome.run["exit_code"]) == (1, "unknown", code)
    assert reason in outcome.run["error"]
    assert outcome.device["peak_allocated"] == 4 * MIB


WAITING = (
    "import time, torch; x = torch.empty(1 << 20, device='cuda'); print('up', flush=True); time.sleep(99)"
)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_ctrl_c_still_reports(cli, send):
    command = [VRAMSCOPE, "run", "--gpu", "t4", "--json", cli.report, "--", sys.executable, "-c", WAITING]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        process.stdout.readline()
        send(process.pid, signal.SIGINT)
    (run,) = json.loads(cli.report.read_text())["runs"]
    assert (process.returncode, run["verdict"], run["devices"][0]["peak_allocated"]) == (
        1,
        "unknown",
        4 * MIB,
    )


def test_a_terminal_shows_progress_and_is_left_as_it_was():
    child, terminal = pty.fork()
    if child == 0:
        os.system("stty rows 24 cols 100")
        command = [VRAMSCOPE, "run", "--gpu", "t4", "--", sys.executable, "-c", WAITING]
        os.execve(VRAMSCOPE, command, {**os.environ, "TERM": "xterm"})
    shown = b""
    while b"4.0 MiB allocated" not in shown:
        shown += os.read(terminal, 4096)
    os.write(terminal, b"\x03")
    while b"No verdict" not in shown:
        shown += os.read(terminal, 4096)
    os.waitpid(child, 0)
    assert b"\x1b[r" in shown


def test_a_program_that_never_uses_the_gpu_has_no_verdict(cli):
    outcome = cli.run("import torch; print(torch.ones(2).sum().item())")
    assert (outcome.status, outcome.run["verdict"], outcome.run["devices"]) == (0, "unknown", [])
    assert outcome.stdout == "2.0\n"


@pytest.mark.skipif(shutil.which("nvidia-smi") is not None, reason="this machine has a driver")
def test_a_real_run_with_no_driver_points_to_the_virtual_gpu(cli):
    outcome = cli("run", "--json", cli.report, "false", "--gpu", "t4")
    assert (outcome.status, "put --gpu NAME before the command" in outcome.headline) == (1, True)


def test_a_call_that_is_not_covered_fails_by_name(cli):
    outcome = cli.run(
        "import ctypes, torch; torch.ones(4).cuda()\nassert ctypes.CDLL(None).cudaGraphAddNode() == 0"
    )
    caveat = outcome.caveats("uncovered_call")[0]
    assert "cudaGraphAddNode" in caveat["message"]
    assert (outcome.run["verdict"], caveat["line"]) == ("unknown", 2)


def test_a_shell_script_may_set_its_own_python_path_and_sitecustomize(cli):
    cli.write("src/sitecustomize.py", "print('mine')")
    cli.write("train.py", "import torch; print(torch.arange(4, device='cuda').sum().item())")
    outcome = cli("run", "--gpu", "t4", "--", "sh", "-c", f"PYTHONPATH=src {sys.executable} train.py")
    assert (outcome.status, outcome.stdout) == (0, "mine\n6\n")


def test_a_process_that_has_lost_the_virtual_gpu_stops(cli):
    outcome = cli("run", "--gpu", "t4", "--", "env", "LD_PRELOAD=", sys.executable, "-c", "print('ran')")
    assert (outcome.status, outcome.stdout) == (1, "")
    assert "LD_PRELOAD" in outcome.stderr


def test_an_isolated_interpreter_is_counted_and_flagged(cli):
    program = [sys.executable, "-I", "-c", "import torch; torch.empty(256, device='cuda')"]
    outcome = cli("run", "--gpu", "t4", "--json", cli.report, "--", *program)
    assert outcome.device["peak_allocated"] == 1024
    assert "-I" in outcome.caveats("unmeasured")[0]["message"]


def test_forked_workers_and_a_space_in_tmpdir_do_no_harm(cli):
    source = """
        import torch
        total = torch.zeros((), device="cuda")
        for batch in torch.utils.data.DataLoader(torch.ones(8, 4), 2, num_workers=2, pin_memory=True):
            assert batch.is_pinned()
            total += batch.cuda(non_blocking=True).sum()
        print(total.item())
    """
    outcome = cli.run(source, env={"TMPDIR": str(cli.folder.parent / "a b")})
    assert (outcome.printed, outcome.run["caveats"], len(outcome.run["devices"])) == (32, [], 1)


def test_without_a_card_the_real_device_is_measured_unguarded(cli):
    # The outer run supplies the device that the inner one takes for real.
    cli.write("train.py", TRAINING)
    inner = [VRAMSCOPE, "run", "--json", cli.report, "--", sys.executable, "train.py"]
    outcome = cli("run", "--gpu", "l4", "--allow-writes", "--", *inner)
    assert (outcome.run["source"], outcome.report["guard"]) == ("measured", "none")
    assert outcome.report["gpu"]["name"] == "NVIDIA L4"
    assert [outcome.device["peak_allocated"], outcome.device["peak_reserved"]] == outcome.printed


def test_a_limit_on_addresses_is_explained(cli):
    limited = ["sh", "-c", 'ulimit -v 40000000 && exec "$@"', "sh"]
    outcome = cli.run("import torch; torch.ones(1, device='cuda')", launcher=limited)
    assert outcome.status == 1
    assert "ulimit -v" in outcome.stderr


def interpreter(minor):
    found = [shutil.which(f"python3.{minor}"), *Path.home().glob(f".pyenv/versions/3.{minor}.*/bin/python")]
    working = (
        path for path in found if path and subprocess.run([path, "-V"], capture_output=True).returncode == 0
    )
    return next(working, None) or pytest.skip(f"Python 3.{minor} is not installed")


@pytest.mark.parametrize("minor", range(10, 15))
def test_the_probe_reads_the_line_in_every_python(cli, minor):
    script = cli.write(
        "lines.py",
        """
        import ctypes
        from _vramscope._agent import probe
        probe.attach()
        report = ctypes.CDLL(None)._ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE
        def allocate():
            report(*map(ctypes.c_int64, (4096, 512, 512, 512, 1)))
        allocate()
        """,
    )
    outcome = cli("run", "--gpu", "t4", "--json", cli.report, "--", interpreter(minor), script)
    assert outcome.device["top_sites"] == [{"file": "lines.py", "line": 6, "bytes": 512}]


def test_a_weight_that_is_loaded_for_one_call_is_a_parameter(cli):
    source = """
        import torch
        class Offloaded(torch.nn.Linear):
            def forward(self, x):
                self.load_state_dict({"weight": torch.empty(4096, 4096, device="cuda")}, assign=True)
                y = super().forward(x)
                self.to("meta")
                return y
        with torch.no_grad():
            Offloaded(4096, 4096, bias=False, device="meta")(torch.empty(1, 4096, device="cuda"))
    """
    assert cli.run(source).device["at_peak"]["parameters"] == 64 * MIB


def test_a_climb_is_flagged(cli):
    leaking = TRAINING.replace("optimizer.step()", "optimizer.step(); locals()[step] = batch.clone()")
    assert "768.0 MiB" in cli.run(leaking).caveats("climbing")[0]["message"]


def test_no_weights_loads_from_headers_and_spares_the_cache(cli, hub, tmp_path):
    source = f"""
        import json, os, huggingface_hub, torch, transformers
        name = "{hub("HuggingFaceTB/SmolLM2-135M-Instruct")}"
        transformers.AutoModelForCausalLM.from_pretrained(name, torch_dtype=torch.bfloat16).cuda()
        weights = os.stat(huggingface_hub.hf_hub_download(name, "model.safetensors"))
        print(json.dumps([weights.st_size, weights.st_blocks * 512]))
    """
    outcome = cli.run(source, "--no-weights", "--allow-writes", env={"HF_HOME": str(tmp_path / "hf")})
    size, on_disk = outcome.printed
    assert outcome.device["load_allocated"] == pytest.approx(size, rel=0.001)
    assert on_disk < MIB
    assert not list((tmp_path / "hf").rglob("*.safetensors"))


def test_the_same_run_twice_gives_the_same_report(cli):
    source = """
        import torch
        scores = torch.nn.Linear(64, 8).cuda()(torch.randn(4096, 64, device="cuda"))
        chosen = torch.multinomial(scores.softmax(-1), 1).flatten() + torch.randint(2, (4096,), device="cuda")
        kept = [torch.empty(int((chosen == expert).sum()), 4096, device="cuda") for expert in range(0, 8, 3)]
    """
    first = cli.run(source)
    assert first.device["peak_allocated"] > 1000 * 4096 * 4
    assert cli.run(source).report == first.report


def test_a_convolution_whose_workspace_does_not_fit_takes_another_engine_and_is_tight(cli):
    outcome = cli.run(
        """
        import torch
        images = torch.empty(120, 16, 1024, 1024, device="cuda", dtype=torch.float16)
        torch.conv2d(images, torch.empty(16, 16, 3, 3, device="cuda", dtype=torch.float16), padding=1)
        """,
        gpu="t4",
    )
    assert outcome.run["verdict"] == "tight", outcome.stderr
    assert outcome.device["peak_allocated"] == pytest.approx(7.5 * 2**30, rel=0.001)
    assert "at up to 7.50 GiB" in outcome.caveats("estimated")[0]["message"]


def test_no_number_of_caveats_crowds_out_a_decisive_one(cli):
    source = """
        import torch
        from _vramscope._agent import probe
        from _vramscope._protocol import facts
        torch.ones(1, device="cuda")
        for number in range(1100):
            probe.report(facts.kept_offline(tracker=str(number)))
        probe.report(facts.batches_may_vary(reason="It may not fit"))
    """
    assert "It may not fit." in cli.run(source).headline


def test_the_agent_keeps_no_tensor_alive_until_the_collector_runs(cli):
    source = """
        import gc, socket, subprocess, threading, torch
        gc.disable()
        server = socket.create_server(("127.0.0.1", 0))
        def work():
            held = torch.empty(1 << 20, device="cuda")
            subprocess.run(["true"])
            socket.create_connection(server.getsockname()).sendall(b"a")
        work()
        (thread := threading.Thread(target=work)).start()
        thread.join()
        print(torch.cuda.memory_allocated())
    """
    assert cli.run(source).printed == 0


@pytest.mark.parametrize(
    ("steps", "extra", "expected"),
    [
        (2, "torch.empty(12 << 30, device='cuda')", ("fits", 0)),
        (1, "torch.empty(12 << 30, device='cuda')", ("tight", 1)),
        (1, "pass", ("fits", 0)),
        (2, "torch.empty(int(loss.item()), device='cuda')", ("tight", 1)),
    ],
    ids=["cut off as asked", "before the optimizer's state", "with room for it", "a placeholder sets a size"],
)
def test_strict_passes_only_a_plain_fit(cli, steps, extra, expected):
    source = f"""
        import torch
        model = torch.nn.Linear(8, 8, device="cuda")
        optimizer = torch.optim.SGD(model.parameters())
        for batch in torch.utils.data.DataLoader(torch.ones(64, 8)):
            loss = model(batch.cuda()).sum()
            loss.backward()
            optimizer.step()
            {extra}
    """
    outcome = cli.run(source, "--steps", steps, "--strict")
    assert (outcome.run["verdict"], outcome.status) == expected, outcome.stderr

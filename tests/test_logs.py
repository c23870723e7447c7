"""`explain` on the log of a job that died for want of the card's memory, or of something like it."""

import pytest
from conftest import ROOT
from test_explain import LOGS, explain

MIB, GIB = 1 << 20, 1 << 30

#: The fields of each log's one error, and words of the report.
REAL = {
    "vllm-kv-too-small": ({"cause": "kv_cache", "requested": 24 * GIB}, "Only 9.97 GiB was left"),
    "vllm-free-on-startup": ({"cause": "other_processes", "device": 1}, "2.28 GiB of the card was held"),
    "nccl-calloc": ({"cause": "outside_allocator", "requested": 8 * MIB, "requested_by": "nccl"}, "NCCL"),
    "host-kill": (
        {"cause": "host_memory", "rank": 2, "probable": True},
        "probably ran out of the host's RAM",
    ),
    "triton-shared-memory": ({"cause": "shared_memory", "limit": 49152}, "not the card's memory"),
    "cudnn-no-algorithm": ({"cause": "unknown", "requested": None}, "cuDNN's algorithms"),
    "xpu-ur-error": ({"cause": "unknown", "requested": None}, "xpu-smi"),
    "comfy-report": ({"cause": "unknown", "requested": None}, "no figures"),
    "mps-other": ({"cause": "limit"}, "another 17.35 GiB for the process, and PyTorch allows 27.20 GiB"),
    "comfy-async": ({"cause": "outside_allocator", "free": 0, "reserved": None}, "2.45 GiB of the card"),
    "torchrun-zero-bytes": ({"cause": "outside_allocator"}, "24.86 GiB of the card"),
    "colab-eval-logits": ({"cause": "growth", "during": "evaluation"}, "preprocess_logits_for_metrics"),
}

FULL = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of "
    "24.00 GiB of which 1.00 GiB is free. Of the allocated memory 22.00 GiB is allocated by PyTorch, and "
    "512.00 MiB is reserved by PyTorch but unallocated."
)


def read(cli, text):
    outcome = explain(cli, cli.write("log", text))
    return outcome.run["ooms"], " ".join(outcome.stdout.split())


def traceback(function, source):
    return f'Traceback (most recent call last):\n  File "model.py", line 9, in {function}\n    {source}\n'


@pytest.mark.parametrize("form", LOGS)
def test_real_logs_give_their_cause_however_they_were_saved(cli, form):
    for name, (fields, words) in REAL.items():
        text = (ROOT / f"tests/explain/logs/{name}.log").read_text()
        # One of the forms adds ranks of its own.
        text = text.replace("[rank15]: ", "").split("[rank12]")[0]
        (cli.folder / "log").write_bytes(LOGS[form](text))
        outcome = explain(cli, "log")
        (oom,) = outcome.run["ooms"]
        assert {field: oom[field] for field in fields} == fields, name
        assert words in " ".join(outcome.stdout.split()), name


@pytest.mark.parametrize(
    ("text", "cause", "probable"),
    [
        ("slurmstepd: error: Detected 1 oom_kill event in StepId=7.batch.", "host_memory", False),
        ("kernel: Out of memory: Killed process 77 (python)", "host_memory", False),
        ("RuntimeError: DataLoader worker (pid 5) is killed by signal: Bus error.", "host_memory", False),
        ("RuntimeError: DataLoader worker (pid 5) is killed by signal: Killed.", "host_memory", True),
        ("trainer exited with code 137", "host_memory", True),
        ("Loading:  50%|##  | 2/4 [00:09<00:09,  4.50s/it]Killed\n", "host_memory", True),
        ("RuntimeError: Not enough memory. Please try to increase --mem-fraction-static.", "kv_cache", False),
        ("RuntimeError: Invalid buffer size: 20.00 GB", "request_too_large", False),
        ("RuntimeError: Triton Error [CUDA]: out of memory", "unknown", False),
        ("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`", "unknown", True),
        (FULL.replace("CUDA", "XPU").replace(" of which 1.00 GiB is free", ""), "full", False),
    ],
)
def test_other_wordings(cli, text, cause, probable):
    (oom,), report = read(cli, text)
    assert (oom["cause"], oom.get("probable", False), "probably" in report) == (cause, probable, probable)


@pytest.mark.parametrize(
    "text",
    [
        "If you are running out of memory, consider decreasing `gpu_memory_utilization`.",
        "Warning: Ran out of memory when regular VAE decoding, retrying with tiled VAE decoding.",
        "out of resource: shared memory, Required: 131072, Hardware limit: 101376.\nIgnoring this choice.",
        "    if 'CUDA out of memory' in str(error):\nKeyError: 'loss'\nfailed (exitcode: 1) local_rank: 0",
        "Tasks killed: 0\nAll workers were Killed by the user",
    ],
)
def test_a_log_with_no_failure_gives_none(cli, text):
    explain(cli, cli.write("log", text)).assert_error(2, "no out-of-memory message")


@pytest.mark.parametrize(
    ("function", "source", "during", "fix"),
    [
        ("ForCausalLMLoss", "logits = logits.float()", "loss", "fused or chunked loss"),
        ("_attention", "scores = torch.matmul(query, key)", "attention", "square of the length"),
        ("_init_group", "state['exp_avg'] = torch.zeros_like(p)", "optimizer", "smaller batch will not help"),
        ("default_restore_location", "result = fn(storage, location)", "checkpoint", "map_location"),
        ("_apply", "param_applied = fn(param)", "weights", "the batch has no part in it"),
        ("predict", "return torch.cat(predictions, dim=0)", "evaluation", "eval_accumulation_steps"),
        ("to_dense_adj", "adj = torch.zeros(size)", "graph_network", "no batch to shrink"),
        ("forward", "out = self.propagate(edge_index, x=x)", "graph_network", "NeighborLoader"),
        ("capture_model", "logits = logits.float()", "graph_capture", "--enforce-eager"),
    ],
)
def test_the_traceback_chooses_the_fix(cli, function, source, during, fix):
    frames = traceback(function, source)
    for text in (frames + FULL, f"{FULL}\n{frames}"):
        (oom,), report = read(cli, text)
        assert (oom["during"], fix in report) == (during, True)
        assert "`vramscope run --capacity 24.00GiB -- COMMAND`." in report


def test_an_earlier_traceback_is_not_the_errors(cli):
    text = traceback("cross_entropy", "pass") + "KeyError\n" + traceback("main", "step()") + FULL
    assert "during" not in read(cli, text)[0][0]


def test_the_first_failure_comes_first_and_what_follows_from_it_is_left_out(cli):
    lines = [
        f"[rank5]: {FULL}",
        "[rank5]: RuntimeError: CUDA error: out of memory",
        "[rank1]: Failed to CUDA calloc 4096 bytes",
        "failed (exitcode: -9) local_rank: 3",
    ]
    ooms, report = read(cli, "\n".join(lines))
    assert [(oom["rank"], oom["cause"]) for oom in ooms] == [(5, "full"), (1, "outside_allocator")]
    assert report.startswith("It ran out of memory: the card was full.")


def test_slurm_confirms_a_kill_and_the_launcher_names_the_rank(cli):
    (oom,), report = read(cli, "failed (exitcode: -9) local_rank: 3\nDetected 1 oom_kill event in StepId=7.0")
    assert (oom["rank"], "probably" in report) == (3, False)


def test_the_advice_suits_the_platform(cli):
    fragmented = FULL.replace("22.00 GiB", "15.00 GiB").replace("512.00 MiB", "7.50 GiB")
    on_windows = 'File "C:\\work\\train.py", line 3, in main\n' + fragmented
    assert "PYTORCH_CUDA_ALLOC_CONF=expandable_segments" in read(cli, fragmented)[1]
    assert "PYTORCH_HIP_ALLOC_CONF" in read(cli, fragmented.replace("CUDA", "HIP"))[1]
    assert "Windows has no expandable segments" in read(cli, on_windows)[1]


def test_a_run_knows_the_same_wordings(cli):
    message = (ROOT / "tests/explain/logs/vllm-kv-too-small.log").read_text().partition("ValueError: ")[2]
    outcome = cli.run(f"import torch\ntorch.ones(1).cuda()\nraise ValueError({message!r})")
    assert (outcome.run["verdict"], outcome.run["ooms"][0]["cause"]) == ("oom", "kv_cache")


@pytest.mark.parametrize(
    ("size", "advice"), [("20.00 GiB", "means the math backend"), ("20.00 MiB", "Use a smaller batch")]
)
def test_sdpa_is_never_advised_for_a_line_that_is_sdpa(cli, size, advice):
    error = (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {size}. GPU 0 has a total capacity "
        "of 8.00 GiB of which 0 bytes is free. Of the allocated memory 7.50 GiB is allocated by PyTorch, and "
        "1.00 MiB is reserved by PyTorch but unallocated."
    )
    (oom,), report = read(cli, traceback("attend", "x = F.scaled_dot_product_attention(q, k, v)") + error)
    assert (oom["during"], advice in report) == ("sdpa", True)
    assert not any(words in report for words in ("Use SDPA", "Check its shape"))


def test_weights_that_were_being_unpacked_and_had_spilled_are_named(cli):
    text = (
        "Decompressing model:  45%|####   | 186/417 [01:00<01:15,  3.05it/s]\n"
        "CUDA out of memory. Tried to allocate 340.00 MiB. GPU 0 has a total capacity of 23.89 GiB of which "
        "0 bytes is free. Of the allocated memory 36.68 GiB is allocated by PyTorch, and 1.10 GiB is "
        "reserved by PyTorch but unallocated."
    )
    (oom,), report = read(cli, text)
    assert (oom["during"], "had spilled" in report, "smaller batch" in report) == ("unpacking", True, False)
    assert "during" not in read(cli, text.replace("it/s]", "it/s]\rDecompressing model: 100%|"))[0][0]


def test_a_notebooks_traceback_gives_the_line(cli):
    text = (
        "Cell In[5], line 7\n----> 7 detector.fit(graph)\n\n"
        "File ~/env/lib/python3.12/site-packages/tool/fit.py:145, in fit(self)\n--> 145 dense(edges)\n\n"
    )
    (oom,), _ = read(cli, text + FULL)
    assert (oom["file"], oom["line"]) == ("Cell In[5]", 7)

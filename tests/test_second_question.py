"""`vramscope.fit` keeps its worker between calls."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import vramscope
from conftest import TINY_LLAMA

#: Each interpreter that imports it notes its process id.
MARKER = "import os\nopen({log!r}, 'a').write(f'{{os.getpid()}}\\n')\n"


@pytest.fixture
def workers(cli, monkeypatch):
    """Gives the ids of the workers that have been started."""
    log = cli.write("logs/workers", "")
    cli.write("site/sitecustomize.py", MARKER.format(log=str(log)))
    monkeypatch.setenv("PYTHONPATH", str(cli.folder / "site"))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    return lambda: log.read_text().split()


def test_later_questions_get_a_new_workers_answers_until_it_is_stale(cli, workers):
    config = cli.write("config.json", json.dumps(TINY_LLAMA))
    vramscope.fit(config, "h100", mode="train", lora=8, count=2, strategy="fsdp")
    config.write_text(json.dumps({**TINY_LLAMA, "num_hidden_layers": 3}))
    second = vramscope.fit(config, "t4", mode="train", batch=[2, 4]).to_dict()
    assert len(workers()) == 1

    with (cli.folder / "site/sitecustomize.py").open("a") as imported:
        imported.write("# edited")
    afresh = vramscope.fit(config, "t4", mode="train", batch=[2, 4]).to_dict()
    # The versions are those of all that the worker has imported.
    assert afresh | {"versions": None} == second | {"versions": None}
    assert len(workers()) == 2
    assert not Path("/proc", workers()[0]).exists()


@pytest.mark.slow
def test_another_environment_or_a_dead_worker_starts_a_new_one(cli, workers, monkeypatch):
    config = cli.write("config.json", json.dumps(TINY_LLAMA))
    first = vramscope.fit(config, "t4").to_dict()
    os.kill(int(workers()[0]), 9)
    assert vramscope.fit(config, "t4").to_dict() == first
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    assert vramscope.fit(config, "t4").to_dict()["allocator_settings"] == "expandable_segments:True"
    assert len(workers()) == 3


@pytest.mark.parametrize("ending", [pytest.param("pass", marks=pytest.mark.slow), "os.kill(os.getpid(), 9)"])
def test_nothing_outlives_the_interpreter(cli, workers, ending):
    config, scratch = cli.write("config.json", json.dumps(TINY_LLAMA)), cli.folder.parent / "scratch"
    scratch.mkdir()
    # A forked child that lives on must not keep the worker.
    source = (
        f"import os, vramscope; vramscope.fit({str(config)!r}, 't4'); os.fork() or os.read(0, 1); {ending}"
    )
    environment = {**os.environ, "TMPDIR": str(scratch)}
    with subprocess.Popen([sys.executable, "-c", source], stdin=subprocess.PIPE, env=environment) as program:
        program.wait()
        deadline = time.monotonic() + 20
        while any(scratch.glob("vramscope*")) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert not any(scratch.glob("vramscope*"))
        assert not Path("/proc", workers()[-1]).exists()


@pytest.mark.slow
def test_a_bad_flag_leaves_nothing_behind(cli, monkeypatch, tmp_path):
    config, scratch = cli.write("config.json", json.dumps(TINY_LLAMA)), tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    vramscope.fit(config, "t4")
    with pytest.raises(ValueError, match="trian"):
        vramscope.fit(config, "t4", mode="trian")
    assert not any(scratch.glob("vramscope*"))

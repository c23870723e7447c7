"""These tests start the installed `vramscope`. Those in `virtual/` run inside it, on the virtual GPU."""

import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest
import vramscope
from mock_server import MockServer

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"
VRAMSCOPE = str(Path(sys.executable).with_name("vramscope"))

# With `kernels` installed, as TRL has it, transformers would fetch code from the Hub.
os.environ["USE_HUB_KERNELS"] = "0"
# Tests run side by side, and OpenMP's threads spin while they wait for a core.
os.environ["OMP_NUM_THREADS"] = "1"

collect_ignore = [] if "VRAMSCOPE_GPU" in os.environ else ["virtual"]

TINY_LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "torch_dtype": "bfloat16",
    "vocab_size": 8000,
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
}


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str
    report: dict | None

    @property
    def run(self):
        assert self.report, self.stderr
        (only,) = self.report["runs"]
        return only

    @property
    def device(self):
        assert self.run["devices"], self.stderr
        return self.run["devices"][0]

    @property
    def printed(self):
        """The JSON that the program printed last."""
        assert self.stdout, self.stderr
        return json.loads(self.stdout.splitlines()[-1])

    @property
    def headline(self):
        """The report's first paragraph, on one line."""
        start = re.search(
            r"^(Fits on|May or may not|Does not fit|No verdict|Holds|vLLM does not)",
            self.stderr,
            re.MULTILINE,
        )
        assert start, self.stderr
        return " ".join(self.stderr[start.start() :].split("\n\n")[0].split())

    def caveats(self, kind):
        return [caveat for caveat in self.run["caveats"] if caveat["kind"] == kind]

    def assert_error(self, status, *words):
        assert (self.status, self.report) == (status, None), self.stderr
        assert "Traceback" not in self.stderr
        assert "panicked" not in self.stderr
        assert all(word in self.stderr for word in words), self.stderr


class Cli:
    """Runs vramscope in a folder that stands for the user's."""

    def __init__(self, scratch):
        self.folder = scratch / "my project"
        self.folder.mkdir()
        self.report = scratch / "report.json"

    def __call__(self, *arguments, env=None, launcher=(), program=VRAMSCOPE):
        self.report.unlink(missing_ok=True)
        done = subprocess.run(
            [*launcher, program, *map(str, arguments)],
            cwd=self.folder,
            env={**os.environ, **(env or {})},
            capture_output=True,
            text=True,
            timeout=300,
        )
        report = json.loads(self.report.read_text()) if self.report.exists() else None
        return Outcome(done.returncode, done.stdout, done.stderr, report)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    def run(self, source, *flags, gpu="h100", **options):
        self.write("train.py", source)
        card = ["--gpu", gpu] if gpu else []
        return self("run", *card, "--json", self.report, *flags, "--", sys.executable, "train.py", **options)

    def shell(self, script, *flags, gpu="t4"):
        """Runs a line of shell in which `python` and its scripts are those of the tests."""
        env = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
        return self("run", "--gpu", gpu, "--json", self.report, *flags, "--", "sh", "-c", script, env=env)

    def fit(self, model, *flags, gpu="a100-80gb", **options):
        if isinstance(model, dict):
            model = self.write("config.json", json.dumps(model))
        return self("fit", model, "--gpu", gpu, "--json", self.report, *flags, **options)


@pytest.fixture
def cli(tmp_path):
    return Cli(tmp_path)


class Installation:
    """A copy of the installed package, which a test may change."""

    def __init__(self, folder):
        self.package = folder / "vramscope"
        self.program = self.package / "_native/vramscope"
        shutil.copytree(Path(vramscope.__file__).parent, self.package)

    def add_family(self, name, source):
        (self.package / f"_worker/transformer/families/{name}.py").write_text(textwrap.dedent(source))


@pytest.fixture
def installation(tmp_path, monkeypatch):
    # The launcher, which the copy lacks, would name the interpreter.
    monkeypatch.setenv("VRAMSCOPE_OWN_PYTHON", sys.executable)
    return Installation(tmp_path / "installation")


@pytest.fixture(params=["overlay", "landlock"])
def guard(request, cli):
    outcome = cli("run", "--gpu", "t4", "--guard", request.param, "--", "true")
    if "no file guard" in outcome.stderr:
        pytest.skip(f"this system has no {request.param} guard")
    return request.param


@pytest.fixture(scope="session")
def odd_cards(tmp_path_factory):
    """Gives the words that start a command, in a dry run, with the NVML of `odd_nvml.c`."""
    compiler = shutil.which("cc") or pytest.skip("there is no C compiler")
    folder = tmp_path_factory.mktemp("nvml")
    sources = [
        ROOT / "tests/odd_nvml.c",
        Path(vramscope.__file__).with_name("_native") / "libvramscope_vgpu.so",
    ]
    flags = ["-shared", "-fPIC", "-Wl,--no-as-needed", "-ldl", "-o", folder / "libnvidia-ml.so.1"]
    subprocess.run([compiler, *flags, *sources], check=True)
    return lambda cards: ["env", f"ODD_CARDS={cards}", f"LD_LIBRARY_PATH={folder}"]


@pytest.fixture
def server():
    with MockServer() as running:
        yield running


@pytest.fixture
def shared():
    folder = ROOT.parent / "shared"
    if not folder.is_dir():
        pytest.skip("../shared, which holds the data from real GPUs, is absent")
    return folder


@pytest.fixture(scope="session")
def hub():
    """Fetches a model from the Hub, or skips the test if that cannot be reached."""
    from huggingface_hub import snapshot_download

    def fetch(name, weights=False):
        try:
            snapshot_download(name, allow_patterns=["*.json", "*.txt", *["model.safetensors"] * weights])
        except OSError as error:
            pytest.skip(f"cannot fetch {name}: {type(error).__name__}")
        return name

    return fetch

"""Every patch suits the pinned libraries, and one that misses its target does what its row says."""

import importlib.util
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from conftest import ROOT

USES_THE_GPU = "import torch; torch.ones(1, device='cuda')"


def adapters_check(cli, *flags, **options):
    checks = json.loads(cli("doctor", "--json", "-", *flags, **options).stdout)["checks"]
    return next(check for check in checks if check["name"] == "adapters")


@pytest.fixture
def newer(tmp_path):
    """Acts a newer release, with a copy of a library in which a name has changed in one file."""

    def release(file, name, new_name="renamed"):
        library = file.partition("/")[0]
        installed, packages = (
            Path(importlib.util.find_spec(library).origin).parent,
            tmp_path / "site-packages",
        )
        shutil.copytree(installed, packages / library, copy_function=os.symlink)
        source = (packages / file).read_text()
        assert name in source
        (packages / file).unlink()
        (packages / file).write_text(source.replace(name, new_name))
        return {"PYTHONPATH": str(packages)}

    return release


def test_every_patch_suits_the_pinned_libraries(cli):
    check = adapters_check(cli)
    assert check["ok"], check["detail"]
    assert all(library in check["detail"] for library in ("torch", "transformers", "triton", "bitsandbytes"))
    assert "cannot be imported" not in check["detail"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "python", "packages"),
    [
        ("deepspeed", sys.executable, Path(sys.prefix, "deepspeed/site-packages")),
        ("wandb", sys.executable, Path(sys.prefix, "trackers")),
        ("vllm", ROOT / ".venv-vllm/bin/python", ROOT / ".venv-vllm"),
    ],
)
def test_every_patch_suits_the_heavy_libraries(cli, library, python, packages):
    if not packages.is_dir():
        pytest.skip(f"{library} is not installed")
    check = adapters_check(cli, "--python", python, env={"PYTHONPATH": str(packages)})
    assert (check["ok"], library in check["detail"].partition(".")[0]) == (True, True), check["detail"]


def test_every_hook_that_a_table_names_exists(cli, guard):
    source = """
        import torch
        from _vramscope._agent import adapters
        print(len([patch.function() for name in adapters.LIBRARIES for patch in adapters.patches_of(name)]))
    """
    outcome = cli.run(source, "--no-weights", "--guard", guard)
    assert (outcome.status, outcome.printed > 100) == (0, True), outcome.stderr


def test_a_miss_that_could_do_harm_refuses_the_run(cli, newer):
    env = newer("huggingface_hub/file_download.py", "_download_to_tmp_and_move")
    outcome = cli.run("import huggingface_hub.file_download; print('ran')", "--no-weights", env=env)
    outcome.assert_error(1, "huggingface_hub.file_download._download_to_tmp_and_move is missing")
    assert outcome.stdout == ""


def test_a_miss_that_is_only_slower_is_logged(cli, newer):
    env = newer("huggingface_hub/file_download.py", "_download_to_tmp_and_move")
    outcome = cli.run(f"import huggingface_hub.file_download; {USES_THE_GPU}", "--verbose", env=env)
    assert (outcome.run["verdict"], outcome.run["caveats"]) == ("fits", [])
    assert "_download_to_tmp_and_move is missing" in outcome.stderr


def test_a_miss_of_a_label_leaves_the_verdict_and_a_caveat(cli, newer):
    env = newer("transformers/cache_utils.py", "def update(", "def renamed(")
    outcome = cli.run(f"import transformers.cache_utils; {USES_THE_GPU}", env=env)
    (caveat,) = outcome.run["caveats"]
    assert (outcome.run["verdict"], caveat["kind"], caveat.get("decisive")) == ("fits", "unmeasured", None)
    assert "transformers.cache_utils.Cache.update is missing" in caveat["message"]


def test_a_renamed_argument_keeps_the_verdict_from_being_plain_and_doctor_names_it(cli, newer):
    env = newer("triton/runtime/autotuner.py", "*args, config, **meta", "*args, setting, **meta")
    problem = "triton.runtime.autotuner.Autotuner._bench has no argument config"
    assert problem in cli.run(f"import triton; {USES_THE_GPU}", env=env).headline
    check = adapters_check(cli, env=env)
    assert (check["ok"], problem in check["detail"]) == (False, True)


@pytest.mark.slow
def test_doctor_checks_the_workers_patches_too(cli, newer):
    check = adapters_check(cli, env=newer("transformers/core_model_loading.py", "log_conversion_errors"))
    assert (check["ok"], "log_conversion_errors is missing" in check["detail"]) == (False, True)


def test_a_module_that_has_moved_is_a_miss(cli, newer):
    env = newer("triton/__init__.py", "testing")
    package = Path(env["PYTHONPATH"], "triton")
    shutil.move(package / "testing.py", package / "renamed.py")
    outcome = cli.run(f"import triton; {USES_THE_GPU}", "--verbose", env=env)
    assert "triton.testing.do_bench is missing" in outcome.stderr


def test_a_module_of_the_users_own_is_no_miss(cli):
    cli.write("kernels.py", "size = 7")
    assert cli.run(f"import kernels; {USES_THE_GPU}").run["caveats"] == []

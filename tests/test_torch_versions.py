"""The range of torch versions that is tested, and what a user of a newer one is told."""

import re
from pathlib import Path

import pytest
from vramscope._agent import environment

REQUIREMENTS = Path(__file__).parent.parent / "requirements"
MAJOR, MINOR = environment.NEWEST_TESTED_TORCH


def pinned_torch(stack):
    (version,) = re.findall(r"^torch==(.+)", (REQUIREMENTS / f"{stack}.txt").read_text(), re.MULTILINE)
    return environment.release(version)


def test_the_stated_range_is_the_one_that_the_tests_run_on():
    assert pinned_torch("oldest") == environment.OLDEST_TORCH
    assert pinned_torch("newest") == environment.NEWEST_TESTED_TORCH
    assert pinned_torch("oldest") < pinned_torch("middle") < pinned_torch("newest")


@pytest.mark.parametrize(
    ("version", "is_flagged"),
    [
        ("2.9.1", False),
        (f"{MAJOR}.{MINOR}.7+cu130", False),
        (f"{MAJOR}.{MINOR + 1}.0a0+git1234567", True),
        (f"{MAJOR + 1}.0.0", True),
    ],
)
def test_only_a_newer_major_or_minor_version_is_flagged(version, is_flagged):
    assert any(environment.untested("torch", version, (MAJOR, MINOR))) == is_flagged


def test_a_newer_torch_gets_a_caveat_and_still_a_verdict(cli):
    outcome = cli.run("import torch; torch.__version__ = '9.0.0'; torch.empty(1, device='cuda')")
    (caveat,) = [caveat for caveat in outcome.caveats("environment") if "torch" in caveat["message"]]
    assert f"torch 9.0.0 is newer than {MAJOR}.{MINOR}" in caveat["message"]
    assert (outcome.run["verdict"], caveat.get("decisive")) == ("fits", None)

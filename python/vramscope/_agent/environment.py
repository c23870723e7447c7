"""Whether this interpreter's packages can do the job, and how to mend them if not."""

from __future__ import annotations

import importlib.util
import os
import re
import shlex
import sys
from collections.abc import Iterator
from types import ModuleType

from .._protocol import facts, variables

OLDEST_TORCH = (2, 6)
NEWEST_TESTED_TORCH = (2, 16)
CUDA_SERIES = ("12", "13")
PACKAGES = ("torch", "transformers", "diffusers", "accelerate", "peft", "bitsandbytes", "triton", "vllm")
#: Those that only some flags need.
OPTIONAL = ("peft", "bitsandbytes", "accelerate", "liger_kernel")


def install_command(*arguments: str) -> str:
    return f"`{shlex.join([sys.executable, '-m', 'pip', 'install', *arguments])}`"


def missing(*packages: str) -> list[str]:
    return [package for package in packages if importlib.util.find_spec(package) is None]


def require(*packages: str) -> None:
    """Fail at once if a package is missing, without the cost of importing the others."""
    if absent := missing(*packages):
        raise ModuleNotFoundError(name=absent[0])


def import_problem(package: str, error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name == package:
        return f"{sys.executable} has no {package}. Install it: {install_command(package)}. No GPU is needed."
    return f"{sys.executable} cannot import {package}: {error}. Try {install_command('--upgrade', package)}."


def release(version: str) -> tuple[int, ...]:
    """The major and minor numbers of a version."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def torch_problem(torch: ModuleType) -> str | None:
    """Why this torch cannot run on the virtual GPU."""
    reinstall = install_command("--upgrade", "--force-reinstall", "torch")
    if torch.version.cuda is None:
        build = "a ROCm build of" if getattr(torch.version, "hip", None) else "a CPU-only"
        return f"{sys.executable} has {build} torch. Install the CUDA build: {reinstall}. No GPU is needed."
    if release(torch.__version__) < OLDEST_TORCH or torch.version.cuda.split(".")[0] not in CUDA_SERIES:
        return (
            f"{sys.executable} has torch {torch.__version__} for CUDA {torch.version.cuda}, and the virtual "
            f"GPU needs 2.6 or later, for CUDA 12 or 13. Upgrade it: {reinstall}."
        )
    return None


def untested(package: str, version: str, newest: tuple[int, int]) -> Iterator[facts.Fact]:
    """Whether a version is newer than the `newest` release that was tested. Patch releases pass."""
    if release(version) > newest:
        yield facts.untested_version(package=package, version=version, newest="{}.{}".format(*newest))


def missing_kernels(torch: ModuleType, device: int) -> Iterator[facts.Fact]:
    """Whether this torch has no kernels for a card. The virtual GPU runs none, and so would not notice."""
    card = torch.cuda.get_device_properties(device)
    capability = (card.major, card.minor)
    built_for = (torch._C._cuda_getArchFlags() or "").split()
    if not built_for or any(runs_on(target, capability) for target in built_for):
        return
    if capability < (7, 5):
        # The default builds dropped Maxwell and Pascal in 2.8, and Volta in 2.11.
        fix = install_command("torch<2.11" if capability >= (7, 0) else "torch<2.8")
    else:
        fix = install_command("--upgrade", "torch")
    # What follows a dash is the form and the size, which would repeat this for each V100 of a list.
    model = card.name.partition("-")[0]
    yield facts.no_kernels_for_card(
        torch=str(torch.__version__), cuda=torch.version.cuda, card=model, capability=capability, install=fix
    )


def runs_on(target: str, capability: tuple[int, int]) -> bool:
    """Whether code that was compiled for a target, such as `sm_86` or `compute_120`, runs on a card."""
    parts = re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", target)
    if parts is None:
        return False
    kind, major, minor, suffix = parts.groups()
    built = (int(major), int(minor))
    if kind == "compute" and not suffix:
        # The driver compiles PTX for any later card.
        return capability >= built
    if suffix == "a":
        return capability == built
    return capability[0] == built[0] and capability >= built


def versions() -> dict[str, str]:
    """The versions of Python, of CUDA, and of the imported packages that decide memory."""
    found = {name: getattr(sys.modules.get(name), "__version__", None) for name in PACKAGES}
    found["python"] = sys.version.split()[0]
    if torch := sys.modules.get("torch"):
        found["cuda"] = torch.version.cuda
    return {name: str(version) for name, version in found.items() if version}


def allocator_settings() -> str | None:
    return next(filter(None, map(os.environ.get, variables.ALLOCATOR)), None)

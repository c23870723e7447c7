"""Checks this interpreter for `vramscope doctor`, and prints one line of JSON for each check."""

from __future__ import annotations

import importlib
import json
import sys

from . import environment


def _say(name: str, detail: str, ok: bool) -> None:
    print(json.dumps({"name": name, "ok": ok, "detail": detail}), flush=True)


def _check_package(name: str) -> bool:
    try:
        version = importlib.import_module(name).__version__
    except Exception as error:
        _say(name, environment.import_problem(name, error), ok=False)
        return False
    _say(name, version, ok=True)
    return True


def _check_virtual_gpu() -> None:
    import torch

    try:
        layer = torch.nn.Linear(8, 8, device="cuda")
        layer(torch.ones(2, 8, device="cuda")).sum().backward()
        total = torch.arange(5, device="cuda").sum().item()
    except Exception as error:
        _say("virtual GPU", f"{type(error).__name__}: {error}", ok=False)
        return
    if total == 10:
        _say("virtual GPU", "ran a forward and a backward pass", ok=True)
    else:
        _say("virtual GPU", f"0 + 1 + 2 + 3 + 4 came out as {total}. This torch is not supported.", ok=False)


def main() -> None:
    _say("Python", f"{sys.version.split()[0]} at {sys.executable}", ok=True)
    if _check_package("torch"):
        _check_virtual_gpu()
    _check_package("transformers")

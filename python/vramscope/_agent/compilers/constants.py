"""Gives Inductor the true values of the constants that it folds."""

from __future__ import annotations

from typing import Any

import torch

from ..hooks import Call


def compute(call: Call) -> Any:
    """Fold them outside the Python dispatcher, under which the operator hook sees nothing.

    They would all read as 0, and Inductor drops the work that a 0 or a 1 makes needless.
    """
    with torch._C._DisablePythonDispatcher():
        return call()

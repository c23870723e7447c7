"""The placeholders that differ between the runs of one program, which together bound what they decide.

| Run    | Floats on the host | `a < b`, of single values on the card | Masks        |
|--------|--------------------|---------------------------------------|--------------|
| usual  | 1.0                | As if `a` were 1.0                    | Full         |
| high   | Fall, from 10      | True                                  | Full         |
| low    | Rise, from near 0  | False                                 | Full         |
| sparse | 1.0                | As if `a` were 1.0                    | Nearly empty |
"""

from __future__ import annotations

import math
import os

import torch

from ...._protocol import variables

_NAME = os.environ.get(variables.PLACEHOLDERS) or "usual"
IS_USUAL, IS_HIGH, IS_LOW, IS_SPARSE = (name == _NAME for name in ("usual", "high", "low", "sparse"))

#: What the host gets for a float that is not known: finite, positive, and safe to divide by.
FLOAT = 1.0
#: A mask that is nearly empty selects one element of this many.
SPARSENESS = 1000


def number(usual: float, reads: int) -> float:
    """What a place gives in place of `usual`, after so many reads.

    A float follows the logarithm of the reads, so that it improves as much in an epoch of any length.
    """
    if not (IS_HIGH or IS_LOW) or isinstance(usual, bool):
        return usual
    if isinstance(usual, int):
        # It counts something, such as the right answers in a batch.
        return (usual + 1) * (reads + 1) if IS_LOW else usual
    doublings = math.log2(2 + reads)
    start = 1 if 0 <= usual < FLOAT else 10  # A share must stay one.
    return start * math.pow(0.93, doublings) if IS_HIGH else 0.005 * doublings


def sparse_mask(shape: torch.Size) -> torch.Tensor:
    mask = torch.zeros(shape.numel(), dtype=torch.bool, device="cpu")
    mask[::SPARSENESS] = True
    return mask.reshape(shape)

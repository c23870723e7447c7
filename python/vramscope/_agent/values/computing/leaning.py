"""The placeholders that differ between the runs of one program, with which vramscope bounds what they decide.

| Run   | Floats on the host  | Masks        |
|-------|---------------------|--------------|
| usual | 1.0                 | Full         |
| high  | Fall, from 10       | Full         |
| low   | Rise, from near 0   | Nearly empty |
"""

from __future__ import annotations

import math
import os

import torch

from ...._protocol import variables

IS_HIGH, IS_LOW = (os.environ.get(variables.PLACEHOLDERS) == name for name in ("high", "low"))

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
        return usual + reads * IS_LOW
    doublings = math.log2(2 + reads)
    return 10 * 0.93**doublings if IS_HIGH else 0.005 * doublings


def sparse_mask(shape: torch.Size) -> torch.Tensor:
    mask = torch.zeros(shape.numel(), dtype=torch.bool, device="cpu")
    mask[::SPARSENESS] = True
    return mask.reshape(shape)

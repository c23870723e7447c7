"""Finds CPU tensors that are views of a mapped checkpoint. No allocator hears of them."""

from __future__ import annotations

import gc

import torch

#: A smaller mapping is not worth a search of all objects.
_LEAST_MAPPING = 16 << 20


def size() -> int:
    """The bytes that such tensors cover now."""
    mappings = _mapped_files()
    if not mappings:
        return 0
    tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)]
    spans = sorted(_span(each) for each in tensors if each.is_cpu and torch._C._has_storage(each))
    total = covered_to = 0
    for start, end in spans:
        if end > covered_to and any(start in mapping for mapping in mappings):
            total += end - max(start, covered_to)
            covered_to = end
    return total


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    stored = tensor.untyped_storage()
    start = stored.data_ptr() + int(tensor.storage_offset()) * tensor.element_size()
    return start, min(start + tensor.nbytes, stored.data_ptr() + stored.nbytes())


def _mapped_files() -> list[range]:
    """The copy-on-write mappings, as of checkpoints. Datasets, which need not fit in RAM, are shared."""
    with open("/proc/self/maps", "rb") as maps:
        lines = [line.split(maxsplit=5) for line in maps]
    private = [line for line in lines if line[1] == b"rw-p" and line[-1].startswith(b"/")]
    ranges = [range(*(int(end, 16) for end in line[0].split(b"-"))) for line in private]
    return [each for each in ranges if len(each) >= _LEAST_MAPPING]

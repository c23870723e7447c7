"""Writes a checkpoint as sparse files, whose unwritten weights take no room and read as zeros."""

from __future__ import annotations

import itertools
import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch

from ..._protocol import variables

#: A file is mapped whole, and the kernel refuses a mapping that is far larger than the RAM.
_SHARD_BYTES = 2 << 30
_DTYPES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
    "int64": "I64",
    "int32": "I32",
    "int16": "I16",
    "int8": "I8",
    "uint8": "U8",
    "bool": "BOOL",
}

Tensors = Mapping[str, torch.Tensor]


@contextmanager
def checkpoint(tensors: Tensors, stem: str = "model") -> Iterator[Path]:
    """A folder of safetensors files with an index. Tensors on `meta` are left unwritten."""
    with tempfile.TemporaryDirectory(dir=os.environ.get(variables.SCRATCH)) as scratch:
        folder, files = Path(scratch), {}
        for number, shard in enumerate(_shards(tensors)):
            name = f"{stem}-{number:05}.safetensors"
            _write_file(shard, folder / name)
            files.update(dict.fromkeys(shard, name))
        size = sum(each.nbytes for each in tensors.values())
        index = {"metadata": {"total_size": size}, "weight_map": files}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index))
        yield folder


def _shards(tensors: Tensors) -> Iterator[Tensors]:
    shard: dict[str, torch.Tensor] = {}
    size = 0
    # A quantizer may look for a layer's scales in the file that has its weight.
    for _, layer in itertools.groupby(tensors.items(), key=lambda item: _module_of(item[0])):
        if size > _SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        for name, tensor in layer:
            shard[name] = tensor
            size += tensor.nbytes
    yield shard


def _module_of(name: str) -> str:
    """The module of a tensor. bitsandbytes names a weight's scales as if they were inside the weight."""
    return re.sub(r"\.(weight\..*|[^.]*)$", "", name)


def _write_file(tensors: Tensors, path: Path) -> None:
    # With the widest first, every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].element_size())
    entries, end = {}, 0
    for name, tensor in ordered:
        dtype = _DTYPES[str(tensor.dtype).removeprefix("torch.")]
        entries[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": (end, end + tensor.nbytes)}
        end += tensor.nbytes
    header = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for _, tensor in ordered:
            if tensor.is_meta:
                file.seek(tensor.nbytes, 1)
            else:
                file.write(bytes(tensor.flatten().view(torch.uint8).tolist()))
        file.truncate()

"""Torch tensors into and out of sealed folders."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from .. import files
from .manifest import Prefix, hash_tensor, read_shard

Tensors = dict[str, torch.Tensor]

FP8 = torch.float8_e4m3fn
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": FP8,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def can_overflow(tensor: torch.Tensor) -> bool:
    """Whether it is worth checking for infinities. FP8 codes are finite if their scale is."""
    return tensor.is_floating_point() and tensor.dtype != FP8


def write_shard(path: Path, tensors: Tensors) -> dict[str, Any]:
    """Write a safetensors file, and return its entry in the manifest.

    One tensor at a time comes to the host; the library's own writer needs them all at once.
    """
    names = sorted(tensors, key=lambda name: -tensors[name].itemsize)  # so that all are aligned
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    hashes, end = {}, 0
    for name in names:
        tensor = tensors[name]
        header[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape)}
        header[name]["data_offsets"] = [end, end := end + tensor.nbytes]
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            data = tensors[name].cpu().contiguous().view(-1).view(torch.uint8).numpy()
            hashes[name] = hash_tensor(header[name]["dtype"], header[name]["shape"], data)
            file.write(data.data)
    files.sync(path)
    return {"size": 8 + len(text) + end, "tensors": hashes}


def read_file(
    path: Path, shard: dict[str, Any], prefix: Prefix = ""
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields the tensors that `read_shard` does."""
    for name, entry, data in read_shard(path, shard, prefix):
        dtype = DTYPES[entry["dtype"]]
        flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0).to(dtype)
        yield name, flat.reshape(entry["shape"])

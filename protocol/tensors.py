"""Torch tensors into and out of sealed folders."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from . import files
from .manifest import hash_tensor, read_manifest, read_shard

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def write_shard(path: Path, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    """Write contiguous CPU tensors to disk, and return their entry in the manifest."""
    save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it private
    files.sync(path)
    hashes = {
        name: hash_tensor(_NAMES[t.dtype], list(t.shape), t.reshape(-1).view(torch.uint8).numpy())
        for name, t in tensors.items()
    }
    return {"size": path.stat().st_size, "tensors": hashes}


def read_tensors(folder: Path) -> Iterator[tuple[str, torch.Tensor]]:
    """Every tensor of a sealed folder, each checked against its hash before it is handed out."""
    for name, shard in read_manifest(folder).shards.items():
        for raw in read_shard(folder / name, shard):
            dtype = _DTYPES[raw.dtype]
            flat = torch.frombuffer(raw.data, dtype=dtype) if raw.data else torch.empty(0).to(dtype)
            yield raw.name, flat.reshape(raw.shape)

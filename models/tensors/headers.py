"""The tensors in a model's files, from their headers. A quantized one is listed as it unpacks."""

import json
import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open

from ...config.errors import BadInput
from ...protocol.weights.manifest import read_header
from ..families import read_family
from ..files import weight_files

MXFP4_GROUP = 32
"""How many values share a scale. Each takes half a byte."""
_FLOATS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


@dataclass(frozen=True)
class StoredWeight:
    """One weight. `dtype` is safetensors' name for it, and BF16 for any that is quantized."""

    shape: list[int]
    dtype: str
    parts: tuple[str, ...]
    """The stored tensors that make it: itself, or its codes and their scales."""


class StoredTensor(NamedTuple):
    path: Path
    name: str
    """In that file."""
    shape: list[int]
    dtype: str
    """As safetensors calls it."""

    def read(self) -> Any:
        """On the CPU, and mapped from the file."""
        with safe_open(self.path, "pt") as file:
            return file.get_tensor(self.name)


def stored_tensors(folder: Path) -> list[StoredTensor]:
    """Those of a model that is not quantized. Raises BadInput if a file is cut short."""
    return [
        StoredTensor(path, name, entry["shape"], entry["dtype"])
        for path in weight_files(folder)
        for name, entry in checked_header(path).items()
    ]


def read_settings(path: Path) -> dict[str, Any]:
    """The object in one of a model's JSON files."""
    try:
        keys = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise BadInput(f"{path} cannot be read: {error}") from None
    if not isinstance(keys, dict):
        raise BadInput(f"{path} holds no JSON object")
    return keys


def read_quantization(folder: Path) -> dict[str, Any]:
    """The model's `quantization_config`, or an empty one."""
    config = json.loads((folder / "config.json").read_bytes())
    sections = (config, config.get("text_config") or {})
    return next(filter(None, (section.get("quantization_config") for section in sections)), {})


def is_quantized(folder: Path) -> bool:
    """A diffusers pipeline has no config.json, and a run takes none that is quantized."""
    return (folder / "config.json").exists() and bool(read_quantization(folder))


def _method(folder: Path) -> str | None:
    if not (settings := read_quantization(folder)):
        return None
    method = str(settings.get("quant_method", "an unnamed method"))
    lacks_blocks = method == "fp8" and not settings.get("weight_block_size")
    return "fp8 without blocks" if lacks_blocks else method


def read_entries(folder: Path) -> dict[str, StoredWeight]:
    """Every weight in the files, by the name that it has once it is unpacked."""
    stored: dict[str, Any] = {}
    for path in weight_files(folder):
        with path.open("rb") as file:
            stored |= read_header(file)
    method, entries = _method(folder), {}
    for name, header in stored.items():
        shape, stem = header["shape"], name.removesuffix("_blocks")
        if method == "fp8" and header["dtype"] == "F8_E4M3":
            entries[name] = StoredWeight(shape, "BF16", (name, f"{name}_scale_inv"))
        elif method == "mxfp4" and stem != name:
            experts, outputs, groups, _ = shape
            unpacked = [experts, groups * MXFP4_GROUP, outputs]
            entries[stem] = StoredWeight(unpacked, "BF16", (name, f"{stem}_scales"))
        else:
            entries[name] = StoredWeight(shape, header["dtype"], (name,))
    for scales in [name for entry in entries.values() for name in entry.parts[1:]]:
        if not entries.pop(scales, None):
            raise BadInput(f"model.path: the weights are quantized, but {folder} lacks {scales}")
    return entries


def tensor_shapes(folder: Path, images: bool) -> dict[str, list[int]]:
    """The shape of each weight that a run loads, by its name in the files."""
    family, entries = read_family(folder), read_entries(folder).items()
    return {name: entry.shape for name, entry in entries if not family.leaves_out(name, images)}


def head_shapes(folder: Path) -> dict[str, list[int]]:
    """The shape of each weight of the model's MTP head, by its name within `MtpHead`."""
    if not (layout := read_family(folder).text.mtp):
        return {}
    entries = read_entries(folder).items()
    return {own: entry.shape for name, entry in entries if (own := layout.name_in_head(name))}


@dataclass(frozen=True)
class Weights:
    """The size of a model, as a run sees it."""

    parameters: int
    unloaded_parameters: int
    """Those that the policy does without, such as an MTP head's."""
    dtype: str
    """That of most parameters, once they are unpacked."""
    file_bytes: int


def checked_header(path: Path) -> dict[str, Any]:
    """Each tensor's entry in one of the model's files. Refuses a file that is cut short."""
    try:
        with path.open("rb") as file:
            end = [*(header := read_header(file)).values()][-1]["data_offsets"][1]
            if file.tell() + end != path.stat().st_size:
                raise ValueError("it is cut short")
    except (OSError, ValueError, LookupError) as error:
        raise BadInput(f"model.path: cannot read {path}: {error}") from None
    return header


def usual_dtype(counts: Counter[str]) -> str:
    """torch's name for the dtype that has most elements. Refuses one that cannot be trained."""
    if (dtype := counts.most_common(1)[0][0]) not in _FLOATS:
        raise BadInput(f"model.path: the weights are quantized ({dtype}), and cannot be trained")
    return _FLOATS[dtype]


def describe_weights(folder: Path, images: bool) -> Weights:
    """Counts the parameters. Refuses files that are cut short, or that cannot be unpacked."""
    if (method := _method(folder)) not in (None, "fp8", "mxfp4"):
        raise BadInput(
            f"model.path: the weights are quantized by {method}, and cannot be trained. "
            "Only block FP8 and MXFP4 can. Use the model's unquantized release."
        )
    paths = weight_files(folder)
    for path in paths:
        checked_header(path)
    family, counts, unloaded = read_family(folder), Counter[str](), 0
    for name, entry in read_entries(folder).items():
        if family.leaves_out(name, images):
            unloaded += math.prod(entry.shape)
        else:
            counts[entry.dtype] += math.prod(entry.shape)
    size = sum(path.stat().st_size for path in paths)
    return Weights(counts.total(), unloaded, usual_dtype(counts), size)

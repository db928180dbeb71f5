"""Finding the model on the login node, and what its files say about it."""

import json
import math
import os
from collections import Counter
from pathlib import Path

from ..config.errors import BadInput
from ..protocol.manifest import read_header

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_INDEX = "model.safetensors.index.json"
_FLOATS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


def check_model_path(path: str) -> None:
    """What can be told without the hub."""
    if os.path.isabs(path):
        if not os.path.isdir(path):
            raise BadInput(f"model.path: there is no folder {path}")
        if not os.path.isfile(os.path.join(path, "config.json")):
            raise BadInput(f"model.path: {path} has no config.json")
        weight_files(Path(path))


def locate_model(path: str) -> Path:
    if os.path.isabs(path):
        return Path(path)
    from huggingface_hub import snapshot_download

    try:
        patterns = [*_SMALL_FILES, "model*.safetensors"]
        return Path(snapshot_download(path, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise BadInput(
            f"model.path: {path!r} is not a folder, and the hub did not give it: {cause}"
        ) from None


def small_files(folder: Path) -> list[Path]:
    """The config and the tokenizer."""
    return sorted({path for pattern in _SMALL_FILES for path in folder.glob(pattern)})


def weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    try:
        names = set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values())
    except (OSError, ValueError, KeyError):
        raise BadInput(
            f"model.path: {folder} has no weights in safetensors. "
            "transformers' from_pretrained and save_pretrained convert other formats."
        ) from None
    return [folder / name for name in sorted(names)]


def describe_weights(folder: Path) -> tuple[int, str]:
    """The number of parameters, and the dtype in which most are stored."""
    counts: Counter[str] = Counter()
    for path in weight_files(folder):
        try:
            with path.open("rb") as file:
                entries = list(read_header(file).values())
                if file.tell() + entries[-1]["data_offsets"][1] != path.stat().st_size:
                    raise ValueError("it is cut short")
        except (OSError, ValueError, LookupError) as error:
            raise BadInput(f"model.path: cannot read {path}: {error}") from None
        for entry in entries:
            counts[entry["dtype"]] += math.prod(entry["shape"])
    dtype = counts.most_common(1)[0][0]
    if dtype not in _FLOATS:
        raise BadInput(f"model.path: the weights are quantized ({dtype}), and cannot be trained")
    return counts.total(), _FLOATS[dtype]

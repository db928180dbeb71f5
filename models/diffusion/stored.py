"""What a pipeline's files say of its weights, from their headers and without torch."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...config.errors import BadInput, suggest
from ..files import weight_files
from ..tensors.headers import Weights, checked_header, usual_dtype

TRAINED = "transformer"
"""The part of a pipeline that trains."""
ADAPTER = "pytorch_lora_weights.safetensors"
"""The file from which diffusers loads an adapter."""


def describe_pipeline(folder: Path) -> Weights:
    """The encoders and the VAE count as unloaded. Refuses files that are cut short."""
    counts = Counter[str]()
    for entry in _entries(folder / TRAINED).values():
        counts[entry["dtype"]] += math.prod(entry["shape"])
    paths = weight_files(folder)
    total = sum(math.prod(e["shape"]) for path in paths for e in checked_header(path).values())
    size = sum(path.stat().st_size for path in paths)
    return Weights(counts.total(), total - counts.total(), usual_dtype(counts), size)


def linear_modules(folder: Path) -> dict[str, list[int]]:
    """The shape of each of the transformer's matrices, by its module's name."""
    return {
        name.removesuffix(".weight"): entry["shape"]
        for name, entry in _entries(folder / TRAINED).items()
        if name.endswith(".weight") and len(entry["shape"]) == 2
    }


def adapted_modules(folder: Path, targets: Sequence[str]) -> dict[str, list[int]]:
    """Those of `linear_modules` whose names end in a target. Refuses a target that names none."""
    modules, chosen = linear_modules(folder), dict[str, list[int]]()
    for target in targets:
        if not (found := {n: s for n, s in modules.items() if f".{n}".endswith(f".{target}")}):
            advice = suggest(target, {name.rpartition(".")[2] for name in modules})
            raise BadInput(f"lora.targets: {target!r} is no linear module. {advice}")
        chosen |= found
    return chosen


def _entries(part: Path) -> dict[str, Any]:
    return {name: e for path in weight_files(part) for name, e in checked_header(path).items()}

"""What a pipeline's files say of its weights, from their headers and without torch."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ...config.errors import BadInput, suggest
from ...config.schema.diffusion import PIPELINE_ADAPTER as ADAPTER
from ..files import weight_files
from ..tensors.headers import Weights, checked_header, usual_dtype
from . import read_pipeline

ADAPTERS = {"transformer": ADAPTER, "transformer_2": "pytorch_lora_weights_2.safetensors"}
"""The file of each transformer's adapter."""
ADAPTED = "transformer."
"""In such a file, the names begin with this."""


def describe_pipeline(folder: Path) -> Weights:
    """The encoders and the VAE count as unloaded. Refuses files that are cut short."""
    counts = Counter[str]()
    for tensor in read_pipeline(folder).policy_tensors().values():
        counts[tensor.dtype] += math.prod(tensor.shape)
    paths = weight_files(folder)
    total = sum(math.prod(e["shape"]) for path in paths for e in checked_header(path).values())
    size = sum(path.stat().st_size for path in paths)
    return Weights(counts.total(), total - counts.total(), usual_dtype(counts), size)


def linear_modules(folder: Path) -> dict[str, list[int]]:
    """The shape of each of the policy's matrices, by its module's name."""
    return {
        name.removesuffix(".weight"): tensor.shape
        for name, tensor in read_pipeline(folder).policy_tensors().items()
        if name.endswith(".weight") and len(tensor.shape) == 2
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

"""The sizes of a model that decide its memory, read without torch or transformers.

They come from the tensors' shapes wherever they can, since every family names its config's keys in
its own way, and a published config leaves out those that have their default.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .families import read_family
from .files import tensor_shapes

_IN_LAYER = re.compile(r"(.*?)\.?(\d+)\.(.*)")


@dataclass(frozen=True)
class Shape:
    """A model's sizes, in elements."""

    parameters: int
    largest_tensor: int
    """In elements, with a layer's experts as one, as transformers holds them."""
    layers: int
    layer_parameters: int
    expert_parameters: int
    """The total over all layers."""
    hidden: int
    vocabulary: int
    attention_width: float
    """The sum of the widths of a layer's projections: queries, keys, values and the output."""
    mlp_width: float
    """The same for its MLP, with those experts that one token passes through."""
    experts_per_token: int
    norms: int
    """How often a layer normalizes the hidden state."""
    normalizes_heads: bool
    heads: int
    key_heads: int
    linear_sides: dict[str, int]
    """Rows plus columns, summed over the layers' linear modules of each name. An adapter has
    that many parameters for each rank."""
    packs: bool
    """See `Family.packs`."""
    has_vision: bool


def read_shape(folder: Path) -> Shape:
    """Reads the sizes from a model's config.json and the headers of its weights."""
    whole = json.loads((folder / "config.json").read_bytes())
    family, settings = read_family(folder), whole.get("text_config") or whole
    tensors = tensor_shapes(folder)
    if whole.get("tie_word_embeddings"):
        tensors.pop("lm_head.weight", None)  # some files repeat the embeddings under this name

    # Tensors are grouped by the name of their list of layers, as (layer, name in it, shape).
    stacks: dict[str, list[tuple[int, str, list[int]]]] = {}
    matrices = [[1, 1]]
    for name, shape in tensors.items():
        if found := _IN_LAYER.fullmatch(name):
            stacks.setdefault(found[1], []).append((int(found[2]), found[3], shape))
        elif len(shape) == 2:
            matrices.append(shape)
    embeddings = max(matrices, key=math.prod)
    hidden = settings.get("hidden_size") or embeddings[1]
    # A vision tower is a stack of layers too, but a smaller one.
    stack = max(stacks.values(), key=lambda s: sum(math.prod(t[2]) for t in s), default=[])
    layers = max(1, len({layer for layer, _, _ in stack}))

    elements, sides, norms = Counter[str](), Counter[str](), 0
    for _, name, shape in stack:
        if len(shape) < 2:
            norms += shape == [hidden] and bool(re.search(r"(norm|ln_?\w*)\.weight$", name))
        elif ".experts." in f".{name}":
            elements["experts"] += math.prod(shape)
        else:
            is_mlp = re.search("mlp|feed_forward|ffn|fc|moe", name)
            elements["mlp" if is_mlp else "attention"] += math.prod(shape)
            sides[name.removesuffix(".weight")] += sum(shape)

    chosen = settings.get("num_experts_per_tok") or 0
    experts = _first(settings, "num_experts", "num_local_experts", "n_routed_experts")
    active = elements["mlp"] + elements["experts"] * min(1, (chosen or 1) / experts)
    heads = _first(settings, "num_attention_heads", "n_head")
    # Two thirds of the experts are their gates and up-projections, which are one tensor.
    merged = elements["experts"] * 2 // 3 // layers
    return Shape(
        parameters=sum(map(math.prod, tensors.values())),
        largest_tensor=max(merged, *map(math.prod, tensors.values())),
        layers=layers,
        layer_parameters=elements.total() // layers,
        expert_parameters=elements["experts"],
        hidden=hidden,
        vocabulary=settings.get("vocab_size") or embeddings[0],
        attention_width=elements["attention"] / hidden / layers,
        mlp_width=active / hidden / layers,
        experts_per_token=chosen,
        norms=max(2, norms // layers),
        normalizes_heads=any("q_norm" in name for _, name, _ in stack),
        heads=heads,
        key_heads=settings.get("num_key_value_heads") or heads,
        linear_sides=dict(sides),
        packs=family.packs,
        has_vision=family.has_vision,
    )


def _first(settings: Mapping[str, Any], *names: str) -> int:
    """The value of the first of these keys that the config has, or else 1."""
    return next((value for name in names if isinstance(value := settings.get(name), int)), 1) or 1

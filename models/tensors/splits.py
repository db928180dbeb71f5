"""Which of a decoder's tensors the trainer's tensor and expert parallelism divide, by their names.

The names may be those of a model's files, or of its parameters, with or without an adapter. The
memory plan asks this too, so it needs no torch.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Literal, NamedTuple

_BY_OUTPUT = ("q_proj", "q_b_proj", "k_proj", "v_proj", "kv_b_proj", "gate_proj", "up_proj")
_BY_INPUT = ("o_proj", "down_proj")
_BLOCKS = ({"q_proj", "o_proj"}, {"q_b_proj", "o_proj"}, {"up_proj", "down_proj"})
"""An MLP that joins two projections in one matrix is none of these, and stays whole."""
_EMBEDDINGS = re.compile(r"((?:.*\.)?embed_tokens)\.weight")
_OF_EXPERTS = re.compile(r"((?:.*\.)?experts)\..*")
_OF_BLOCK = re.compile(rf"(.*)\.({'|'.join(_BY_OUTPUT + _BY_INPUT)}|sinks)(\..*)?")


class Split(NamedTuple):
    """How a tensor is divided."""

    over: Literal["tensor", "experts"]
    dim: int
    module: str
    """The attention, MLP, experts or embeddings whose forward pass must allow for it."""


def find_splits(names: Iterable[str], is_tied: bool = False) -> dict[str, Split]:
    """A block's first projections are cut by their outputs, and its last by its inputs. So of an
    adapter, only the factor on that side is cut. Embeddings are cut by their features, unless the
    head `is_tied` to them, since that needs them whole."""
    splits: dict[str, Split] = {}
    blocks: dict[str, list[re.Match[str]]] = defaultdict(list)
    for name in names:
        if found := _OF_EXPERTS.fullmatch(name):
            splits[name] = Split("experts", int(".lora_B." in name), found[1])
        elif not is_tied and (found := _EMBEDDINGS.fullmatch(name)):
            splits[name] = Split("tensor", 1, found[1])
        elif found := _OF_BLOCK.fullmatch(name):
            blocks[found[1]].append(found)
    for module, members in blocks.items():
        if not any(block <= {found[2] for found in members} for block in _BLOCKS):
            continue
        for found in members:
            by_input, name = found[2] in _BY_INPUT, found[0]
            is_whole = ".lora_B." in name or name.endswith(".bias")
            if not (is_whole if by_input else ".lora_A." in name):
                splits[name] = Split("tensor", int(by_input), module)
    return splits

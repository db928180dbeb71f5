"""The sizes of a policy's transformers, as the shapes of their stored tensors tell them."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from ..folder import PolicyFolder


class StackSize(NamedTuple):
    """A transformer's layers."""

    layers: int
    width: int
    inner: int
    """Of the MLP."""
    queries: int
    """Of all heads together, as is the next."""
    keys: int

    @classmethod
    def of(cls, folder: PolicyFolder, layers: str) -> "StackSize":
        """Of a decoder whose layers have transformers' usual names after this one."""
        queries, width = folder.shape(f"{layers}.0.self_attn.q_proj.weight")
        keys = folder.shape(f"{layers}.0.self_attn.k_proj.weight")[0]
        inner = folder.shape(f"{layers}.0.mlp.up_proj.weight")[0]
        return cls(count_layers(folder.tensors, layers), width, inner, queries, keys)

    @classmethod
    def of_tower(cls, folder: PolicyFolder, layers: str) -> "StackSize":
        inner, width = folder.shape(f"{layers}.0.mlp.fc1.weight")
        return cls(count_layers(folder.tensors, layers), width, inner, width, width)

    @property
    def activations(self) -> int:
        """The elements that one token makes in one layer. A norm's input may be in float32."""
        return 8 * self.width + 4 * self.inner + 3 * self.queries + 3 * self.keys


def count_layers(tensors: Mapping[str, object], layers: str) -> int:
    found = (re.match(rf"{re.escape(layers)}\.(\d+)\.", name) for name in tensors)
    return len({each[1] for each in found if each})

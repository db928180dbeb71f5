"""The layers of Llama and Gemma, as a policy needs them: they take and give keys and values.

transformers' own attend only to their own model's cache, and only in ways that it has masks for.
Shapes: B decisions, T tokens that ask, S that answer, K heads of keys, D elements a head.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..types.sizes import StackSize

Memory = Sequence[Tensor]
"""Keys and values, each [B, K, S, D]."""
Outputs = tuple[Tensor, Tensor, Tensor]
"""A layer's hidden states, keys and values. What has a gradient must go in and out of a layer
unnested, or ZeRO-3 would not see it, and would take the layer's backward pass to be over."""
# cuDNN would make a plan for each new shape, and batches and prompts keep changing theirs.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def group(**children: nn.Module) -> nn.ModuleDict:
    """Modules that only share a part of their names."""
    return nn.ModuleDict(children)


class Rotation(NamedTuple):
    """The rotary embedding of some positions, as factors [B, 1, T, D] in float32."""

    cosines: Tensor
    sines: Tensor

    @classmethod
    def at(cls, positions: Tensor, head: int, base: float = 10_000.0) -> "Rotation":
        exponents = torch.arange(0, head, 2, device=positions.device) / head
        angles = positions[:, None, :, None] / base**exponents
        cosines, sines = angles.cos(), angles.sin()
        return cls(torch.cat([cosines, cosines], -1), torch.cat([-sines, sines], -1))

    def __call__(self, heads: Tensor) -> Tensor:
        swapped = heads.roll(heads.shape[-1] // 2, -1)
        return torch.addcmul(heads * self.cosines, swapped, self.sines).to(heads.dtype)


def attend(queries: Tensor, memory: Memory, mask: Tensor) -> Tensor:
    """`mask` is [B, 1 or T, S]. Returns [B, T, all heads' elements].

    The queries that share a head of keys attend as one longer sequence. So no keys are copied, and
    a GPU's fused kernels apply, some of which take either a mask or groups of heads.
    """
    batch, heads, tokens, size = queries.shape
    (keys, values), shared = memory, heads // memory[0].shape[1]
    mask = mask if mask.shape[1] == 1 else mask.repeat(1, shared, 1)
    folded = queries.reshape(batch, -1, shared * tokens, size)
    with sdpa_kernel(_KERNELS):
        outputs = functional.scaled_dot_product_attention(folded, keys, values, mask[:, None])
    return outputs.reshape(queries.shape).transpose(1, 2).flatten(2)


class GemmaNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width))

    def forward(self, hidden: Tensor) -> Tensor:
        scale = 1 + self.weight.float()
        return functional.rms_norm(hidden.float(), scale.shape, scale, 1e-6).to(hidden.dtype)


class LayerStyle(NamedTuple):
    """What a decoder's sizes leave open."""

    head: int
    norm: Callable[[int], nn.Module]
    activation: Callable[[Tensor], Tensor]


class MemoryLayer(nn.Module):
    """A backbone's last layer, which is needed only for its keys and values."""

    def __init__(self, size: StackSize, style: LayerStyle, source: int | None = None) -> None:
        """`source` is the width from which they are made, if not its own."""
        super().__init__()
        self._head, source = style.head, source or size.width
        self.input_layernorm = style.norm(size.width)
        self.self_attn = group(
            k_proj=nn.Linear(source, size.keys, bias=False),
            v_proj=nn.Linear(source, size.keys, bias=False),
        )

    def forward(self, hidden: Tensor, rotation: Rotation, mask: Tensor) -> Outputs:
        normed = self.input_layernorm(hidden)
        return normed.detach(), rotation(self._heads("k", normed)), self._heads("v", normed)

    def _heads(self, part: str, inputs: Tensor) -> Tensor:
        return self.self_attn[f"{part}_proj"](inputs).unflatten(2, (-1, self._head)).transpose(1, 2)


class PolicyLayer(MemoryLayer):
    """A whole layer. It attends to a `past` if it is given one, and then to its own tokens."""

    def __init__(self, size: StackSize, style: LayerStyle, source: int | None = None) -> None:
        super().__init__(size, style, source)
        self._activation = style.activation
        self.self_attn["q_proj"] = nn.Linear(size.width, size.queries, bias=False)
        self.self_attn["o_proj"] = nn.Linear(size.queries, size.width, bias=False)
        self.post_attention_layernorm = style.norm(size.width)
        self.mlp = group(
            gate_proj=nn.Linear(size.width, size.inner, bias=False),
            up_proj=nn.Linear(size.width, size.inner, bias=False),
            down_proj=nn.Linear(size.inner, size.width, bias=False),
        )

    def forward(self, hidden: Tensor, rotation: Rotation, mask: Tensor, *past: Tensor) -> Outputs:
        change, keys, values = self._attention(self.input_layernorm(hidden), rotation, mask, past)
        hidden = hidden + change
        return hidden + self._mlp(self.post_attention_layernorm(hidden)), keys, values

    def _attention(self, normed: Tensor, rotation: Rotation, mask: Tensor, past: Memory) -> Outputs:
        own = rotation(self._heads("k", normed)), self._heads("v", normed)
        seen = [torch.cat(both, dim=2) for both in zip(past, own, strict=True)] if past else own
        return self._read(normed, rotation, mask, seen), *own

    def _read(self, normed: Tensor, rotation: Rotation, mask: Tensor, memory: Memory) -> Tensor:
        return self.self_attn["o_proj"](attend(rotation(self._heads("q", normed)), memory, mask))

    def _mlp(self, normed: Tensor) -> Tensor:
        gates = self._activation(self.mlp["gate_proj"](normed))
        return self.mlp["down_proj"](gates * self.mlp["up_proj"](normed))


def prefix_layers(size: StackSize, style: LayerStyle) -> nn.ModuleList:
    whole = (PolicyLayer(size, style) for _ in range(size.layers - 1))
    return nn.ModuleList([*whole, MemoryLayer(size, style)])

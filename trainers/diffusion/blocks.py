"""How a rank runs compiled blocks, in passes with and without gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.utils import _pytree as pytree

from ...models.diffusion.compiled import compiled_forward
from ...models.lora.layers import adapter_layers


def training_forward(block: Any) -> Callable[..., Any]:
    """A pass without gradients runs the code of the last pass with them.

    Code of its own would round differently, and so move a ratio about as far as its clip range.
    Only the reference's pass, which leaves the adapter out, is compiled apart.
    """
    layers = adapter_layers(block)
    for layer in layers:
        _skip_while_off(layer)
    forward, needed = compiled_forward(block), list[bool]()

    def call(*args: Any, **kwargs: Any) -> Any:
        inputs, structure = pytree.tree_flatten((args, dict(sorted(kwargs.items()))))
        if torch.is_grad_enabled():
            needed[:] = [getattr(each, "requires_grad", False) for each in inputs]
        elif len(needed) == len(inputs) and not any(map(_is_off, layers)):
            pairs = zip(inputs, needed, strict=True)
            inputs = [each.detach().requires_grad_() if needs else each for each, needs in pairs]
            args, kwargs = pytree.tree_unflatten(inputs, structure)
            with torch.enable_grad():
                outputs = forward(*args, **kwargs)
            return pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, outputs)
        return forward(*args, **kwargs)

    return call


def _is_off(layer: Any) -> bool:
    return not layer.scaling["default"]


def _skip_while_off(layer: Any) -> None:
    """ZeRO-3 gathers a block as one, so inside it the modules may be called in any order."""
    adapted, base = layer.forward, layer.base_layer

    def forward(inputs: torch.Tensor) -> torch.Tensor:
        if _is_off(layer):
            return functional.linear(inputs, base.weight, base.bias)
        return adapted(inputs)

    layer.forward = forward

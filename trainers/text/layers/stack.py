"""How a model's repeated layers run: compiled or plain, recomputed or kept, sharded or whole.

All of it happens inside a layer's own call. ZeRO-3 gathers the layer's weights around that call,
and again around its backward pass, so neither compiled code nor a recomputation meets its hooks.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ....config.schema import Trainer
from ....runtime.device import compile_layer
from ...parallel import zero
from ...parallel.layers import take_over
from .experts import prepare_for_compiler


class Stack:
    """Takes over the forward passes of layers that follow one another.

    The first layers are the ones that are recomputed, since the backward pass comes to them last,
    when the others' activations have been freed.
    """

    def __init__(self, layers: list[Any], trainer: Trainer, compiles: bool = False) -> None:
        self.compiles = compiles
        """Clear this to run the layers uncompiled from now on."""
        recomputed = trainer.recomputed_layers(len(layers))
        for index, layer in enumerate(layers):
            self._take_over(layer, recomputes=index < recomputed)

    @contextmanager
    def uncompiled(self) -> Iterator[None]:
        compiles, self.compiles = self.compiles, False
        yield
        self.compiles = compiles

    def _take_over(self, layer: Any, recomputes: bool) -> None:
        plain = compiled = layer.forward
        if self.compiles:
            prepare_for_compiler(layer)
            compiled = compile_layer(plain, dynamic=True)

        def compute(*args: Any, **kwargs: Any) -> Any:
            return (compiled if self.compiles else plain)(*args, **kwargs)

        take_over(layer, compute, recomputes, any(map(zero.is_sharded, layer.parameters())))

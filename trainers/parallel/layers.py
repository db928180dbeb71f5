"""Recomputing a layer, or keeping its activations, inside the layer's own call.

ZeRO-3 gathers the layer's weights around that call, and again around its backward pass, so a
recomputation never meets its hooks.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial, wraps
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from . import zero


def take_over(layer: Any, compute: Callable[..., Any], recomputes: bool, is_sharded: bool) -> None:
    """Make `compute` the layer's forward pass."""
    if is_sharded:
        zero.gather_as_one(layer)

    @wraps(layer.forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        run = partial(compute, *args, **kwargs)
        if not torch.is_grad_enabled():
            return run()
        if recomputes:
            return checkpoint(run, use_reentrant=False, preserve_rng_state=False)
        with zero.saving_no_weights(layer) if is_sharded else nullcontext():
            return run()

    layer.forward = forward
    layer.register_forward_pre_hook(_with_gradient_of_input, with_kwargs=True)


def _with_gradient_of_input(layer: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Behind frozen embeddings, the first layer that trains would be compiled apart from the rest.
    And ZeRO-3 learns from the input's gradient that a layer's backward pass is over."""
    hidden, *others = args or [kwargs.pop("hidden_states")]
    needs_none = hidden.requires_grad or not torch.is_grad_enabled()
    if not needs_none and any(parameter.requires_grad for parameter in layer.parameters()):
        hidden = hidden.detach().requires_grad_()
    return (hidden, *others), kwargs

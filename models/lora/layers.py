"""How peft's layers compute here, in the trainer and in the transformers engine.

peft makes the layers, so that their parameters have its names and layout. Their forward passes are
replaced, and the modules stay: ZeRO-3 gathers a weight only during its own module's call.
Shapes: T tokens, each of which chooses K of E experts; S = T x K; H hidden; R the adapter's rank.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers.integrations.moe import _grouped_mm
from transformers.pytorch_utils import Conv1D

from ...runtime.device import product_in_fp32
from ..experts import sort_by_expert

_RANK_MULTIPLE = 8  # a grouped product needs rows of a multiple of 16 bytes


def adapter_layers(model: Any) -> list[Any]:
    """peft's layers. Experts have two: the one for their down-projection wraps the other."""
    return [module for module in model.modules() if hasattr(module, "lora_A")]


def factors(layer: Any) -> tuple[Any, Any]:
    """The modules A and B. For experts, peft shapes their weights (E x R, in) and (out, R x E)."""
    return layer.lora_A["default"], layer.lora_B["default"]


def has_grouped_experts(module: Any) -> bool:
    """Whether this module holds a layer's experts in transformers' common form."""
    return hasattr(module, "has_gate") and hasattr(module, "down_proj")


def expert_projections(module: Any) -> tuple[str, str]:
    """The names of the two parameters of such a module."""
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def replace_forward_passes(model: Any) -> None:
    for layer in adapter_layers(model):
        if isinstance(layer.base_layer, torch.nn.Linear | Conv1D):
            _adapt_linear(layer)
        elif hasattr(layer.base_layer, "lora_A"):
            _adapt_experts(layer.base_layer, layer)


def keep_as_reference(model: Any) -> None:
    """Keeps a copy of the adapter as it is now, for `as_reference`. Call it before sharding."""
    for layer in adapter_layers(model):
        for factor in factors(layer):
            factor.register_buffer("reference", factor.weight.detach().clone(), persistent=False)


@contextmanager
def as_reference(model: Any) -> Iterator[None]:
    """Makes the model compute as when the run began: with the adapter that was kept, or with none.

    None means a scale of 0. Skipping the adapter would show ZeRO-3 the modules in an unusual order.
    """

    def switch(is_reference: bool) -> None:
        for layer in adapter_layers(model):
            if hasattr(factors(layer)[0], "reference"):
                for factor in factors(layer):
                    factor.is_reference = is_reference
            else:
                layer.set_scale("default", 0.0 if is_reference else 1.0)

    switch(True)
    try:
        yield
    finally:
        switch(False)


def project(
    inputs: torch.Tensor, weight_IO: torch.Tensor, bias: torch.Tensor | None, change: torch.Tensor
) -> torch.Tensor:
    """A frozen linear module's output plus an adapter's `change` to it, summed before rounding.

    peft and vLLM round the module's output first. An adapter that RL has trained changes it by less
    than half a step of bfloat16, so their sum rounds back to what it was, and most of the adapter
    is lost. Summed in float32, it is kept on average. `addmm` will not do: cuBLAS rounds first too.
    """
    total = product_in_fp32(inputs.flatten(0, -2), weight_IO).view(change.shape).add_(change)
    return (total if bias is None else total.add_(bias)).to(inputs.dtype)


def dithered(values: torch.Tensor, seed: int) -> torch.Tensor:
    """Rounds float32 to bfloat16's values, up or down by chance, so that the mean is exact.

    A young adapter changes a weight by less than half a step, and would be rounded away.
    """
    generator = torch.Generator(values.device).manual_seed(seed)
    bits = values.view(torch.int32)
    bits += torch.empty_like(bits).random_(1 << 16, generator=generator)
    return bits.bitwise_and_(-1 << 16).view(torch.float32)


class _Projection(torch.autograd.Function):
    """`project` for training, since torch has no gradient for a product in a wider dtype."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: torch.Tensor,
        change: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        is_transposed: bool,
    ) -> torch.Tensor:
        ctx.save_for_backward(weight)  # the parameter itself: a view would outlive ZeRO-3's release
        ctx.is_transposed = is_transposed
        return project(inputs, weight if is_transposed else weight.T, bias, change)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (weight,) = ctx.saved_tensors
        weight_OI = weight.T if ctx.is_transposed else weight
        return upstream @ weight_OI if ctx.needs_input_grad[0] else None, upstream, None, None, None


class _GroupedProjection(torch.autograd.Function):
    """Frozen experts' product with rows that are sorted by expert. It keeps no view either."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: torch.Tensor,
        weight: torch.Tensor,
        ends_E: torch.Tensor,
        is_transposed: bool,
    ) -> torch.Tensor:
        ctx.save_for_backward(weight, ends_E)
        ctx.is_transposed = is_transposed
        return _grouped_mm(inputs, weight if is_transposed else weight.mT, ends_E)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        weight, ends_E = ctx.saved_tensors
        weight_EOI = weight.mT if ctx.is_transposed else weight
        return _grouped_mm(upstream.contiguous(), weight_EOI, ends_E), None, None, None


def _weight(factor: Any) -> torch.Tensor:
    return factor.reference if factor.is_reference else factor.weight


def _adapt_linear(layer: Any) -> None:
    """Makes one of peft's layers compute through `project`."""
    base, (first, second) = layer.base_layer, factors(layer)
    is_transposed = isinstance(base, Conv1D)

    def frozen(inputs: torch.Tensor, change: torch.Tensor) -> torch.Tensor:
        return _Projection.apply(inputs, change, base.weight, base.bias, is_transposed)

    def adapted(inputs: torch.Tensor) -> torch.Tensor:
        return base(inputs, second(first(inputs) * layer.scaling["default"]))

    # Closures, since for a `partial` torch would compile each layer anew.
    first.forward = lambda inputs: functional.linear(inputs, _weight(first))
    second.forward = lambda inputs: functional.linear(inputs, _weight(second))
    first.is_reference = second.is_reference = False
    base.forward, layer.forward = frozen, adapted


def _adapt_experts(up: Any, down: Any) -> None:
    """Makes a layer's experts add their adapters' outputs, through grouped products of rank R.

    peft would add a dense change to every expert's weights in each call, and round it away.
    """
    experts = up.base_layer
    for layer in (up, down):
        _group_factors(*factors(layer), layer.num_experts)

    def activate(frozen: torch.Tensor, change: torch.Tensor) -> torch.Tensor:
        total = frozen.float() + change
        return (experts._apply_gate if experts.has_gate else experts.act_fn)(total).to(frozen.dtype)

    def forward(
        hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        experts_S, order_S, ends_E, rows_TK = sort_by_expert(top_k_index, up.num_experts)

        def frozen(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
            weight = getattr(experts, name := layer.parameter_name)
            outputs = _GroupedProjection.apply(inputs, weight, ends_E, experts.is_transposed)
            if experts.has_bias:
                return outputs + getattr(experts, f"{name}_bias")[experts_S]
            return outputs

        def change(layer: Any, inputs: torch.Tensor, scale: Any = 1.0) -> torch.Tensor:
            first, second = factors(layer)
            return second(first(inputs, ends_E) * (scale * layer.scaling["default"]), ends_E)

        # A grouped product has no output in float32, so `project` cannot serve here. A small change
        # is also kept if the sum is rounded only after the next operation, which moves it off
        # bfloat16's steps. That is the activation, and then the product with the router's weight.
        inputs_SH = hidden_states[order_S // top_k_index.shape[1]]
        terms = frozen(up, inputs_SH), change(up, inputs_SH)
        # The backward pass computes the activation again, rather than keep it in float32.
        inner = checkpoint(activate, *terms, use_reentrant=False, preserve_rng_state=False)
        weights_S1 = top_k_weights.flatten()[order_S, None]
        outputs_SH = torch.addcmul(change(down, inner, weights_S1), frozen(down, inner), weights_S1)
        outputs_TKH = outputs_SH.index_select(0, rows_TK.flatten()).unflatten(0, rows_TK.shape)
        return outputs_TKH.sum(1).to(hidden_states.dtype)

    experts.forward, down.forward = forward, experts.__call__


def _group_factors(first: Any, second: Any, experts: int) -> None:
    """Makes A and B take rows that are sorted by expert, and where each expert's rows end."""
    padding = -(first.out_features // experts) % _RANK_MULTIPLE

    def of_first(inputs: torch.Tensor, ends_E: torch.Tensor) -> torch.Tensor:
        weight_ERI = _weight(first).unflatten(0, (len(ends_E), -1))
        return _grouped_mm(inputs, functional.pad(weight_ERI, (0, 0, 0, padding)).mT, ends_E)

    def of_second(inputs: torch.Tensor, ends_E: torch.Tensor) -> torch.Tensor:
        weight_EOR = _weight(second).unflatten(1, (-1, len(ends_E))).permute(2, 0, 1)
        return _grouped_mm(inputs, functional.pad(weight_EOR, (0, padding)).contiguous().mT, ends_E)

    first.forward, second.forward = of_first, of_second
    first.is_reference = second.is_reference = False

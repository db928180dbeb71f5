"""A mixture's experts, written for the compiler.

transformers' own pass adds up gradients with atomic operations, and keeps each expert's output for
the gradient of the router's weights. Here every move of rows is a gather, in both passes, and the
router's weights are applied to the narrower rows before the down-projection.

Shapes: T tokens, each of which chooses K of E experts; S = T x K rows; H hidden.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import _grouped_mm

from ....models.experts import sort_by_expert
from ....models.lora.layers import expert_projections, has_grouped_experts


def prepare_for_compiler(layer: torch.nn.Module) -> None:
    """Experts with an adapter have a pass of their own, which stays."""
    for module in layer.modules():
        if has_grouped_experts(module) and "forward" not in vars(module):
            _replace_forward(module)


def _replace_forward(experts: Any) -> None:
    plain = experts.forward

    # Uncompiled, transformers' pass is the leaner one, and `agreement` has it to compare with.
    def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return run_experts(experts, hidden_states, top_k_index, top_k_weights)
        return plain(hidden_states, top_k_index, top_k_weights)

    experts.forward = forward


def run_experts(experts: Any, hidden_TH: Tensor, chosen_TK: Tensor, weights_TK: Tensor) -> Tensor:
    """The weighted sum of each token's experts."""
    up, down = expert_projections(experts)
    count = len(experts.down_proj)
    experts_S, order_S, ends_E, rows_TK = sort_by_expert(chosen_TK, count)
    tokens_S, weights_S1 = order_S // chosen_TK.shape[1], weights_TK.flatten()[order_S, None]

    def project(name: str, inputs: Tensor, bias_weights: Tensor | float) -> Tensor:
        weight = getattr(experts, name)
        outputs = _grouped_mm(inputs, weight if experts.is_transposed else weight.mT, ends_E)
        if not experts.has_bias:
            return outputs
        # As a product, the biases' gradients add up in float32.
        numbers_E = torch.arange(count, device=inputs.device)
        picks_SE = ((experts_S[:, None] == numbers_E) * bias_weights).to(outputs.dtype)
        return outputs + picks_SE @ getattr(experts, f"{name}_bias")

    inner = project(up, Spread.apply(hidden_TH, tokens_S, rows_TK), 1.0)
    inner = (experts._apply_gate if experts.has_gate else experts.act_fn)(inner)
    outputs_SH = project(down, (inner * weights_S1).to(inner.dtype), weights_S1)
    return Collect.apply(outputs_SH, tokens_S, rows_TK).to(hidden_TH.dtype)


def _sum_for_each_token(tensor_SH: Tensor, rows_TK: Tensor) -> Tensor:
    first, *others = (tensor_SH[rows_T].float() for rows_T in rows_TK.unbind(1))
    return sum(others, first).to(tensor_SH.dtype)


class Spread(torch.autograd.Function):
    """Copies each token to its K rows."""

    @staticmethod
    def forward(ctx: Any, hidden_TH: Tensor, tokens_S: Tensor, rows_TK: Tensor) -> Tensor:
        ctx.save_for_backward(rows_TK)
        return hidden_TH[tokens_S]

    @staticmethod
    def backward(ctx: Any, upstream_SH: Tensor) -> tuple[Tensor, None, None]:
        return _sum_for_each_token(upstream_SH, *ctx.saved_tensors), None, None


class Collect(torch.autograd.Function):
    """Adds up each token's K rows."""

    @staticmethod
    def forward(ctx: Any, outputs_SH: Tensor, tokens_S: Tensor, rows_TK: Tensor) -> Tensor:
        ctx.save_for_backward(tokens_S)
        return _sum_for_each_token(outputs_SH, rows_TK)

    @staticmethod
    def backward(ctx: Any, upstream_TH: Tensor) -> tuple[Tensor, None, None]:
        return upstream_TH[ctx.saved_tensors[0]], None, None

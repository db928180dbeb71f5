"""Making vLLM add an adapter's output before it rounds. `models.adapters.project` says why."""

from typing import Any

import torch
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA

from ....models.adapters import project


def round_once() -> None:
    """Patches every LoRA layer of this process."""
    for name in ("_apply_sync", "_apply_lora_to_output"):
        if not hasattr(BaseLinearLayerWithLoRA, name):
            raise ImportError(f"this vLLM's LoRA layers have no {name}. See docs/install.md.")
    BaseLinearLayerWithLoRA._apply_sync = _apply


def _apply(layer: Any, inputs: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    zeros = inputs.new_zeros(*inputs.shape[:-1], sum(layer.output_slices))
    change = layer._apply_lora_to_output(inputs, zeros)
    return project(inputs, layer.base_layer.weight.T, bias, change)

"""A pipeline's transformer as DeepSpeed trains it: with its blocks recomputed or kept."""

from typing import Any

import torch

from ...config.schema import Trainer
from ...models.diffusion.compiled import blocks_of
from ..parallel.layers import take_over
from ..parallel.learner import Networks
from .blocks import training_forward


class Denoiser(Networks):
    """Called like the transformer that it holds, which stays without dropout."""

    def __init__(self, model: Any, trainer: Trainer, compiles: bool) -> None:
        super().__init__()
        self.model, blocks = model, blocks_of(model)
        for index, block in enumerate(blocks):
            compute = training_forward(block) if compiles else block.forward
            recomputes = index < trainer.recomputed_layers(len(blocks))
            take_over(block, compute, recomputes, is_sharded=trainer.zero_stage == 3)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def train(self, mode: bool = True) -> "Denoiser":
        self.training = mode
        return self

    def named(self) -> dict[str, torch.Tensor]:
        return {name: p for name, p in self.model.named_parameters() if p.requires_grad}

    def in_backward_order(self) -> list[torch.Tensor]:
        return [*reversed(self.named().values())]

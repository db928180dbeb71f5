"""A pipeline's transformer as DeepSpeed trains it: with its blocks recomputed or kept."""

from typing import Any

import torch

from ...config.schema import Trainer
from ...models.diffusion.compiled import blocks_of
from ..parallel.layers import take_over
from ..parallel.learner import OneNetwork
from .attention import lay_gradients_out_like_outputs
from .blocks import training_forward


class Denoiser(OneNetwork):
    """Called like the transformer that it holds."""

    def __init__(self, model: Any, trainer: Trainer, compiles: bool) -> None:
        super().__init__(model)
        if torch.cuda.is_available():
            lay_gradients_out_like_outputs()
        blocks = blocks_of(model)
        for index, block in enumerate(blocks):
            compute = training_forward(block) if compiles else block.forward
            recomputes = index < trainer.recomputed_layers(len(blocks))
            take_over(block, compute, recomputes, is_sharded=trainer.zero_stage == 3)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

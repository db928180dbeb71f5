"""SFT: flow matching on the rows' images or videos."""

from dataclasses import dataclass

import torch

from ....models.diffusion.loaded import PromptEncoder
from ....models.diffusion.media import Caption
from ....models.images import Picture
from ...metrics.sums import LossSums, summed
from .. import objectives
from ..learner import DiffusionLearner


@dataclass(frozen=True)
class Captioned:
    """What SFT learns from. The seed fixes its time and its noise."""

    prompt: Caption
    picture: Picture
    seed: int


class FlowSftLearner(DiffusionLearner):
    """There are no workers, so each rank holds the text encoders and the VAE."""

    def _load_encoders(self, dtype: torch.dtype) -> None:
        self._prompts = PromptEncoder(self._family, self._canvas, dtype, self.device)
        self._negative, self._guidance = self._prompts.negative(self.config), 1.0

    def _method_loss(self, batch: list[Captioned], divisor: int) -> tuple[torch.Tensor, LossSums]:
        data = torch.stack([self._prompts.latent(each.picture) for each in batch]).to(self.device)
        field = self._field(self.engine, [self._prompts.encode(each.prompt) for each in batch])
        seeds = [each.seed for each in batch]
        return summed(objectives.denoising(field, data, seeds), divisor)

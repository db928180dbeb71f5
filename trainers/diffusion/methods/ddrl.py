"""DDRL: the clipped loss, with flow matching on the rows' examples in place of a KL term."""

from dataclasses import dataclass

import torch

from ....data.order import derive_seed
from ....models.diffusion.flow import Transition
from ....protocol.exchange.bulk import StoredArray
from ...kind import ShardedUpdate
from ...metrics.sums import LossSums
from ...parallel.learner import MicroBatch
from ...uniform import UniformKind
from .. import objectives
from .base import RankedGroup
from .flow_grpo import FlowGrpoLearner


@dataclass(frozen=True)
class EncodedExample:
    """The latent of a row's example. The seed fixes its time and its noise."""

    prompt: dict[str, StoredArray]
    latent: StoredArray
    seed: int
    among: int
    """How many the update has, whose mean is the SFT term."""


class DdrlLearner(FlowGrpoLearner):
    """A prompt's example is noised once for each of its samples. Examples have micro-batches of
    their own, which take one pass as those of moves do, and so no more memory."""

    def plan(self, kind: UniformKind, parts: list[list[RankedGroup]]) -> list[ShardedUpdate]:
        updates = super().plan(kind, parts)
        for update, part in zip(updates, parts, strict=True):
            for shard, more in zip(update.shards, kind.shard(_examples(part)).shards, strict=True):
                shard += more
        return updates

    def _method_loss(self, batch: MicroBatch, divisor: int) -> tuple[torch.Tensor, LossSums]:
        if not isinstance(batch[0], EncodedExample):
            return super()._method_loss(batch, divisor)
        field, seeds = self._field_of(self.engine, batch), [example.seed for example in batch]
        term = objectives.denoising(field, self._stack(batch, "latent"), seeds).sum()
        term = term / batch[0].among
        loss = self.config.diffusion.sft_weight * term
        return loss, LossSums({"loss": loss.detach(), "sft_loss": term.detach()})

    def _log_ratios(self, gains: torch.Tensor, transition: Transition) -> torch.Tensor:
        return gains / transition.precision  # which leaves out the variance


def _examples(part: list[RankedGroup]) -> list[EncodedExample]:
    among, examples = sum(len(group.advantages) for group in part), []
    for drawings, advantages, seed in part:
        seeds = (derive_seed(seed, place) for place in range(len(advantages)))
        examples += [EncodedExample(drawings.prompt, drawings.example, s, among) for s in seeds]
    return examples

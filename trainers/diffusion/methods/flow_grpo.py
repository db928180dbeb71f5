"""Flow-GRPO: PPO's clipped loss on each noisy step, with the advantage of that step's sample."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

import torch

from ....models.diffusion.flow import Transition
from ....protocol.exchange.bulk import StoredArray
from ...kind import ShardedUpdate
from ...metrics.sums import LossSums, summed
from ...parallel.learner import MicroBatch
from ...parallel.ranks import RankGroup
from ...uniform import UniformKind
from .. import objectives
from .base import RankedGroup, RolloutLearner


@dataclass
class Move:
    """One noisy step of one sample."""

    prompt: dict[str, StoredArray]
    step: int
    before: StoredArray
    after: StoredArray
    advantage: float
    sampler_logprob: float
    old_logprob: float | None = None
    """The trainer's, before the batch's first update. In that update it need not be known."""


class FlowGrpoLearner(RolloutLearner):
    def plan(self, kind: UniformKind, parts: list[list[RankedGroup]]) -> list[ShardedUpdate]:
        updates = [kind.shard([m for group in part for m in self._moves(group)]) for part in parts]
        for update in updates[1:]:
            _add_old_logprobs(kind.ranks, update)
        return updates

    @torch.no_grad()
    def logprobs(self, batch: list[Move]) -> list[float]:
        """Of each move, under the weights as they are."""
        self.tick()
        if not batch:
            self._idle_pass()
            return []
        return self._transition(self.engine, batch).log_prob(self._stack(batch, "after")).tolist()

    def _method_loss(self, batch: MicroBatch, divisor: int) -> tuple[torch.Tensor, LossSums]:
        if kl_weight := self.config.algorithm.kl:
            with self._at_start() as network:
                reference = self._transition(network, batch)
        transition = self._transition(self.engine, batch)
        new = transition.log_prob(self._stack(batch, "after"))
        old = new.detach() if batch[0].old_logprob is None else self._stack(batch, "old_logprob")
        advantages, clip = self._stack(batch, "advantage"), self.config.diffusion.clip
        log_ratios = self._log_ratios(new - old, transition)
        losses, is_clipped = objectives.clipped(log_ratios, advantages, clip)
        gap = (old - self._stack(batch, "sampler_logprob")).abs()
        totals = {"clipped_share": is_clipped, "logprob_gap": gap}
        if kl_weight:
            totals["kl"] = transition.kl(reference)
            losses = losses + kl_weight * totals["kl"]
        return summed(losses, divisor, **totals)

    def _log_ratios(self, gains: torch.Tensor, transition: Transition) -> torch.Tensor:
        """What is clipped, given how much each move's log-prob has gained."""
        return gains

    def _transition(self, network: Any, batch: list[Move]) -> Transition:
        steps = self._stack(batch, "step").long()
        points = self._stack(batch, "before")
        return self._sampler.transition(self._field_of(network, batch), points, steps)

    def _moves(self, group: RankedGroup) -> Iterator[Move]:
        drawings, stride = group.drawings, self.config.diffusion.train_every
        for sample, advantage in zip(drawings.samples, group.advantages, strict=True):
            ends = zip(pairwise(sample.latents), sample.logprobs.tolist(), strict=True)
            steps = enumerate(ends, drawings.first_step)
            for step, ((before, after), logprob) in islice(steps, 0, None, stride):
                yield Move(drawings.prompt, step, before, after, advantage, logprob)


def _add_old_logprobs(ranks: RankGroup, update: ShardedUpdate) -> None:
    """In the update's own micro-batches, since another shape would round otherwise, and the
    clip range is about as small as that rounding."""
    results = ranks.call_by_shard(_logprobs, [(shard,) for shard in update.shards])
    for shard, values in zip(update.shards, results, strict=True):
        moves = (move for batch in shard for move in batch)
        for move, value in zip(moves, values, strict=True):
            move.old_logprob = value


def _logprobs(ranks: RankGroup[FlowGrpoLearner], batches: list[MicroBatch]) -> list[float]:
    return [value for batch in batches for value in ranks.learner.logprobs(batch)]

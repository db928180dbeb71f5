"""From a batch of scored samples to its advantages, and to the updates that learn from them."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch

from ...config.schema import Config
from ...data.drawings import Drawings
from ...data.order import derive_seed
from ..kind import ShardedUpdate
from ..parallel.learner import MicroBatch
from ..parallel.ranks import RankGroup
from . import objectives
from .kind import DiffusionKind, divide
from .learner import DiffusionLearner, Move


def advantages_of(groups: list[Drawings], config: Config) -> list[list[float]]:
    sizes = [len(group.samples) for group in groups]
    totals = [[sample.reward] for group in groups for sample in group.samples]
    rewards = torch.tensor(totals, dtype=torch.float64)
    numbers = torch.repeat_interleave(torch.tensor(sizes))
    scale: Any = config.algorithm.scale
    values = objectives.advantages(rewards, numbers, torch.ones(1), scale)
    return [part.tolist() for part in values.split(sizes)]


def plan_updates(
    kind: DiffusionKind, step: int, groups: list[Drawings], advantages: list[list[float]]
) -> list[ShardedUpdate]:
    algorithm, updates = kind.config.algorithm, []
    pairs = list(zip(groups, advantages, strict=True))
    for epoch in range(algorithm.epochs):
        order = sorted(
            range(len(pairs)), key=lambda i: derive_seed(kind.config.seed, step, epoch, i)
        )
        for part in divide(order, min(algorithm.minibatches, len(order))):
            updates.append(kind.shard([move for i in part for move in _moves(*pairs[i])]))
    for update in updates[1:]:
        _add_old_logprobs(kind.ranks, update)
    return updates


def _add_old_logprobs(ranks: RankGroup[DiffusionLearner], update: ShardedUpdate) -> None:
    """In the update's own micro-batches, since another shape would round otherwise, and the
    clip range is about as small as that rounding."""
    results = ranks.call_by_shard(_logprobs, [(shard,) for shard in update.shards])
    for shard, values in zip(update.shards, results, strict=True):
        moves = (move for batch in shard for move in batch)
        for move, value in zip(moves, values, strict=True):
            move.old_logprob = value


def _moves(group: Drawings, advantages: list[float]) -> Iterator[Move]:
    for sample, advantage in zip(group.samples, advantages, strict=True):
        ends = zip(pairwise(sample.latents), sample.logprobs.tolist(), strict=True)
        for place, ((before, after), logprob) in enumerate(ends):
            yield Move(group.prompt, group.first_step + place, before, after, advantage, logprob)


def _logprobs(ranks: RankGroup[DiffusionLearner], batches: list[MicroBatch]) -> list[float]:
    return [value for batch in batches for value in ranks.learner.logprobs(batch)]

"""From a batch of scored samples to its advantages, and to the updates that learn from them."""

import math
from typing import Any

import torch

from ...config.references import reward_names
from ...config.schema import Config
from ...data.drawings import Drawings
from ...data.order import derive_seed
from ..kind import ShardedUpdate
from ..uniform import UniformKind, divide
from . import objectives
from .methods.base import RankedGroup, RolloutLearner


def advantages_of(groups: list[Drawings], config: Config) -> list[list[float]]:
    own, sizes = config.diffusion, [len(group.samples) for group in groups]
    samples = [sample for group in groups for sample in group.samples]
    rewards, weights = [[sample.reward] for sample in samples], [1.0]
    if own.rewards_apart:
        names, weights = reward_names(config), [reward.weight for reward in config.rewards]
        given = ([sample.rewards[name] for name in names] for sample in samples)
        rewards = [[math.nan if value is None else value for value in row] for row in given]
    numbers = torch.repeat_interleave(torch.tensor(sizes))
    scale: Any = config.algorithm.scale
    table = torch.tensor(rewards, dtype=torch.float64)
    values = objectives.advantages(table, numbers, torch.tensor(weights), scale)
    values = objectives.exponential(values) if own.exponential_advantages else values
    return [part.tolist() for part in values.split(sizes)]


def plan_updates(
    kind: UniformKind, step: int, groups: list[Drawings], advantages: list[list[float]]
) -> list[ShardedUpdate]:
    config, learner, parts = kind.config, kind.ranks.learner, []
    assert isinstance(learner, RolloutLearner)
    for epoch in range(config.algorithm.epochs):
        seeds = [derive_seed(config.seed, step, epoch, place) for place in range(len(groups))]
        ranked = sorted(map(RankedGroup, groups, advantages, seeds), key=lambda each: each.seed)
        parts += divide(ranked, min(config.algorithm.minibatches, len(ranked)))
    return learner.plan(kind, parts)

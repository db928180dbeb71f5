"""From a batch of episodes to each decision's advantage, and to the updates that learn from it."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import numpy as np

from ...data.order import derive_seed
from ...data.robots.episodes import RobotEpisode, RobotGroup
from ..algorithms import advantages
from ..kind import ShardedUpdate
from ..parallel.ranks import RankGroup
from ..uniform import UniformKind, divide
from .reinforcement import Choice, ReinforcedLearner

_Played = list[tuple[RobotEpisode, list[Choice]]]


def plan_updates(kind: UniformKind, step: int, groups: list[RobotGroup]) -> list[ShardedUpdate]:
    """Every epoch has the same micro-batches, so one pass gives all their old log-probs."""
    algorithm = kind.config.algorithm
    played = [
        (episode, [Choice(decision, group.instruction) for decision in episode.decisions])
        for group in groups
        for episode in group.episodes
    ]
    updates = (_with_critic if algorithm.has_critic else _by_rewards)(kind, step, groups, played)
    return updates * algorithm.epochs


def _by_rewards(
    kind: UniformKind, step: int, groups: list[RobotGroup], played: _Played
) -> list[ShardedUpdate]:
    """A group that succeeds throughout, or fails throughout, has no advantage and is not run."""
    algorithm = kind.config.algorithm
    rewards = [[episode.reward for episode in group.episodes] for group in groups]
    of_episodes = chain.from_iterable(advantages.normalised(rewards, algorithm))
    useful = [
        replace(choice, advantage=advantage)
        for (_, choices), advantage in zip(played, of_episodes, strict=True)
        if advantage
        for choice in choices
    ]
    updates = _minibatches(kind, step, useful)
    for update in updates[1:] if algorithm.epochs == 1 else updates:
        _appraise(kind.ranks, update)
    return updates


def _with_critic(
    kind: UniformKind, step: int, groups: list[RobotGroup], played: _Played
) -> list[ShardedUpdate]:
    """GAE, in which a chunk is one step. What follows a limit on the steps is worth its value."""
    critic, choices = kind.config.critic, [choice for _, own in played for choice in own]
    updates = _minibatches(kind, step, choices)
    ends = {
        place: replace(own[-1], decision=replace(own[-1].decision, observation=last))
        for place, (episode, own) in enumerate(played)
        if critic.bootstrap and (last := episode.last_observation)
    }
    for update in updates + [kind.shard([*ends.values()])] * bool(ends):
        _appraise(kind.ranks, update)
    estimates, targets = [], list[float]()
    for place, (_, own) in enumerate(played):
        rewards, values = np.array([(each.decision.reward, each.old_value) for each in own]).T
        last_value = ends[place].old_value if place in ends else 0.0
        estimate, returns = advantages.generalised(rewards, values, last_value, critic)
        estimates.append(estimate)
        targets.extend(returns)
    if kind.config.algorithm.scale == "batch":
        estimates = advantages.whitened(estimates)
    for choice, advantage, target in zip(choices, np.concatenate(estimates), targets, strict=True):
        choice.advantage, choice.target = float(advantage), float(target)
    return updates


def _minibatches(kind: UniformKind, step: int, choices: list[Choice]) -> list[ShardedUpdate]:
    """An episode's decisions are much alike, so they are spread over all updates."""
    order = np.random.default_rng(derive_seed(kind.config.seed, step)).permutation(len(choices))
    count = max(1, min(kind.config.algorithm.minibatches, len(choices)))
    return [kind.shard(part) for part in divide([choices[place] for place in order], count)]


def _appraise(ranks: RankGroup, update: ShardedUpdate) -> None:
    """In the update's own micro-batches, since in bfloat16 another shape would round otherwise."""
    results = ranks.call_by_shard(_of_shard, [(shard,) for shard in update.shards])
    for choice, (logprobs, value) in zip(_choices(update), chain(*results), strict=True):
        choice.old_logprobs, choice.old_value = logprobs, value


def _choices(update: ShardedUpdate) -> Iterator[Choice]:
    return (choice for shard in update.shards for batch in shard for choice in batch)


def _of_shard(
    ranks: RankGroup[ReinforcedLearner], batches: list[list[Choice]]
) -> list[tuple[np.ndarray, float]]:
    return [each for batch in batches for each in ranks.learner.appraise(batch)]

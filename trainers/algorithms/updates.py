"""From a step's scored groups to its updates: who learns what, and how much each token counts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...config.limits import LARGEST_REWARD
from ...config.schema import POLICY_LOSSES, Config
from ...data.group import Group, SampleStatus
from ...data.order import derive_seed
from ...runtime.user_code import load_function
from ..text.batching import Tree, TreeCompletion, completions_of, to_tree
from . import advantages

Annotate = Callable[[list[Tree], list[str]], None]
"""Adds to each completion's `extras` what the named networks make of it, without gradients."""


@dataclass(frozen=True)
class Update:
    """The samples of one optimizer step."""

    trees: list[Tree]
    divisor: int
    """The loss is summed over the samples, and divided by this."""
    weight: int = 1
    """How many tokens, samples or prompts the policy's loss is then a mean of."""


class Planner:
    """Gives samples their advantages, and divides them into minibatches and epochs."""

    def __init__(self, config: Config, annotate: Annotate) -> None:
        self._config, self._algorithm, self._annotate = config, config.algorithm, annotate
        algorithm = config.algorithm
        self._user_advantage = load_function(algorithm.advantage) if algorithm.advantage else None
        wanted = {
            "proximal": algorithm.updates > 1 or algorithm.correction == "m2po",
            "reference": algorithm.needs_reference,
            "teacher": config.distill.teachers and not config.distill.nodes,
        }
        self._annotations = [name for name, is_wanted in wanted.items() if is_wanted]
        others = algorithm.kl or algorithm.entropy or algorithm.extra_losses or algorithm.has_critic
        others = others or config.trainer.router_balance
        # Then a sample without an advantage has no gradient, and need not be run.
        self._skips = algorithm.loss in POLICY_LOSSES and not (others or config.distill.teachers)
        self.extreme_advantages = 0
        """In the last plan, the samples whose advantage from the user's function was set to 0."""
        self.advantages: list[list[float]] = []
        """In the last plan, the mean over each scored sample's tokens, by group."""

    def plan(self, groups: list[Group], step: int) -> list[Update]:
        algorithm = self._algorithm
        groups = [group for group in groups if group.scored]
        trees = self._with_advantages(groups)
        self.advantages = [[float(np.mean(c.advantage)) for c in t.completions] for t in trees]
        if algorithm.mask_truncated:
            for tree, group in zip(trees, groups, strict=True):
                pairs = zip(tree.completions, group.scored, strict=True)
                tree.completions[:] = [c for c, s in pairs if s.status is SampleStatus.FINISHED]
        trees = [tree for tree in trees if tree.completions]
        if self._annotations:
            self._annotate(self._useful(trees), self._annotations)
        if algorithm.correction == "m2po":
            mask_largest(self._useful(trees), algorithm.max_second_moment)
        updates = []
        for epoch in range(algorithm.epochs):
            order = list(range(len(trees)))
            if algorithm.minibatches > 1:
                order.sort(key=lambda place: derive_seed(self._config.seed, step, epoch, place))
            for first in range(max(1, min(algorithm.minibatches, len(trees)))):
                minibatch = [trees[i] for i in order[first :: algorithm.minibatches]]
                update = weigh(minibatch, self._config)
                updates.append(replace(update, trees=self._useful(update.trees)))
        if not any(update.trees for update in updates) and trees and not self._annotations:
            # With nothing to learn, one completion stays, to measure the log-prob gap.
            updates[0].trees.append(replace(trees[-1], completions=trees[-1].completions[:1]))
        return updates

    def _with_advantages(self, groups: list[Group]) -> list[Tree]:
        config, algorithm = self._config, self._algorithm
        scored = [group.scored for group in groups]
        views, rewards = [config.for_set(group.set_key) for group in groups], []
        for samples, view in zip(scored, views, strict=True):
            buffer = view.rollout.max_new_tokens, algorithm.overlong_buffer
            penalties = (advantages.overlong_penalty(s.longest_turn, *buffer) for s in samples)
            rewards.append([(s.reward or 0.0) + p for s, p in zip(samples, penalties, strict=True)])
        values: list[list[Any]]
        if self._user_advantage:
            lengths = [[len(sample.token_ids) for sample in samples] for samples in scored]
            values = advantages.by_user_function(self._user_advantage, rewards, lengths)
            values = self._without_extremes(values)
        elif algorithm.has_critic:
            return self._with_critic(groups, rewards)
        elif config.environments:
            discounts = [view.environment.discount for view in views]
            values = advantages.by_turn(scored, rewards, algorithm, discounts)
        else:
            values = advantages.normalised(rewards, algorithm)
        return list(map(to_tree, groups, scored, values))

    def _without_extremes(self, groups: list[list[np.ndarray]]) -> list[list[np.ndarray]]:
        """One sample's NaN, as from dividing by a deviation of 0, would cost the whole update."""
        self.extreme_advantages = 0
        for group in groups:
            for index, values in enumerate(group):
                if not (np.abs(values) <= LARGEST_REWARD).all():
                    group[index] = np.zeros_like(values)
                    self.extreme_advantages += 1
        return groups

    def _with_critic(self, groups: list[Group], rewards: list[list[float]]) -> list[Tree]:
        """Estimate advantages from the critic's values, which are kept for its own loss."""
        critic = self._config.critic
        trees = [to_tree(g, g.scored, totals) for g, totals in zip(groups, rewards, strict=True)]
        longer = [
            replace(t, completions=[c.with_last_state() for c in t.completions]) for t in trees
        ]
        self._annotate(longer, ["values"])
        samples, estimates = [sample for group in groups for sample in group.scored], []
        for completion, sample in zip(completions_of(trees), samples, strict=True):
            values, last = completion.extras["values"][:-1], completion.extras["values"][-1]
            if not (critic.bootstrap and sample.status is SampleStatus.TRUNCATED):
                last = np.zeros_like(last)  # nothing follows a state that is final
            by_token = advantages.at_turns_ends(sample, float(completion.advantage))
            estimate, returns = advantages.generalised(by_token, values, last, critic)
            completion.extras.update(values=values, returns=returns)
            estimates.append(estimate)
        scales = self._algorithm.scale == "batch" and estimates
        in_order = iter(advantages.whitened(estimates) if scales else estimates)
        for tree in trees:
            tree.completions[:] = [replace(c, advantage=next(in_order)) for c in tree.completions]
        return trees

    def _useful(self, trees: list[Tree]) -> list[Tree]:
        """Leave out the completions that would have no gradient."""
        if not self._skips:
            return trees
        kept = [
            replace(t, completions=[c for c in t.completions if np.any(c.advantage)]) for t in trees
        ]
        return [tree for tree in kept if tree.completions]


def weigh(trees: list[Tree], config: Config) -> Update:
    """Give each completion the weights that turn a mean over tokens into each term's aggregation.

    They are worked out over the whole update, so its split into micro-batches cannot matter.
    """
    algorithm = config.algorithm
    terms = dict.fromkeys(("policy", "kl", "entropy", "distill"), (algorithm.aggregation, "all"))
    terms |= {extra.label: (extra.aggregation, extra.samples) for extra in algorithm.extra_losses}
    divisor = max(1, sum(map(_length, completions_of(trees))))
    # One constant for all data sets, or the tokens of a set with a lower limit would count more.
    views = (view for key, view in config.for_sets().items() if not key.startswith("data.eval."))
    constant = max(view.rollout.max_new_tokens for view in views)
    weighed = [
        replace(t, completions=[replace(c, weights={}) for c in t.completions]) for t in trees
    ]
    for name, (aggregation, samples) in terms.items():
        if (aggregation, samples) == ("token", "all"):
            continue
        groups = [[c for c in tree.completions if _is_among(c, samples)] for tree in weighed]
        groups = [group for group in groups if group]
        count, tokens = sum(map(len, groups)), sum(_length(c) for g in groups for c in g)
        for completion in completions_of(weighed):
            completion.weights[name] = 0.0
        for group in groups:
            of_group = sum(map(_length, group))
            for completion in group:
                shares = {
                    "token": tokens,
                    "sequence": count * _length(completion),
                    "prompt": len(groups) * of_group,
                    "constant": count * constant,
                }
                completion.weights[name] = divisor / shares[aggregation]
    counts = {"token": divisor, "prompt": len(trees)}
    weight = counts.get(algorithm.aggregation, len(completions_of(trees))) if trees else 0
    return Update(weighed, divisor, weight)


def mask_largest(trees: list[Tree], limit: float) -> None:
    """M2PO: leave out the largest squared log-weights, until the others' mean is within `limit`."""
    completions = completions_of(trees)
    squares = [np.square(c.extras["proximal"] - c.sampler_logprobs) for c in completions]
    ordered = np.sort(np.concatenate([[0.0], *squares]))
    means = ordered.cumsum() / np.maximum(1, np.arange(len(ordered)))
    largest_kept = ordered[np.searchsorted(means, limit, "right") - 1]
    for completion, square in zip(completions, squares, strict=True):
        completion.extras["mask"] = square <= largest_kept


def _length(completion: TreeCompletion) -> int:
    return len(completion.token_ids)


def _is_among(completion: TreeCompletion, samples: str) -> bool:
    sign = {"all": 0, "positive": 1, "negative": -1}[samples]
    return not sign or sign * float(np.mean(completion.advantage)) > 0

"""From a step's scored groups to its updates: who learns what, and how much each token counts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...config.schema import POLICY_LOSSES, Config
from ...data.group import Group
from ...data.order import derive_seed
from ...runtime.user_code import load_function
from ..text.batching import Completion, Tree, to_tree
from . import advantages

Annotate = Callable[[list[Tree], list[str]], None]
"""Adds to each completion's `extras` what the named networks make of it, without gradients."""


@dataclass(frozen=True)
class Update:
    trees: list[Tree]
    divisor: int
    """Of the summed loss."""


class Planner:
    def __init__(self, config: Config, annotate: Annotate) -> None:
        self._config, self._algorithm, self._annotate = config, config.algorithm, annotate
        algorithm = config.algorithm
        self._own = load_function(algorithm.advantage) if algorithm.advantage else None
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

    def plan(self, groups: list[Group], step: int) -> list[Update]:
        algorithm = self._algorithm
        groups = [group for group in groups if group.scored]
        trees = self._with_advantages(groups)
        for tree, group in zip(trees, groups, strict=True) if algorithm.mask_truncated else ():
            pairs = zip(tree.completions, group.scored, strict=True)
            tree.completions[:] = [each for each, sample in pairs if not sample.truncated]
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
                update = weigh(
                    [trees[i] for i in order[first :: algorithm.minibatches]], self._config
                )
                updates.append(replace(update, trees=self._useful(update.trees)))
        if not any(update.trees for update in updates) and trees and not self._annotations:
            # With nothing to learn, one completion stays, to measure the log-prob gap.
            updates[0].trees.append(replace(trees[-1], completions=trees[-1].completions[:1]))
        return updates

    def _with_advantages(self, groups: list[Group]) -> list[Tree]:
        config, algorithm = self._config, self._algorithm
        penalty = config.rollout.max_new_tokens, algorithm.overlong_buffer
        scored = [group.scored for group in groups]
        rewards = [
            [(s.reward or 0.0) + advantages.overlong_penalty(s.longest_turn, *penalty) for s in own]
            for own in scored
        ]
        values: list[list[Any]]
        if self._own:
            lengths = [[len(sample.token_ids) for sample in own] for own in scored]
            values = advantages.by_own_function(self._own, rewards, lengths)
        elif algorithm.has_critic:
            return self._with_critic(groups, rewards)
        elif config.environment.is_on:
            values = advantages.by_turn(scored, rewards, algorithm, config.environment.discount)
        else:
            values = advantages.normalised(rewards, algorithm)
        return list(map(to_tree, groups, scored, values))

    def _with_critic(self, groups: list[Group], rewards: list[list[float]]) -> list[Tree]:
        critic = self._config.critic
        trees = [to_tree(g, g.scored, own) for g, own in zip(groups, rewards, strict=True)]
        longer = [
            replace(t, completions=[c.with_last_state() for c in t.completions]) for t in trees
        ]
        self._annotate(longer, ["values"])
        completions = [each for tree in trees for each in tree.completions]
        estimates = []
        for each, sample in zip(completions, (s for g in groups for s in g.scored), strict=True):
            values, last = each.extras["values"][:-1], each.extras["values"][-1]
            last *= critic.bootstrap and sample.truncated
            by_token = advantages.at_turns_ends(sample, float(each.advantage))
            estimate, returns = advantages.generalised(by_token, values, last, critic)
            each.extras.update(values=values, returns=returns)
            estimates.append(estimate)
        scales = self._algorithm.scale == "batch" and estimates
        in_order = iter(advantages.whitened(estimates) if scales else estimates)
        for tree in trees:
            tree.completions[:] = [replace(c, advantage=next(in_order)) for c in tree.completions]
        return trees

    def _useful(self, trees: list[Tree]) -> list[Tree]:
        if not self._skips:
            return trees
        kept = [
            replace(t, completions=[c for c in t.completions if np.any(c.advantage)]) for t in trees
        ]
        return [tree for tree in kept if tree.completions]


def weigh(trees: list[Tree], config: Config) -> Update:
    """Each term's weights are worked out over the whole update, so no split of it can matter."""
    algorithm = config.algorithm
    terms = dict.fromkeys(("policy", "kl", "entropy", "distill"), (algorithm.aggregation, "all"))
    terms |= {extra.label: (extra.aggregation, extra.samples) for extra in algorithm.extra_losses}
    divisor = max(1, sum(_length(each) for tree in trees for each in tree.completions))
    weighed = [
        replace(t, completions=[replace(c, weights={}) for c in t.completions]) for t in trees
    ]
    for name, (aggregation, samples) in terms.items():
        if (aggregation, samples) == ("token", "all"):
            continue
        groups = [[c for c in tree.completions if _is_among(c, samples)] for tree in weighed]
        groups = [group for group in groups if group]
        count, tokens = sum(map(len, groups)), sum(_length(c) for own in groups for c in own)
        for each in (each for tree in weighed for each in tree.completions):
            each.weights[name] = 0.0
        for group in groups:
            of_group = sum(map(_length, group))
            for each in group:
                shares = {
                    "token": tokens,
                    "sequence": count * _length(each),
                    "prompt": len(groups) * of_group,
                    "constant": count * config.rollout.max_new_tokens,
                }
                each.weights[name] = divisor / shares[aggregation]
    return Update(weighed, divisor)


def mask_largest(trees: list[Tree], limit: float) -> None:
    """M2PO: leave out the largest squared log-weights, until the others' mean is within `limit`."""
    completions = [each for tree in trees for each in tree.completions]
    squares = [np.square(each.extras["proximal"] - each.sampler_logprobs) for each in completions]
    ordered = np.sort(np.concatenate([[0.0], *squares]))
    means = ordered.cumsum() / np.maximum(1, np.arange(len(ordered)))
    for each, own in zip(completions, squares, strict=True):
        each.extras["mask"] = own <= ordered[np.searchsorted(means, limit, "right") - 1]


def _length(completion: Completion) -> int:
    return len(completion.token_ids)


def _is_among(completion: Completion, samples: str) -> bool:
    sign = {"all": 0, "positive": 1, "negative": -1}[samples]
    return not sign or sign * float(np.mean(completion.advantage)) > 0

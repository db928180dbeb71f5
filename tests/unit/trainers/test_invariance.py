"""Through real networks, no gradient depends on how a batch is laid out or divided."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from plain import Solo, make_trees, value_and_gradient

from slurmrl.config.schema import Algorithm, Config, Lora
from slurmrl.data.group import Branch, Group, Sample
from slurmrl.data.store import Row
from slurmrl.trainers.algorithms.updates import Planner
from slurmrl.trainers.text.batching import TreeCompletion

CONFIGS = {
    "gspo": Config(algorithm=Algorithm(loss="gspo", aggregation="sequence", kl=0.1, entropy=0.1)),
    "ppo": Config(algorithm=Algorithm(baseline="critic", scale="batch", aggregation="prompt")),
    "lora": Config(algorithm=Algorithm(kl=0.1, correction="m2po"), lora=Lora(rank=2)),
    **{name: Config(algorithm=Algorithm(name)) for name in ("sft", "dpo", "reward_model")},
}


@cache
def solo(name, model, packs):
    return Solo(CONFIGS[name], model, packs=packs)


def result(own, seed, ranks=1, token_budget=999):
    own.mesh.data_shards, own.learner.token_budget = ranks, token_budget
    trees = make_trees(seed, 4)
    if own.config.algorithm.is_offline:
        rows = [Row("", sequences=[]) for _ in trees]
        for row, tree in zip(rows, trees, strict=True):
            for ids in (tree.completions[0].token_ids, [3, 4]):
                whole = [*tree.prompt_ids, *ids]
                row.sequences.append(
                    {"token_ids": whole, "spans": [[len(tree.prompt_ids), len(whole)]]}
                )
        update = own.plan_rows(rows)
    else:
        groups = [
            Group(0, tree.prompt_ids, list(map(as_sample, tree.completions))) for tree in trees
        ]
        (update,) = Planner(own.config, own.annotate).plan(groups, 1)
    return value_and_gradient(own.loss(update), own.networks.named().values())


@pytest.mark.parametrize("aggregation", ["token", "sequence", "prompt", "constant"])
def test_the_parts_of_a_step_average_to_the_whole_by_their_weights(model, aggregation):
    """Early backward passes plan each part by itself. Here one is masked away, and one is empty."""
    own = solo("gspo", model, True)
    changes = {"algorithm.aggregation": aggregation, "algorithm.mask_truncated": True}
    planner = Planner(own.config.with_values(changes), own.annotate)
    groups = [Group(0, t.prompt_ids, [*map(as_sample, t.completions)]) for t in make_trees(1, 6)]
    for samples in (groups[0].samples, groups[1].samples):
        samples[0] = replace(samples[0], truncated=True)
    del groups[0].samples[1:]
    (whole,) = planner.plan(groups, 1)
    parts = [planner.plan(some, 1)[0] for some in (groups[:1], groups[1:3], groups[3:], [])]
    assert sum(part.weight for part in parts) == whole.weight
    mean = sum(own.loss(part) * part.weight for part in parts) / whole.weight
    parameters = own.networks.named().values()
    expected = value_and_gradient(own.loss(whole), parameters)[1]
    assert (value_and_gradient(mean, parameters)[1] - expected).norm() < 1e-4 * expected.norm()


def as_sample(each):
    return Sample(each.token_ids, each.sampler_logprobs, np.zeros(1), "", False, each.advantage, {})


@pytest.mark.parametrize("name", CONFIGS)
@settings(max_examples=8)
@given(st.integers(0, 99), st.booleans(), st.integers(1, 3), st.integers(1, 60))
def test_padding_packing_budget_and_ranks_change_nothing(model, name, seed, packs, ranks, budget):
    loss, gradient = result(solo(name, model, True), seed)
    other_loss, other = result(solo(name, model, packs), seed, ranks, budget)
    assert other_loss == pytest.approx(loss, abs=1e-4) and gradient.any()
    assert torch.dist(other, gradient) < 1e-3 * gradient.norm()


def episode(draw):
    """Three conversations of 20 tokens, of which the model has sampled the last 5."""
    sequences = draw.integers(3, 20, (3, 21))
    branches = [Branch(np.array([5, *ids[1:-1]]), np.arange(15, 20)) for ids in sequences]
    sampled = sequences[:, 16:].flatten()
    logprobs, reward = -draw.uniform(2, 4, 15).astype(np.float32), draw.normal()
    return Sample(sampled, logprobs, np.zeros(1), "", False, reward, {}, branches=branches)


@pytest.mark.parametrize("packs", [True, False])
@pytest.mark.parametrize(("name", "is_divided"), [("ppo", True), ("lora", True), ("gspo", False)])
def test_an_episodes_conversations_are_divided_where_that_changes_nothing(
    model, monkeypatch, name, is_divided, packs
):
    own, draw = solo(name, model, packs), np.random.default_rng(0)
    own.mesh.data_shards, own.learner.token_budget = 1, 30
    groups = [Group(0, np.array([4, 5]), [episode(draw), episode(draw)])]

    def trained():
        (update,) = Planner(own.config, own.annotate).plan(groups, 1)
        (batches,) = own.kind.shard(update).shards
        largest = max(sum(tree.tokens for tree in batch) for batch in batches)
        return largest, value_and_gradient(own.loss(update), own.networks.named().values())[1]

    largest, gradient = trained()
    assert (largest <= 30) == is_divided
    monkeypatch.setattr(TreeCompletion, "by_branch", lambda self: [self])
    largest, together = trained()
    assert largest > 60 and torch.dist(together, gradient) < 1e-3 * gradient.norm()

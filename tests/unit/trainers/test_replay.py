"""Replaying the sampler's experts, and its top-p and top-k mask, against plain formulas."""

from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from plain import CPU, Solo, make_trees, value_and_gradient
from published import make_published
from torch._dynamo.testing import CompileCounterWithBackend

from slurmrl.config.errors import Fatal
from slurmrl.config.schema import Config
from slurmrl.config.schema.method import Teacher
from slurmrl.data.group import EXPERTS, KEPT
from slurmrl.models.loading import decoder_layers, load_model
from slurmrl.trainers.algorithms import losses
from slurmrl.trainers.parallel.groups import Groups
from slurmrl.trainers.text import head
from slurmrl.trainers.text.batching import completions_of, without_replay
from slurmrl.trainers.text.networks import Teachers
from slurmrl.trainers.text.policy import Policy

TEMPERATURE, VOCABULARY = 0.7, 256
CONFIG = Config().with_values({"rollout.temperature": TEMPERATURE})
REPLAY = CONFIG.with_values({"rollout.router_replay": True})
EACH_KIND = ["qwen2_moe", "deepseek_v3", "gpt_oss", "gemma4-experts"]
OTHER_MIXTURES = ["qwen3_moe", "qwen3_5_moe", "qwen3_next", "qwen3_vl_moe", "mixtral"]
OTHER_MIXTURES += ["nemotron_h", "glm4_moe", "glm4_moe_lite"]
ALONE = SimpleNamespace(size=1, groups=Groups(), sum_over_ranks=lambda tensor: None)


def with_experts(trees, layers):
    """Any two of eight experts, which the routers would seldom choose."""
    random = np.random.default_rng(0)

    def chosen(count):
        return random.random((count, layers, 8)).argsort()[..., :2].astype(np.uint8)

    for completion in completions_of(trees):
        completion.extras[EXPERTS] = chosen(len(completion.token_ids))
    return [replace(tree, prompt_experts=chosen(len(tree.prompt_ids) - 1)) for tree in trees]


def with_masks(trees):
    """Each token with up to five others, in rows whose width differs between completions."""
    random = np.random.default_rng(0)
    for completion in completions_of(trees):
        kept = np.full((len(completion.token_ids), random.integers(1, 7)), -1, np.int32)
        for row, token in zip(kept, completion.token_ids, strict=True):
            others = random.choice([0, 1, 2, *range(50, 55)], random.integers(len(row)), False)
            row[: len(others) + 1] = random.permutation([token, *others])
        completion.extras[KEPT] = kept
    return trees


def plain_logprobs(model, trees):
    """One sequence at a time, with transformers' own routers, whose top-k is forced."""
    found, topk = [], torch.topk
    for tree in trees:
        for completion, branch in zip(tree.completions, tree.branches(), strict=True):
            layers = []
            if tree.prompt_experts is not None:
                chosen = np.concatenate([tree.prompt_experts, branch.experts])
                layers = [*torch.tensor(chosen).long().unbind(1)]

            def forced(scores, *arguments, layers=layers, **options):
                if not layers or scores.shape[-1] != 8:  # or it chooses among groups
                    return topk(scores, *arguments, **options)
                return scores.gather(1, ids := layers.pop(0)), ids

            ids = torch.tensor(np.append(tree.prompt_ids[:-1], branch.inputs))
            with patch("torch.topk", forced):
                logits = model(ids[None], use_cache=False).logits[0, len(tree.prompt_ids) - 1 :]
            assert not layers
            for place, token in enumerate(completion.token_ids):
                kept = completion.extras[KEPT][place] if KEPT in completion.extras else None
                among = logits[place] if kept is None else logits[place, kept[kept >= 0].tolist()]
                found.append(
                    logits[place, token] / TEMPERATURE - (among / TEMPERATURE).logsumexp(0)
                )
    return torch.stack(found)


def make_pair(folder, family, config):
    make_published(folder, family, quantization=None)
    policy = Policy(load_model(folder, "float32", {}), config, CPU).train()
    plain = type(policy.model).from_pretrained(folder, dtype="float32", attn_implementation="eager")
    return policy, plain


def assert_same(policy, plain, trees):
    found, expected = policy(trees), plain_logprobs(plain, trees)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
    weights, theirs = torch.randn(len(found)), dict(plain.named_parameters())
    ours = {name: p for name, p in policy.model.named_parameters() if name in theirs}
    _, gradient = value_and_gradient(found @ weights, ours.values())
    _, plain_gradient = value_and_gradient(expected @ weights, map(theirs.get, ours))
    assert (gradient - plain_gradient).norm() < 1e-4 * plain_gradient.norm()


@pytest.mark.parametrize(
    "family", [*EACH_KIND, *(pytest.param(name, marks=pytest.mark.full) for name in OTHER_MIXTURES)]
)
def test_given_experts_are_weighed_as_the_router_would_packed_or_padded(tmp_path, family):
    config = REPLAY.with_values({"trainer.activation_checkpointing": True})
    policy, plain = make_pair(tmp_path, family, config)
    trees = with_experts(make_trees(0, 3), policy.routing.layers)
    assert (policy(trees) - policy(without_replay(trees))).abs().mean() > 0.01
    trees[1] = replace(trees[1], prompt_experts=None)
    assert_same(policy, plain, trees)
    policy.stop_packing()
    assert_same(policy, plain, trees)


def test_a_router_that_weighs_in_an_unknown_way_is_refused(tmp_path):
    policy, _ = make_pair(tmp_path, "qwen3_moe", REPLAY)
    policy.plain_outputs(np.arange(9), 1)
    with (
        patch.object(
            type(policy.family), "gates", lambda _, __, logits, ids: logits.gather(1, ids)
        ),
        pytest.raises(Fatal, match="unknown how Qwen3MoeTopKRouter weighs"),
    ):
        policy.plain_outputs(np.arange(9), 1)


@pytest.mark.parametrize("lora", [{}, {"lora.rank": 4}])
def test_a_reference_and_a_critic_choose_their_own_experts(tmp_path, lora):
    config = REPLAY.with_values({"algorithm.baseline": "critic"} | lora)
    learner = Solo(config, make_published(tmp_path, "qwen3_moe")).learner
    learner._reference = None if lora else learner._reference
    trees, names = with_experts(make_trees(0, 1), 2), ["proximal", "reference", "values"]
    replayed, own = (learner.annotate(each, names)[0] for each in (trees, without_replay(trees)))
    assert [name for name in names if not np.array_equal(replayed[name], own[name])] == ["proximal"]


def test_an_update_in_parts_counts_the_replayed_experts_and_no_other_pass(tmp_path):
    policy, _ = make_pair(tmp_path, "qwen3_moe", REPLAY)
    trees, routing = with_experts(make_trees(0, 4), 2), policy.routing

    def metrics(*parts):
        for part in parts:
            routing.begin_update([part], ALONE)
            routing.begin_batch(is_real=True)
            policy(part)
            routing.end_batch()
            policy(make_trees(1, 1))
        return routing.end_update(ALONE)

    whole = metrics(trees)
    assert metrics(trees[:1], trees[1:]) == pytest.approx(whole)
    chosen = np.concatenate([c.extras[EXPERTS] for c in completions_of(trees)])
    counts = np.stack([np.bincount(chosen[:, layer].flatten()) for layer in range(2)])
    assert whole["expert_load_max"] == pytest.approx((counts.max(1) / counts.mean(1)).mean())


@pytest.mark.full
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_all_routers_share_one_graph_for_all_batches(tmp_path, family):
    policy, _ = make_pair(tmp_path, family, REPLAY.with_values({"trainer.router_balance": 0.5}))
    trees, routing = with_experts(make_trees(0, 6), 2), policy.routing

    def gradient(batch):
        routing.begin_update([batch], ALONE)
        routing.begin_batch(is_real=True)
        loss = policy(batch).sum()
        routing.end_batch()
        return routing.end_update(ALONE), value_and_gradient(loss, policy.parameters())[1]

    one_sample = [replace(trees[0], completions=trees[0].completions[:1])]
    batches = [trees, one_sample, without_replay(trees[:2])]
    expected, counter = [*map(gradient, batches)], CompileCounterWithBackend("aot_eager")

    def route(block, hidden):
        return (block.gate if family == "qwen3_moe" else block.router)(hidden)

    route = torch.compile(route, backend=counter, dynamic=True, fullgraph=True)
    for layer in decoder_layers(policy.model.model):

        def forward(hidden, block=layer.mlp):
            _, gates, chosen = route(block, hidden[0])
            output = block.experts(hidden[0], chosen, gates)[None]
            return output if family == "qwen3_moe" else (output, gates)

        layer.mlp.forward = forward
    torch.testing.assert_close([*map(gradient, batches)], expected, rtol=1e-3, atol=1e-4)
    assert counter.frame_count == 1


@pytest.mark.parametrize("family", ["llama", "gemma2", "granite"])
def test_log_probs_are_normalized_over_the_kept_tokens(tmp_path, monkeypatch, family):
    monkeypatch.setattr(head, "FRUGAL_LOGITS_CHUNK", 2000)
    assert_same(*make_pair(tmp_path, family, CONFIG), with_masks(make_trees(0, 4)))


@pytest.mark.parametrize("loss", ["reverse_kl", "jsd"])
def test_a_teacher_and_a_reference_get_the_mask_but_entropy_and_jsd_do_not(tmp_path, loss):
    policy, plain = make_pair(tmp_path, "llama", CONFIG)
    trees, bare = with_masks(make_trees(0, 2)), make_trees(0, 2)
    teacher = [Teacher(str(tmp_path))]
    config = REPLAY.with_values({"distill.loss": loss, "distill.teachers": teacher})
    teachers = Teachers(config, "float32", CPU, VOCABULARY)
    taught, expected = teachers(trees), plain_logprobs(plain, trees).detach()
    torch.testing.assert_close(taught.pop("teacher"), expected)
    torch.testing.assert_close(taught, {name: teachers(bare)[name] for name in taught})
    ids = {"teacher": torch.zeros(len(expected), 3).long()}
    masked, whole = (policy.read(each, ids, entropy=True) for each in (trees, bare))
    torch.testing.assert_close(masked, whole | {"logprobs": expected})


@pytest.mark.parametrize("correction", ["cap", "none"])
def test_score_centering_subtracts_the_mean_score_among_the_kept_tokens(correction):
    algorithm = CONFIG.with_values({"algorithm.correction": correction}).algorithm
    logits, sampler = torch.randn(1, 9, requires_grad=True), (3 * torch.randn(1, 3)).log_softmax(1)
    top, kept = torch.arange(5)[None], torch.tensor([[0, 1, 2, -1]])
    read = head.read_logits(logits, torch.tensor([0]), 1.0, {"top": top}, kept_TK=kept)
    recorded = torch.nn.functional.pad(sampler, (0, 2), value=-torch.inf)
    logprobs = logits[:, :3].log_softmax(1)
    weights = losses.bound((logprobs.detach() - sampler).exp(), algorithm)
    found, expected = losses.centering(read["top"], recorded, algorithm), sampler.exp() * weights
    gradients = (
        value_and_gradient(each.sum(), [logits])[1] for each in (found, expected * logprobs)
    )
    torch.testing.assert_close(*gradients)

"""Packed micro-batches, against one whole sequence at a time. With a GPU, in bfloat16 there too."""

import numpy as np
import published
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from plain import (
    TEMPERATURE,
    assert_same_loss_and_gradients,
    make_pair,
    make_trees,
    plain_logprobs,
)
from torch.utils.flop_counter import FlopCounterMode

from slurmrl.models.loading import load_model
from slurmrl.trainers.metrics.flops import Flops
from slurmrl.trainers.text import head
from slurmrl.trainers.text.batching import Tree, TreeCompletion
from slurmrl.trainers.text.layers import attention


@pytest.mark.parametrize("family", ["qwen3_next", "nemotron_h", "gpt_oss", "gemma2"])
def test_long_sequences_and_branches_of_one_token_give_the_same(tmp_path, monkeypatch, family):
    monkeypatch.setattr(attention, "_QUERIES_AT_ONCE", 32)
    random = np.random.default_rng(0)

    def tree(prompt, *lengths):
        ids = [random.integers(3, 41, length) for length in (prompt, *lengths)]
        return Tree(ids[0], [TreeCompletion(each, np.full(len(each), -4), 1) for each in ids[1:]])

    pair = make_pair(tmp_path, family)
    assert_same_loss_and_gradients(*pair, [tree(70, 1, 2, 50), tree(1, 80, 1), tree(2, 2)], 999)
    assert_same_loss_and_gradients(*pair, [tree(1, 1)])


def test_mamba_takes_the_small_time_steps_that_vllm_takes(tmp_path):
    published.make_published(tmp_path, "nemotron_h")
    mixer = load_model(tmp_path, "float32", {}).model.layers[0].mixer
    assert mixer.time_step_limit == (0, float("inf"))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return make_pair(tmp_path_factory.mktemp("llama"))


@settings(max_examples=25)
@given(seed=st.integers(0, 999), count=st.integers(1, 4), budget=st.integers(1, 150))
def test_the_gradient_does_not_depend_on_how_a_batch_is_packed(llama, seed, count, budget):
    assert_same_loss_and_gradients(*llama, make_trees(seed, count), budget)


@pytest.mark.parametrize("family", ["llama", "gemma2", "granite"])
@pytest.mark.parametrize("recomputes", [False, True])
def test_logits_in_chunks_give_the_same(tmp_path, monkeypatch, family, recomputes):
    monkeypatch.setattr(head, "FRUGAL_LOGITS_CHUNK", 200)
    pair = make_pair(tmp_path, family, activation_checkpointing=recomputes)
    assert_same_loss_and_gradients(*pair, make_trees(2, 4))


@pytest.mark.parametrize("family", ["llama", "granite"])
def test_an_fp32_head_is_nearer_to_float32(tmp_path, family):
    errors, trees = [], make_trees(3, 20)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    for fp32_head in (False, True):
        options = {"fp32_head": fp32_head, "compile": False}
        policy, plain = make_pair(tmp_path, family, "bfloat16", device, **options)
        for model in (policy.model, plain):  # so that the head's rounding is all the error
            model.model.layers, model.model.norm = model.model.layers[:0], torch.nn.Identity()
        errors.append((policy(trees) - plain_logprobs(plain, trees, TEMPERATURE)).abs().mean())
    assert errors[1] < 0.8 * errors[0]


@pytest.mark.full
def test_compiled_layers_give_the_same_for_batches_of_any_size(tmp_path):
    policy, plain = make_pair(tmp_path, compile=True)
    with torch._dynamo.config.patch(suppress_errors=False):
        assert_same_loss_and_gradients(policy, plain, make_trees(4, 5))
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_same_loss_and_gradients(policy, plain, make_trees(5, 9), budget=500)


def test_the_flops_behind_mfu_are_those_that_torch_counts(llama):
    completion = TreeCompletion(np.ones(6, int), np.zeros(6), 1.0)
    tree = Tree(np.ones(5, int), [completion] * 3)
    with FlopCounterMode(display=False) as counter:
        llama[0]([tree]).sum().backward()
    assert Flops(llama[0].model).of(tree) == pytest.approx(counter.get_total_flops(), rel=0.04)


@pytest.mark.parametrize(
    ("family", "windows", "per_pair", "recurrence"),
    [
        ("olmo3", [8, 99], [4 * 64] * 2, 0),
        ("deepseek_v3", [99, 99], [4 * (192 + 128)] * 2, 0),
        ("gemma4", [8, 99] * 2, [4 * 512, 4 * 1024] * 2, 0),
        ("qwen3_5_moe", [99], [4 * 512], 3 * 4 * 128 * 128),
        ("nemotron_h", [99], [4 * 256], 2 * 8 * 64 * 128),
    ],
)
def test_mfu_counts_each_kind_of_layer(tmp_path, family, windows, per_pair, recurrence):
    """Torch counts the products with weights, and the pairs are counted one by one."""
    policy, _ = make_pair(tmp_path, family)
    tree = Tree(np.ones(12, int), [TreeCompletion(np.ones(20, int), np.zeros(20), 1.0)] * 2)
    positions = [*range(11), *range(11, 31), *range(11, 31)]
    mixing = recurrence * len(positions)
    for window, width in zip(windows, per_pair, strict=True):
        mixing += width * sum(min(position + 1, window) for position in positions)
    policy.model.set_experts_implementation("eager")
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        policy([tree])
    counts = counter.get_flop_counts()["Global"]
    weights = 3 * sum(counts.get(op, 0) for op in (torch.ops.aten.mm, torch.ops.aten.addmm))
    assert Flops(policy.model).of(tree) == pytest.approx(weights + 6 * mixing, rel=0.01)

"""Packed micro-batches, against one whole sequence at a time. With a GPU, in bfloat16 there too."""

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from plain import make_trees, per_token, plain_logprobs
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from slurmrl.config.schema import Config, Rollout, Trainer
from slurmrl.models.shape import PACKED_FAMILIES
from slurmrl.trainers.metrics.flops import Flops
from slurmrl.trainers.text import head
from slurmrl.trainers.text.batching import Completion, Tree, deal
from slurmrl.trainers.text.policy import Policy, load_model

TEMPERATURE = 0.7
CPU = torch.device("cpu")
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
WINDOW = {"sliding_window": 4}
SOME_SLIDE = {"layer_types": ["sliding_attention", "full_attention"], **WINDOW}
SETTINGS = {
    "gemma2": {"head_dim": 32, **WINDOW},
    "gemma3_text": {"head_dim": 32, **SOME_SLIDE},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "mistral": WINDOW,
    "mixtral": WINDOW,
    "phi3": WINDOW,
    "qwen2": {"use_sliding_window": True, **SOME_SLIDE},
    "qwen2_moe": {
        "num_experts": 4,
        "shared_expert_intermediate_size": 32,
        "use_sliding_window": True,
        **SOME_SLIDE,
        **EXPERTS,
    },
    "qwen3": {"use_sliding_window": True, **SOME_SLIDE},
    "qwen3_moe": {"num_experts": 4, "use_sliding_window": True, **WINDOW, **EXPERTS},
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, **SOME_SLIDE},
}


def make_pair(folder, family="llama", dtype="float32", device=CPU, **trainer):
    """The same weights as a policy, and as transformers runs them."""
    grouped = {"num_key_value_heads": 1, "initializer_range": 0.1}
    tiny.make_model(folder, family, **grouped, **SETTINGS.get(family, {}))
    config = Config(trainer=Trainer(**trainer), rollout=Rollout(temperature=TEMPERATURE))
    policy = Policy(load_model(folder, dtype, {}).to(device), config, device).train()
    return policy, AutoModelForCausalLM.from_pretrained(folder, dtype="float32").to(device)


def loss_of(logprobs, trees):
    sampler, advantages = (
        per_token(trees, name).to(logprobs.device) for name in ("sampler_logprobs", "advantage")
    )
    weights = (logprobs.detach() - sampler).exp().clamp(max=2)
    return -(weights * advantages * (logprobs - logprobs.detach()).exp()).sum()


def assert_same_loss_and_gradients(policy, plain, trees, budget=64, tolerance=1e-4):
    policy.zero_grad()
    plain.zero_grad()
    (batches,) = deal(trees, 1, budget, policy.packs)
    loss = sum(loss_of(policy(batch), batch) for batch in batches)
    expected = loss_of(plain_logprobs(plain, trees, TEMPERATURE), trees)
    loss.backward()
    expected.backward()
    scale = per_token(trees, "advantage").abs().sum().item()
    assert loss.item() == pytest.approx(expected.item(), abs=tolerance * scale / 10)
    whole = torch.nn.utils.get_total_norm([each.grad for each in plain.parameters()])
    for (name, own), other in zip(policy.named_parameters(), plain.parameters(), strict=True):
        error = (own.grad - other.grad).norm()
        assert error < tolerance * max(other.grad.norm(), whole / 100), name


@pytest.mark.parametrize("family", [*PACKED_FAMILIES, "gemma2", "granite"])
def test_each_family_gives_the_loss_and_gradients_of_whole_sequences(tmp_path, family):
    policy, plain = make_pair(tmp_path, family)
    assert policy.packs == (family in PACKED_FAMILIES)
    assert_same_loss_and_gradients(policy, plain, make_trees(1, 5))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return make_pair(tmp_path_factory.mktemp("llama"))


@settings(max_examples=25)
@given(seed=st.integers(0, 999), count=st.integers(1, 4), budget=st.integers(1, 150))
def test_the_gradient_does_not_depend_on_how_a_batch_is_packed(llama, seed, count, budget):
    assert_same_loss_and_gradients(*llama, make_trees(seed, count), budget)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("recomputes", [False, True])
def test_logits_in_chunks_give_the_same(tmp_path, monkeypatch, family, recomputes):
    monkeypatch.setattr(head, "FRUGAL_LOGITS_CHUNK", 200)
    pair = make_pair(tmp_path, family, activation_checkpointing=recomputes)
    assert_same_loss_and_gradients(*pair, make_trees(2, 4))


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_an_fp32_head_is_nearer_to_float32(tmp_path, family):
    errors, trees = [], make_trees(3, 20)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    for fp32_head in (False, True):
        options = {"fp32_head": fp32_head, "compile": False}
        policy, plain = make_pair(tmp_path, family, "bfloat16", device, **options)
        for model in (policy.model, plain):  # so that the head's rounding is all the error
            model.model.layers = model.model.layers[:0]
        errors.append((policy(trees) - plain_logprobs(plain, trees, TEMPERATURE)).abs().mean())
    assert errors[1] < 0.8 * errors[0]


@pytest.mark.slow
@pytest.mark.full
def test_compiled_layers_give_the_same_for_batches_of_any_size(tmp_path):
    policy, plain = make_pair(tmp_path, compile=True)
    with torch._dynamo.config.patch(suppress_errors=False):
        assert_same_loss_and_gradients(policy, plain, make_trees(4, 5))
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_same_loss_and_gradients(policy, plain, make_trees(5, 9), budget=500)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.gpu
def test_flash_attention_gives_the_same(tmp_path, family, compiles):
    pair = make_pair(tmp_path, family, "bfloat16", torch.device("cuda"), compile=compiles)
    assert_same_loss_and_gradients(*pair, make_trees(6, 30), budget=999, tolerance=0.06)


def test_the_flops_behind_mfu_are_those_that_torch_counts(llama):
    completion = Completion(np.ones(6, int), np.zeros(6), 1.0)
    tree = Tree(np.ones(5, int), [completion] * 3)
    with FlopCounterMode(display=False) as counter:
        llama[0]([tree]).sum().backward()
    assert Flops(llama[0].model).of(tree) == pytest.approx(counter.get_total_flops(), rel=0.04)

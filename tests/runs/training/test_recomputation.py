"""Unusual layers on two real ranks under ZeRO-3 with recomputation, against plain PyTorch."""

import published
import pytest
import tiny
import torch
from plain import TEMPERATURE, loss_of, plain_logprobs
from ranks import TOKENS, TREES, UNEVEN, on_ranks, results, tensors
from transformers import AutoModelForCausalLM

# Recurrences read their convolution's weight outside its module, and Gemma 4's layers share keys.
FAMILIES = ["qwen3_next", "nemotron_h", "gemma4", "gpt_oss", "lfm2"]
LEAN = {"zero_stage": 3, "activation_checkpointing": True, "max_grad_norm": 0}
HALF = LEAN | {"activation_checkpointing": 0.5}
# Twice, since ZeRO-3 prefetches only once it has seen a pass.
ACTIONS = [("update", UNEVEN, TOKENS, 0.0)] * 2 + [("state",)]


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recomputation")
    for family in FAMILIES[:-1]:
        published.make_published(folder / family, family, "float32")
    wide = {"intermediate_size": 4096, "layer_types": ["conv", "full_attention"]}
    tiny.make_model(folder / "lfm2", "lfm2", "float32", **wide)
    jobs = [{"name": f, "model": folder / f, "trainer": LEAN, "actions": ACTIONS} for f in FAMILIES]
    jobs.append({"name": "half", "model": folder / "gemma4", "trainer": HALF, "actions": ACTIONS})
    judge = [("annotate", [TREES, []], ["reference"])] * 2
    on_ranks(2, folder, [*jobs, jobs[0] | {"name": "reference", "kl": 0.1, "actions": judge}])
    return folder


def assert_plain_gradient(out, family, job):
    plain = AutoModelForCausalLM.from_pretrained(out / family, attn_implementation="eager")
    (loss_of(plain_logprobs(plain, TREES, TEMPERATURE), TREES) / TOKENS).backward()
    state = tensors(out / f"{job}.state")
    expected = {n: p.grad for n, p in plain.named_parameters() if p.grad is not None}
    # Adam's first moment, after two steps with the same gradient.
    found = {name: state[f"exp_avg/{name}"] / 0.19 for name in expected}
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_gradient_is_that_of_whole_sequences(out, family):
    assert_plain_gradient(out, family, family)


def test_so_it_is_where_only_some_layers_that_share_keys_are_recomputed(out):
    assert_plain_gradient(out, "gemma4", "half")


@pytest.mark.full
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_so_it_is_where_one_rank_compiles_its_layers(tmp_path, family):
    published.make_published(tmp_path / family, family, "float32")
    trainer = HALF | {"compile": [True, False]}
    job = {"name": "job", "model": tmp_path / family, "trainer": trainer}
    on_ranks(2, tmp_path, [job | {"actions": [*ACTIONS, ("inspect",)]}])
    assert [rank[-1]["compiles"] for rank in results(tmp_path, "job")] == [True, False]
    assert_plain_gradient(tmp_path, family, "job")


def test_a_sharded_reference_with_recurrent_layers_gives_the_plain_logprobs(out):
    plain = AutoModelForCausalLM.from_pretrained(out / FAMILIES[0])
    found = [value for each in results(out, "reference")[0][1] for value in each["reference"]]
    assert found == pytest.approx(plain_logprobs(plain, TREES, TEMPERATURE).tolist(), abs=1e-4)

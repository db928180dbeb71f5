"""Sequence, tensor and expert parallelism on four real ranks, against one rank."""

import subprocess
import sys

import layouts as cases
import pytest
import torch
from harness import SUPPORT
from layouts import (
    ALL,
    ALONE,
    BATCHES,
    FRUGAL,
    PAIRS,
    STAGES,
    assert_as_one_rank,
    each_of,
    layout,
    name_of,
)
from published import make_published
from published.layouts import unpacked
from ranks import on_ranks, results, tensors

from slurmrl.models.loading import read_model

ONE_EACH = layout(experts=4, zero_stage=3)
IN_CI = [
    ("qwen3_moe", cases.gspo, ALONE + PAIRS + STAGES),
    ("qwen3_moe", cases.adapted, [ALL]),
    ("qwen3_moe", cases.replayed, [layout(2, experts=4)]),
    ("qwen3", cases.dpo, [layout(2, 2)]),
    ("qwen3", cases.critic, [layout(2, 2)]),
    ("qwen3", cases.distilled, [layout(2, 2)]),
    ("qwen3_5_moe", cases.drafted, [ALL]),
    ("qwen3_vl", cases.shown, [layout(2, 2)]),
    ("gpt_oss", cases.plain, [ALL, ONE_EACH]),
    ("nemotron_h", cases.plain, [ALL]),
]
_METHODS = cases.adapted, cases.replayed, cases.dpo, cases.critic, cases.distilled
_FAMILIES = (
    "llama", "qwen2", "qwen3_next", "deepseek_v3", "glm4_moe", "glm4_moe_lite", "gemma4",
    "nemotron_h-latent_experts", "gemma2", "gemma", "glm4", "mistral", "mixtral", "qwen2_moe",
    "smollm3",
)  # fmt: skip
_SEEING = "qwen2_5_vl", "qwen3_vl_moe", "qwen3_5", "gemma3", "gemma4"
ALL_FRUGAL = layout(2, 2, 2, **FRUGAL)
COMPILED = [ALL | {"compile": True}, ALL_FRUGAL | {"compile": [True, False, False, True]}]
FULL = [
    *(("qwen3_moe", method, [*ALONE, *PAIRS, ALL_FRUGAL]) for method in _METHODS),
    *((family, cases.plain, [ALL, ALL_FRUGAL]) for family in _FAMILIES),
    *((family, cases.shown, [ALL, ALL_FRUGAL]) for family in _SEEING),
    *((family, cases.shown, [layout(2)]) for family in ("smolvlm", "llava")),
    *((family, cases.plain, [layout(4)]) for family in ("olmo3", "gpt2", "gpt_neox", "phi3")),
    *((family, cases.adapted, [ALL_FRUGAL]) for family in ("gpt_oss", "nemotron_h", "deepseek_v3")),
    *((family, cases.drafted, [ALL_FRUGAL]) for family in ("glm4_moe", "nemotron_h")),
    *(("qwen3_moe", m, [ALL, ALL_FRUGAL]) for m in (cases.scored, cases.sft, cases.in_parts)),
    ("gemma4-experts", cases.plain, [layout(4, experts=4)]),
    ("qwen3_5_moe", cases.gspo, COMPILED),
]  # fmt: skip


def ran(factory, chosen):
    cases.run(folder := factory.mktemp("layouts"), chosen)
    return folder


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return ran(tmp_path_factory, IN_CI)


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    return ran(tmp_path_factory, FULL)


@pytest.mark.parametrize(("name", "trainer"), each_of(IN_CI))
def test_loss_norm_and_weights_are_those_of_one_rank(out, name, trainer):
    assert_as_one_rank(out, name, trainer)


@pytest.mark.full
@pytest.mark.parametrize(("name", "trainer"), each_of(FULL))
def test_so_they_are_for_every_family_and_method(full, name, trainer):
    assert_as_one_rank(full, name, trainer)


@pytest.mark.full
def test_in_bfloat16_the_gradient_is_that_of_one_rank_within_rounding(tmp_path):
    trainers = [ALL, layout(2, 1, 2, **FRUGAL), STAGES[0], STAGES[1]]
    assert max(cases.errors_in_bfloat16(tmp_path, "qwen3_5_moe", trainers)) < 0.05


@pytest.mark.parametrize("trainer", [*ALONE, *PAIRS], ids=name_of)
def test_a_rank_holds_only_its_pieces_of_the_policy_and_the_reference(out, trainer):
    _, tensor, experts = cases.degrees_of(trainer)

    def held(name, weight):
        is_divided = "embed_tokens" in name or ("self_attn" in name and "_proj" in name)
        return weight.numel() // (experts if ".experts." in name else tensor if is_divided else 1)

    expected = sum(held(*each) for each in tensors(out / "qwen3_moe-gspo.weights").items())
    for rank in results(out, f"qwen3_moe-gspo-{name_of(trainer)}", 4):
        assert [rank[-1]["elements"], *rank[-1]["frozen_elements"]] == [expected] * 2


def test_pieces_that_zero3_does_not_gather_lie_aligned_for_grouped_products(out):
    ranks = results(out, f"gpt_oss-plain-{name_of(ONE_EACH)}", 4)
    assert [rank[-1]["misaligned"] for rank in ranks] == [[]] * 4


def test_zero3_keeps_shards_within_the_node_only_if_asked(out):
    within, plain = (results(out, f"qwen3_moe-gspo-{name_of(STAGES[n])}", 4) for n in (4, 3))
    assert within[0][-1]["node_shards"] > 0 == plain[0][-1]["node_shards"]


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float32", marks=pytest.mark.full)])
def test_a_checkpoint_goes_from_layout_to_layout_unchanged(tmp_path, dtype):
    job = {"model": make_published(tmp_path / "model", "gpt_oss"), "stored_dtype": "bfloat16"}
    learn, jobs = ("learn", BATCHES, [], 1e-2), []
    trainers = [ALL, STAGES[3], STAGES[4], STAGES[1], ALL]
    for number, trainer in enumerate(trainers):
        actions = [("load", f"{number - 1}.state")] if number else [("weights-before",), learn]
        actions += [("state",), ("weights",), learn, ("state-next",)]
        trainer = trainer | {"dtype": dtype}
        jobs.append(job | {"name": str(number), "trainer": trainer, "actions": actions})
    on_ranks(4, tmp_path, jobs)
    source = dict(read_model(unpacked(job["model"]), images=False))
    torch.testing.assert_close(tensors(tmp_path / "0.weights-before"), source, rtol=0, atol=0)
    for number in range(1, len(trainers)):
        for kind in ("state", "weights"):
            found, first = (tensors(tmp_path / f"{n}.{kind}") for n in (number, 0))
            torch.testing.assert_close(found, first, rtol=0, atol=0)
    # Back in the first layout, the next update is the very same. In others it is within rounding.
    before, unbroken = (tensors(tmp_path / f"0.{kind}") for kind in ("state", "state-next"))
    torch.testing.assert_close(tensors(tmp_path / "4.state-next"), unbroken, rtol=0, atol=0)
    keys = [key for key in unbroken if key.startswith("exp_avg/")]
    for number in range(1, 4):
        found = tensors(tmp_path / f"{number}.state-next")
        error, step = (
            torch.cat([(other[key] - unbroken[key]).flatten() for key in keys]).norm()
            for other in (found, before)
        )
        assert error < (0.1 if dtype == "bfloat16" else 1e-3) * step


@pytest.mark.full
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_each_layout_of_a_worker_has_the_checksums_of_each_layout_of_the_trainer(
    vllm, tmp_path, family
):
    model = make_published(tmp_path / "model", family, quantization=None)
    actions = [("full",), ("learn", BATCHES, [], 2e-5), ("delta", "full")]
    job = {"model": model, "stored_dtype": "bfloat16", "actions": actions}
    trainers = [layout(zero_stage=2), layout(zero_stage=3), *ALONE, *PAIRS, ALL, *STAGES]
    jobs = [job | {"name": name_of(t), "trainer": t | {"dtype": "bfloat16"}} for t in trainers]
    on_ranks(4, tmp_path, jobs)
    names = [each["name"] for each in jobs]
    subprocess.run([sys.executable, SUPPORT / "scripts/on_pairs.py", tmp_path, *names], check=True)

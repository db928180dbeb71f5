"""Training from the layouts in which models are published, and what their exports then hold."""

import json

import pytest
import tiny
import torch
from harness import Project
from published import auto_class, make_published
from published.layouts import read_tensors, unpacked
from ranks import TOKENS, TREES, UNEVEN, on_ranks, results, tensors

from slurmrl.models.loading import read_model

# Between them: renamed, stacked, transposed, quantized, float32 and tiny tensors.
ON_RANKS = ["qwen3_5_moe", "qwen3_vl_moe", "nemotron_h", "deepseek_v3", "gpt_oss", "gemma4"]
SFT = ["algorithm.name=sft", "rewards=[]", "trainer.steps=2", "data.eval=null"]
LR = 1e-3


def assert_same_bits(found, expected):
    def bits(tensors):
        return {
            n: (t.dtype, t.shape, t.flatten().view(torch.uint8).numpy().tobytes())
            for n, t in tensors.items()
        }

    found, expected = bits(found), bits(expected)
    assert found.keys() == expected.keys()
    assert [name for name in expected if found[name] != expected[name]] == []


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder, jobs = tmp_path_factory.mktemp("ranks"), []
    for family in ON_RANKS:
        job = {"model": make_published(folder / family, family), "stored_dtype": "bfloat16"}
        for stage in (2, 3):
            job["trainer"] = {"zero_stage": stage, "dtype": "bfloat16"}
            actions = [("inspect",), ("before",), ("update", UNEVEN, TOKENS, LR), ("after",)]
            resume = [("load", f"{family}{stage}.state"), ("restored",)]
            jobs.append(job | {"name": f"{family}{stage}", "actions": [*actions, ("state",)]})
            jobs.append(job | {"name": f"{family}{stage}-again", "actions": resume})
    job = {"model": folder / "qwen3_5_moe", "stored_dtype": "bfloat16", "kl": 0.1, "name": "kl"}
    judge = ("annotate", [TREES[:2], TREES[2:]], ["reference", "proximal"])
    jobs.append(job | {"trainer": {"zero_stage": 3, "dtype": "bfloat16"}, "actions": [judge]})
    on_ranks(2, folder, jobs)
    return folder


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("family", ON_RANKS)
def test_two_ranks_in_bfloat16_publish_the_sources_bits_and_resume_to_their_own(out, family, stage):
    before, after, restored = (
        tensors(out / f"{family}{stage}{name}") for name in (".before", ".after", "-again.restored")
    )
    assert_same_bits(before, dict(read_model(unpacked(out / family), images=False)))
    torch.testing.assert_close(restored, after, rtol=0, atol=0)  # MXFP4's -0 may become 0
    assert [rank[0]["misaligned"] for rank in results(out, f"{family}{stage}")] == [[], []]
    for name in [name for name, tensor in before.items() if tensor.dtype == torch.float32]:
        # Adam's first step is the learning rate, which is less than bfloat16 could show.
        step = 0 if name.endswith("correction_bias") else LR
        assert (after[name] - before[name]).abs().max() == pytest.approx(step, rel=0.2), name


@pytest.mark.parametrize("family", ON_RANKS)
def test_zero3_takes_the_step_that_zero2_does(out, family):
    before = tensors(out / f"{family}2.before")
    two, three = (
        torch.cat([(after[name].float() - before[name].float()).flatten() for name in before])
        for after in (tensors(out / f"{family}{stage}.after") for stage in (2, 3))
    )
    assert (two - three).norm() < 0.1 * two.norm()


def test_a_sharded_reference_with_recurrent_layers_says_what_the_policy_does_at_first(out):
    rows = [row for (rank,) in results(out, "kl") for row in rank]
    assert rows and [row["reference"] for row in rows] == [row["proximal"] for row in rows]


def train(folder, family, *options):
    project = Project(tiny.make_project(folder, make_published(folder / "source", family)))
    project.call("config.yaml", *SFT, *options)
    return project


def test_a_run_on_text_never_holds_the_tower_or_the_mtp_head_and_exports_both(tmp_path):
    project = train(tmp_path, "qwen3_5", "trainer.dtype=bfloat16", "trainer.freeze=[visual]")
    assert project.run.submission(1).config.model.images is False
    source, export = read_tensors(tmp_path / "source"), read_tensors(project.run.export)
    kept = [name for name in source if name.startswith(("model.visual.", "mtp."))]
    assert_same_bits({name: export[name] for name in kept}, {name: source[name] for name in kept})
    assert not any(export[name].equal(source[name]) for name in source.keys() - kept)
    for manifest in project.run.root.glob("*/1-*/manifest.json"):  # versions and checkpoints
        assert "visual" not in manifest.read_text() and "mtp" not in manifest.read_text()
    _, report = auto_class("qwen3_5").from_pretrained(project.run.export, output_loading_info=True)
    assert not report["missing_keys"]

    project.call("export", "run", "again")
    assert_same_bits(read_tensors(tmp_path / "again"), export)
    project.call("verify", "run")
    refused = project.call("export", "run", "small", "--quantized", expect=2)
    assert "this one is not quantized" in refused.stderr


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss"])
def test_a_quantized_model_is_exported_in_bfloat16_or_in_its_own_format(tmp_path, family):
    project = train(tmp_path, family, "trainer.freeze=[layers.0]")
    assert "quantization_config" not in json.loads((project.run.export / "config.json").read_text())
    project.call("export", "run", "small", "--quantized")
    source, small = read_tensors(tmp_path / "source"), read_tensors(tmp_path / "small")
    assert {n: (t.dtype, t.shape) for n, t in small.items()} == {
        n: (t.dtype, t.shape) for n, t in source.items()
    }
    kept = [name for name in source if "layers.0." in name or "layers.2." in name]
    assert_same_bits({name: small[name] for name in kept}, {name: source[name] for name in kept})
    names = [
        n for n in read_tensors(project.run.export) if "1.mlp.experts" in n and "bias" not in n
    ]
    folders = tmp_path / "source", project.run.export, tmp_path / "small"
    first, last, rounded = (
        torch.cat([weights[name].flatten() for name in names])
        for weights in map(read_tensors, map(unpacked, folders))
    )
    assert (rounded - last).norm() < (first - last).norm()


def test_a_head_that_repeats_the_embeddings_is_exported_as_they_have_become(tmp_path):
    from safetensors.torch import save_file

    source = read_tensors(tiny.make_model(tmp_path / "source"))
    source["lm_head.weight"] = source["model.embed_tokens.weight"].clone()
    (tmp_path / "source/model.safetensors").unlink()
    save_file(source, tmp_path / "source/model.safetensors", {"format": "pt"})
    project = Project(tiny.make_project(tmp_path, tmp_path / "source"))
    project.call("config.yaml", *SFT)
    project.call("export", "run", "again")
    for export in map(read_tensors, (project.run.export, tmp_path / "again")):
        assert export["lm_head.weight"].equal(export["model.embed_tokens.weight"])
        assert not export["lm_head.weight"].equal(source["lm_head.weight"])


def test_a_run_on_text_may_have_a_critic_and_a_teacher_that_come_with_towers(tmp_path):
    source = make_published(tmp_path / "source", "qwen3_5")
    project = Project(tiny.make_project(tmp_path, source))
    options = ["algorithm.name=ppo", f"distill.teachers=[{{path: {source}}}]", "trainer.steps=2"]
    project.call("config.yaml", *options, "data.eval=null", "rollout.max_staleness=0")
    assert max(row["logprob_gap"] for row in project.steps()) < 1e-4
    assert read_tensors(project.run.export).keys() == read_tensors(source).keys()
    project.call("eval", "run", "data.eval=eval.jsonl", "--steps", "0,2", "--wait")


def test_a_reward_model_keeps_its_tower_and_loads_as_a_classifier(tmp_path):
    from transformers import AutoModelForSequenceClassification

    project = Project(tiny.make_project(tmp_path, make_published(tmp_path / "source", "gemma3")))
    rows = [{"prompt": f"say {n}", "chosen": "a", "rejected": "b"} for n in range(8)]
    (tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    project.call("config.yaml", *SFT, "algorithm.name=reward_model")
    export = read_tensors(project.run.export)
    assert export.keys() == {*read_tensors(tmp_path / "source"), "score.weight"}
    model, report = AutoModelForSequenceClassification.from_pretrained(
        project.run.export, output_loading_info=True
    )
    assert not report["missing_keys"] and model.score.weight.any()

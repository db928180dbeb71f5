"""The MTP head on real ranks and in whole runs, and the memory plan of a worker that speculates."""

import json
import subprocess
import sys
from collections import Counter

import pytest
import tiny
import torch
from harness import DELTAS, SUPPORT, Project
from published import make_published
from published.heads import WITH_HEAD, is_stored_head
from published.layouts import read_tensors, unpacked
from published.real_sizes import make_hollow, real_config
from ranks import TOKENS, UNEVEN, on_ranks, results, tensors

from slurmrl.cluster.plan.cache import paged_needs
from slurmrl.models.families import family_of
from slurmrl.models.families.mixers import with_drafter

FRUGAL = {"offload_optimizer": True, "activation_checkpointing": True}
RL = ["mtp={train: true, draft_tokens: 0}", "rollout.max_staleness=0", "data.eval=null", *DELTAS]
COPIES = {
    "model.layers.2.embed_tokens.weight": "model.embed_tokens.weight",
    "model.layers.2.shared_head.head.weight": "lm_head.weight",
}


@pytest.mark.full
@pytest.mark.parametrize("family", ["glm4_moe", "qwen3_5"])
def test_at_every_zero_stage_the_policys_clipped_update_is_as_without_the_head(tmp_path, family):
    model = make_published(tmp_path / "model", family, "float32")
    actions = [("update", UNEVEN, TOKENS, 0.05)] * 2 + [("weights",)]
    job = {"model": model, "actions": actions, "sgd": True, "images": False}
    trainers = {
        f"zero{stage}{kind}": {"zero_stage": stage, "max_grad_norm": 0.1, **more}
        for stage in (1, 2, 3)
        for kind, more in (("", {}), ("-frugal", FRUGAL))
    }
    jobs = [job | {"name": name, "trainer": each, "mtp": True} for name, each in trainers.items()]
    on_ranks(2, tmp_path, [job | {"name": "without", "trainer": trainers["zero2"]}, *jobs])
    without, first = (tensors(tmp_path / f"{name}.weights") for name in ("without", "zero1"))
    norms = [row["grad_norm"] for row in results(tmp_path, "without")[0]]
    source, head = read_tensors(model), first.keys() - without.keys()
    assert min(norms) > 0.1 and head == set(filter(is_stored_head, source)) - set(COPIES)
    assert max((first[name] - source[name]).abs().max() for name in head) > 2e-4
    for name in trainers:
        torch.testing.assert_close(tensors(tmp_path / f"{name}.weights"), first | without)
        assert [row["grad_norm"] for row in results(tmp_path, name)[0]] == pytest.approx(norms)


def assert_head_is_exported(project):
    source, export = (
        read_tensors(unpacked(project.folder / "source")),
        read_tensors(project.run.export),
    )
    layouts = [{name: (t.shape, t.dtype) for name, t in each.items()} for each in (source, export)]
    assert layouts[0] == layouts[1]
    matrices = [name for name in source if is_stored_head(name) and name.endswith("o_proj.weight")]
    assert matrices and not any(export[name].equal(source[name]) for name in matrices)
    assert all(export[copy].equal(export[COPIES[copy]]) for copy in COPIES.keys() & export)
    return export


@pytest.mark.parametrize(
    "family",
    [pytest.param(f, marks=() if f == "glm4_moe" else pytest.mark.full) for f in WITH_HEAD],
)
def test_a_run_trains_the_head_and_exports_it_under_its_own_names(tmp_path, family):
    project = Project(tiny.make_project(tmp_path, make_published(tmp_path / "source", family)))
    project.call("config.yaml", *RL, "trainer.steps=3")
    assert all(0 < row["mtp_agreement"] < 1 and row["mtp_loss"] > 0 for row in project.steps())
    project.assert_deltas_were_served()
    assert_head_is_exported(project)


@pytest.mark.full
def test_a_resumed_run_exports_the_same_head_and_the_policy_of_a_run_without_one(tmp_path):
    def project(name):
        model = make_published(tmp_path / name / "source", "glm4_moe")
        return Project(tiny.make_project(tmp_path / name, model))

    whole, halves, without = map(project, ("whole", "halves", "without"))
    whole.call("config.yaml", *RL, "trainer.steps=4")
    without.call("config.yaml", *RL[1:], "trainer.steps=4")
    halves.call("config.yaml", *RL, "trainer.steps=2")
    halves.call("resume", "run", "trainer.steps=4")
    halves.call("export", "run", "again")  # from the checkpoint, and not from the last version
    expected = assert_head_is_exported(whole)
    for folder in (halves.run.export, halves.folder / "again"):
        torch.testing.assert_close(read_tensors(folder), expected, rtol=0, atol=0)
    policy = {n: t for n, t in read_tensors(without.run.export).items() if not is_stored_head(n)}
    torch.testing.assert_close(policy, {name: expected[name] for name in policy}, rtol=0, atol=0)


@pytest.mark.full
def test_sft_trains_the_head_under_zero_3(tmp_path):
    project = Project(
        tiny.make_project(tmp_path, make_published(tmp_path / "source", "nemotron_h"))
    )
    sft = ["algorithm.name=sft", "rewards=[]", "trainer.steps=4", "trainer.lr=2e-4"]
    project.call("config.yaml", *sft, "mtp.train=true", "trainer={cpu_ranks: 2, zero_stage: 3}")
    assert project.steps()[-1]["mtp_loss"] < project.steps()[0]["mtp_loss"]
    assert_head_is_exported(project)


@pytest.mark.full
def test_only_vllm_on_gpus_speculates(tmp_path):
    project = Project(tiny.make_project(tmp_path, make_published(tmp_path / "source", "glm4_moe")))
    refusal = project.call("check", "config.yaml", "mtp.train=true", expect=2).stderr
    assert "mtp.draft_tokens=0" in refusal


@pytest.mark.full
def test_the_planned_cache_is_what_vllm_needs_with_a_drafter(tmp_path, vllm):
    names, target = ["Qwen3.5-27B", "Qwen3-Next-80B-A3B", "GLM-4.7-Flash"], tmp_path / "answers"
    cases = [f"{make_hollow(tmp_path / name, name)}:2" for name in names]
    script = SUPPORT / "scripts/vllm_drafter.py"
    subprocess.run([sys.executable, script, target, "30000", *cases], check=True)
    for name, its in zip(names, json.loads(target.read_text()).values(), strict=True):
        mixers = Counter(with_drafter(family_of(real_config(name)).mixers, drafts=2))
        planned = paged_needs(tuple(mixers.items()), 30000, 2, 2, its["page_tokens"])
        assert planned.least == its["least"], name

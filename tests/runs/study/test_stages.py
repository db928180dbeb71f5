"""Runs whose model.path names another run, on the local back end."""

import json
import shutil

import pytest
import torch
from harness import wait_for
from safetensors.torch import load_file
from transformers import AutoTokenizer

from slurmrl.api import control, new_run
from slurmrl.api.resume import resume
from slurmrl.api.status import status
from slurmrl.api.study.fork import fork
from slurmrl.config.errors import BadInput
from slurmrl.config.load import load_config
from slurmrl.data.store import Rows
from slurmrl.protocol.run.submission import Ending
from slurmrl.protocol.weights.manifest import remove_sealed
from slurmrl.tracking.verify import find_problems

SFT = ["algorithm.name=sft", "rewards=[]", "data.eval=[]", "trainer.steps=4"]


@pytest.fixture
def submit(project, monkeypatch):
    """Creates a run, which starts only when it is polled."""
    monkeypatch.chdir(project.folder)
    file = project.folder / "config.yaml"
    return lambda name, *more: new_run.submit(load_config(file, [f"run_dir={name}", *more]), file)


def finish(run, submission):
    return wait_for("the run's end", control.RunningJob(run, submission).poll)


def weights(folder):
    return load_file(folder / "model.safetensors")


def are_equal(ours, theirs):
    return ours.keys() == theirs.keys() and all(torch.equal(ours[n], theirs[n]) for n in ours)


def test_stages_wait_for_their_parents_and_begin_with_what_those_trained(project, submit, model):
    sft, _ = submit("sft", *SFT, "lora.rank=4", "data.system_prompt=be brief")
    full, _ = submit("full", *SFT, "model.path=sft")
    last, job = submit("last", "model.path=full", "trainer.steps=1", "lora.rank=2")
    report = status(last)
    assert report["state"] == "pending"
    assert report["reason"] == f"waits for {full.root}, which is pending"
    assert list(find_problems(last)) == []
    with pytest.raises(BadInput, match="has no weights yet"):
        fork(last, project.folder / "fork", step=0)

    assert finish(last, job).state == "completed"
    project.call("export", "sft", "merged", "--merge")
    assert not are_equal(weights(full.model), weights(model))
    assert are_equal(weights(full.model), weights(project.folder / "merged"))
    assert are_equal(weights(last.model), weights(full.export))
    # The rows were prepared before there was an export, but with its template.
    tokenizer, row = AutoTokenizer.from_pretrained(full.export), Rows(last.data, "train")[0]
    assert tokenizer.decode(row.token_ids).startswith("<s>system:be brief</s>user:say")
    adapter = json.loads((last.export / "adapter_config.json").read_text())
    assert adapter["base_model_name_or_path"] == str(last.model)
    told = json.loads((last.export / "slurmrl.json").read_text())["stages"]
    assert [stage["run"] for stage in told] == [sft.id, full.id, last.id]
    for parent in (sft, full):
        shutil.rmtree(parent.root)
    assert [(each.relation, each.step) for each in last.parents()] == [("stage", 4)] * 2
    assert list(find_problems(last)) == []


def test_a_stage_takes_an_export_at_once_and_holds_a_checkpoint(project, submit, trained):
    parent = shutil.copytree(trained.run.root, project.folder / "parent")
    at_end, _ = submit("at-end", "model.path=parent")
    assert (at_end.model / "model.safetensors").samefile(parent / "export/model.safetensors")
    assert status(at_end)["parent"]["step"] == 12

    project.call("export", "parent", "ten", "--step", 10)
    earlier, job = submit("earlier", *SFT, "model.path=parent@10")
    remove_sealed(parent / "checkpoints/1-step-000010")
    assert finish(earlier, job).state == "completed"
    assert are_equal(weights(earlier.model), weights(project.folder / "ten"))
    assert not are_equal(weights(earlier.model), weights(at_end.model))
    assert not earlier.held.exists()


def test_a_stage_fails_with_its_parent_and_can_be_stopped_and_resumed(project, submit):
    parent, parents_job = submit("sft", *SFT, "checkpoint.keep_every_steps=3")
    for step, message in ((2, "will not keep step 2"), (9, "has no checkpoint of step 9")):
        refused = project.call("config.yaml", f"model.path=sft@{step}", "--dry-run", expect=2)
        assert message in refused.stderr
    slurm = ["config.yaml", "model.path=sft", "cluster.backend=slurm", "--dry-run"]
    assert "is no Slurm job" in project.call(*slurm, expect=2).stderr
    assert json.loads(project.call("check", "config.yaml", "model.path=sft@3", "--json").stdout)

    stage, job = submit("rl", "model.path=sft")
    assert control.stop(stage) == "pending"
    assert finish(stage, job).state == "stopped" and not parent.attempts()
    job = resume(stage)
    parents_job.end(Ending("failed", "its loss is NaN"))
    assert "it will fail, unless" in status(stage)["reason"]
    end = finish(stage, job)
    assert end.state == "failed" and f"its parent {parent.root} has failed" in end.error
    assert "its loss is NaN" in end.error and not stage.attempts()
    with pytest.raises(BadInput, match=r"has failed before its end\. Resume it first"):
        resume(stage)
    resume(parent)
    resume(stage)
    assert status(stage)["reason"] == f"waits for {parent.root}, which is running"

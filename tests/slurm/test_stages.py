"""Stages that wait for their parent in Slurm's queue, with no process on the login node."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from slurmrl.protocol.run.directory import Run

SFT = ["config.yaml", "algorithm.name=sft", "rewards=[]", "data.eval=[]", "trainer.steps=1"]
SFT += ["data.train=lessons.jsonl"]


@pytest.fixture(autouse=True)
def lessons(project):
    shutil.copy(project.folder / "train.jsonl", project.folder / "lessons.jsonl")


def status_of(project, name):
    return json.loads(project.call("status", name, "--json").stdout)


@pytest.mark.full
def test_a_stage_waits_through_a_requeue_a_successor_job_and_a_resume(project, slurm):
    project.call(*project.add_gate(2), "data.eval=[]")
    parent, stage = project.run, Run(project.folder / "next")
    (first,) = parent.submission(1).job_ids()
    script = project.call(*SFT, "run_dir=next", "model.path=run", "--dry-run").stdout
    assert f"#SBATCH --dependency=afterany:{first}\n" in script
    project.call(*SFT, "run_dir=next", "model.path=run")
    (waiting,) = stage.submission(1).job_ids()

    def awaited():
        return slurm.call(f"squeue -h -j {stage.submission(1).job_ids()[-1]} -o %E")

    def leave(job):
        attempt = parent.highest_attempt()
        slurm.call(f"scancel -b -s USR1 {job}")
        project.wait_for("another launch", lambda: parent.highest_attempt() > attempt)

    project.wait_for("the parent's start", parent.highest_attempt)
    leave(first)
    assert parent.submission(1).job_ids() == [first]
    slurm.call(f"scontrol update JobId={first} Requeue=0")
    leave(first)
    _, second = parent.submission(1).job_ids()
    assert awaited() == f"afterany:{second}(unfulfilled)"
    assert stage.submission(1).job_ids() == [waiting] and not stage.submission(1).job_logs()
    report = status_of(project, "next")
    assert report["state"] == "pending"
    assert report["reason"] == f"waits for {parent.root}, which is running"

    # On a busy cluster, the parent may have been resumed by the time that the stage gets a node.
    slurm.call(f"scontrol hold {waiting}")
    project.call("stop", "run", "--now")
    project.wait_for("the parent's end", lambda: slurm.jobs() == [waiting])
    project.call("resume", "run")
    (third,) = parent.submission(2).job_ids()
    slurm.call(f"scontrol release {waiting}")
    project.wait_for("the stage to queue again", lambda: waiting not in slurm.jobs())
    assert awaited() == f"afterany:{third}(unfulfilled)" and not stage.attempts()

    project.allow(2, wait=False)
    project.wait_for("an empty queue", lambda: not slurm.jobs())
    assert status_of(project, "next")["state"] == "completed"
    taken, trained = (load_file(f / "model.safetensors") for f in (stage.model, parent.export))
    assert all(torch.equal(taken[name], trained[name]) for name in trained)
    project.call("verify", "next")


def test_a_waiting_stage_can_be_stopped_and_fails_if_its_parent_is_cancelled(project, slurm):
    project.call(*SFT, "cluster.sbatch.hold=true")
    (parent,) = slurm.jobs()
    project.call(*SFT, "run_dir=next", "model.path=run")
    project.call("stop", "next")
    assert slurm.jobs() == [parent] and status_of(project, "next")["state"] == "stopped"
    project.call("resume", "next")
    slurm.call(f"scancel {parent}")
    project.wait_for("an empty queue", lambda: not slurm.jobs())
    report = status_of(project, "next")
    assert report["state"] == "failed"
    assert f"its parent {project.run.root} was cancelled or killed" in report["error"]


@pytest.mark.full
def test_the_stages_of_a_parent_that_fails_leave_the_queue_without_getting_a_node(project, slurm):
    (project.folder / "rewards.py").write_text("def broken(completions): raise OSError('a & %s')")
    project.call("config.yaml", "rewards=[rewards.py:broken]", "cluster.sbatch.hold=true")
    (parent,) = slurm.jobs()
    for name, model in (("next", "run"), ("last", "next")):
        project.call(*SFT, f"run_dir={name}", f"model.path={model}")
    slurm.call(f"scontrol release {parent}")
    project.wait_for("an empty queue", lambda: not slurm.jobs())
    error = project.status()["error"]
    for name in ("next", "last"):
        report = status_of(project, name)
        assert report["state"] == "failed" and "a & %s" in error and report["error"].endswith(error)
        assert report["error"].startswith(f"{project.run.root} has failed before its end")
        assert not Run(project.folder / name).submission(1).job_logs()

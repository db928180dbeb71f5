"""A run's latents on disk: written group by group, deleted step by step, and checked when read."""

import re

import pytest
from harness import Project
from tiny_diffusion import make_pipeline

CONFIG = """
run_dir: run
model: {path: model}
data: {train: train.jsonl}
rewards: [{fn: 'rewards.py:meddling', processes: 1}]
algorithm: {name: flow_grpo}
diffusion: {height: 8, width: 8, steps: 2, sampling_batch: 2}
rollout: {group_size: 2}
trainer: {steps: 3, prompts_per_step: 2, dtype: float32}
checkpoint: {every_steps: 1}
cluster: {backend: local, gpus_per_node: 0}
"""
# As it scores a step's second group, it waits for the first one's file, and in step 3 empties it.
REWARDS = """
import time
from pathlib import Path
import numpy

calls = []

def meddling(images):
    calls.append(None)
    if len(calls) in (2, 4, 6):
        folder, first = Path("run/attempts/1/rollouts"), len(calls) - 2
        while not (found := list(folder.glob(f"*-{first}+1-0.bulk"))):
            time.sleep(0.05)
        with open("seen", "a") as file:
            print(len(list(folder.glob("*.bulk"))), file=file)
        if first == 4:
            found[0].write_bytes(b"")
    return [numpy.mean(image) for image in images]
"""
STALLING = """
import time

def meddling(images, prompts):
    time.sleep(600 * (prompts[0] == "two dogs"))
    return list(range(len(images)))
"""


@pytest.fixture
def project(tmp_path):
    make_pipeline(tmp_path / "model")
    (tmp_path / "train.jsonl").write_text('{"prompt": "a cat"}\n{"prompt": "two dogs"}\n')
    (tmp_path / "config.yaml").write_text(CONFIG)
    return Project(tmp_path)


@pytest.mark.full
def test_only_one_step_is_on_disk_and_damage_costs_only_a_restart(project, tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS)
    project.call("config.yaml")
    assert (tmp_path / "seen").read_text().split() == ["1", "1", "1"]
    assert ".bulk is damaged" in project.run.attempt(1).failure().message
    assert project.steps()[-1]["attempt"] == 2
    project.call("verify", "run")


@pytest.mark.full
def test_evaluations_go_batch_by_batch_and_a_stopped_run_keeps_no_latents(project, tmp_path):
    (tmp_path / "rewards.py").write_text(STALLING)
    (tmp_path / "eval.jsonl").write_text("".join(f'{{"prompt": "{n}"}}\n' for n in range(5)))
    options = ["data.eval=eval.jsonl", "diffusion.eval_steps=2", "rewards.0.processes=2"]

    def latents():
        return list(project.run.root.rglob("*.bulk"))

    def evaluated(folder):
        logs = "".join(path.read_text() for path in folder.rglob("*.log"))
        return sorted(re.findall(r"generated \d-eval\S*-(\d\+\d)", logs))

    with project.start("config.yaml", *options) as job:
        project.wait_for("the first group", latents)
        project.call("stop", "run")
        job.wait(120)
    assert not latents()
    assert evaluated(project.run.attempt(1).logs) == ["0+2", "2+2", "4+1"]
    project.call("eval", "run", "--steps", 0)
    assert evaluated(tmp_path) == ["0+2", "0+2", "2+2", "2+2", "4+1", "4+1"]

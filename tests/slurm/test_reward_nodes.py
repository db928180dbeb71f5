"""The reward service through a requeue and the death of its nodes, on real Slurm."""

import pytest
import torch
from safetensors.torch import load_file

PAINTER = """
run_dir: run
model: {path: pipeline}
data: {train: train.jsonl, eval: eval.jsonl}
rewards:
  - {fn: "rewards.py:gate", service: true, processes: 1, timeout_seconds: 600}
  - {fn: clip, service: true, timeout_seconds: 600, args: {path: google/siglip-base-patch16-224}}
reward_service: {batch_size: 1}  # each prompt is scored alone, and so is always rounded alike
algorithm: {name: nft}
diffusion: {height: 16, width: 16, steps: 3, eval_steps: 3, ema: 0.5, lag_steps: 2}
rollout: {group_size: 2}
trainer: {steps: 6, prompts_per_step: 4, lr: 1e-3, dtype: float32}
eval: {every_steps: 4}
checkpoint: {every_steps: 2}
cluster: {backend: auto, gpus_per_node: 0, env: {OMP_NUM_THREADS: 1}}
tracking: {samples: all}
"""
GATE = """
import os, time

def gate(images, due):
    while "SLURM_JOB_ID" in os.environ and due[0] > int(open("allowed").read() or 0):
        time.sleep(0.02)
    return [0.0] * len(images)
"""


def requeue_and_kill_a_reward_node(project, slurm, *options):
    """Takes a run through its six gated steps. Returns the attempt in which the node died."""
    project.call(*options, "rollout.nodes=1", "cluster.node_timeout_seconds=10")
    project.allow(2)
    job = project.run.submission(1).job_ids()[-1]
    slurm.call(f"scontrol requeue {job}")
    slurm.call(f"scontrol update JobId={job} StartTime=now")
    project.wait_for("a new attempt", lambda: project.run.highest_attempt() > 1)
    project.allow(3, after_attempt=1)

    attempt = project.run.attempt(project.run.highest_attempt())
    claim = project.wait_for("a claim", lambda: list(attempt.scoring.glob("rewards.0*+reward-*")))
    holder = claim[0].name.rpartition("+")[2].split("-")[1]
    node = next(node for node in project.status()["nodes"] if node["name"] == holder)
    assert node["roles"] == ["reward"]
    slurm.cut_power(node["host"])
    project.allow(6)
    project.wait_for("an empty queue", lambda: not slurm.jobs())
    slurm.call(f"scontrol update NodeName={node['host']} State=RESUME")
    assert project.status()["state"] == "completed"
    return attempt.number


@pytest.mark.full
def test_a_reward_node_takes_over_a_dead_ones_claims(project, slurm):
    options = [*project.add_gate(6), "rewards.0.service=true", "reward_service.nodes=2"]
    options += ["rewards.0.processes=1", "rollout.max_staleness=0"]
    assert requeue_and_kill_a_reward_node(project, slurm, *options) == project.run.highest_attempt()
    project.assert_each_prompt_trained_once(6)


@pytest.mark.full
def test_a_diffusion_run_outlives_a_requeue_and_its_pretrained_scorers_node(project, slurm):
    """With its only reward node lost, the job queues again. It ends as an unbroken run does."""
    from tiny_diffusion import make_pipeline

    project.add_gate(6)
    make_pipeline(project.folder / "pipeline")
    (project.folder / "config.yaml").write_text(PAINTER)
    (project.folder / "rewards.py").write_text(GATE)
    attempt = requeue_and_kill_a_reward_node(project, slurm, "config.yaml")
    assert project.run.highest_attempt() == attempt + 1
    project.assert_each_prompt_trained_once(6, group=2)
    assert len({sample["rewards"]["clip"] for sample in project.lines("samples", "--json")}) == 48

    project.call("config.yaml", "run_dir=unbroken", "cluster.backend=local")
    ours, unbroken = (
        load_file(max(project.folder.glob(f"{run}/checkpoints/*-000006/state.safetensors")))
        for run in ("run", "unbroken")
    )
    assert {key.partition("/")[0] for key in ours} >= {"weight", "lagging", "ema"}
    torch.testing.assert_close(ours, unbroken, atol=0, rtol=0)

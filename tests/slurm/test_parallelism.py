"""Runs whose trainers change their layout, and a worker that spans nodes, on real Slurm."""

import pytest
import tiny
import torch
from safetensors.torch import load_file

HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
PLAIN = {"sequence_parallel": 1, "tensor_parallel": 1, "expert_parallel": 1, "zero_stage": 2}
PLAIN |= {"shard_within_node": False, "nodes": 2, "cpu_ranks": 2}
FIRST = {"sequence_parallel": 2, "expert_parallel": 2}
LAYOUTS = [
    FIRST,
    {"tensor_parallel": 2, "expert_parallel": 4, "zero_stage": 3},
    {"sequence_parallel": 4, "zero_stage": 3, "shard_within_node": True},
    {"sequence_parallel": 2, "tensor_parallel": 2},
    {"expert_parallel": 2, "nodes": 1},
    {"tensor_parallel": 2, "cpu_ranks": 1},
    FIRST,
]
SPANNING = ["rollout={nodes: 2, engine: vllm, tensor_parallel: 2, max_staleness: 0}"]
SPANNING += ["cluster.gpus_per_node=1", "data.eval=null"]
BROKEN_NODE = """
import os, sys
if "rollout-node2-" in sys.orig_argv[-1] and os.path.exists("broken"):
    from slurmrl.rollout.engines import table
    def assist_engine(*arguments):
        raise RuntimeError("this GPU is broken")
    table.assist_engine = assist_engine
"""


def half_on(project, node):
    (half,) = [p for p in project.processes("rollout") if f"rollout-{node}-" in p.cmdline()[-1]]
    return half


def options(layout):
    return [f"trainer.{key}={value}" for key, value in (PLAIN | layout).items()]


@pytest.mark.full
def test_a_run_goes_from_layout_to_layout_and_ends_as_an_unbroken_one(project, slurm):
    """In each layout a rank is killed, and then the job is requeued."""
    source = tiny.make_model(project.folder / "model", "qwen3_moe", "float32", **HEADS, **EXPERTS)
    steps = 3 * len(LAYOUTS)
    job = [*project.add_gate(steps), f"model.path={source}", "rollout.max_staleness=0"]
    job += ["rollout.nodes=1", "data.eval=null", "trainer.lr=1e-4", "cluster.time=1h"]
    for number, layout in enumerate(LAYOUTS):
        step = 3 * number
        project.call(*(["resume", "run"] if number else job), *options(layout))
        project.allow(step + 1)
        project.processes("trainers")[-1].kill()
        project.allow(step + 2, after_attempt=project.steps()[-1]["attempt"])
        attempt = project.run.highest_attempt()
        slurm.call(f"scancel -b -s USR1 {project.status()['job_id']}")
        project.wait_for("a requeue", lambda last=attempt: project.run.highest_attempt() > last)
        project.allow(step + 3, after_attempt=attempt)
        if step + 3 < steps:
            project.call("stop", "run")
        project.wait_for("an empty queue", lambda: not slurm.jobs())
    project.assert_each_prompt_trained_once(steps)
    logs = project.call("logs", "run").stdout
    assert "afresh" not in logs and "tensors over 2 ranks, experts over 4 ranks" in logs

    project.call(*job, "run_dir=unbroken", "rollout.nodes=null", "cluster.backend=local")
    before, found, expected = (
        torch.cat([t.flatten() for _, t in sorted(load_file(f / "model.safetensors").items())])
        for f in (source, project.run.export, project.folder / "unbroken" / project.run.export.name)
    )
    print(f"the weights differ by {(found - expected).norm() / (expected - before).norm():.1e}")
    assert (found - expected).norm() < 1e-3 * (expected - before).norm()


@pytest.mark.full
def test_a_worker_spans_two_nodes_and_survives_the_loss_of_either_half(project, slurm, vllm):
    project.env["DS_ACCELERATOR"] = "cpu"
    project.call(*project.add_gate(8), *SPANNING, "cluster.node_timeout_seconds=20")
    for step, node in ((2, "node2"), (4, "node1")):
        project.allow(step)
        half_on(project, node).kill()
    project.allow(6)
    status = project.status()
    assert [(n["workers"], n["state"]) for n in status["nodes"]] == [
        (count, "ready") for count in (0, 1, 0)
    ]
    assert project.run.highest_attempt() == 1
    slurm.cut_power(host := status["nodes"][2]["host"])
    project.wait_for("a requeue", lambda: project.run.highest_attempt() > 1)
    slurm.call(f"scontrol update NodeName={host} State=RESUME")
    project.allow(8)
    project.wait_for("an empty queue", lambda: not slurm.jobs())
    project.assert_each_prompt_trained_once(8)
    assert max(row["logprob_gap"] for row in project.steps()) < 1e-4
    assert "afresh" not in project.call("logs", "run").stdout and project.processes() == []


@pytest.mark.full
def test_a_spanning_worker_serves_an_adapter_and_a_node_that_cannot_start_ends_the_run(
    project, slurm, vllm
):
    project.env["DS_ACCELERATOR"] = "cpu"
    project.inject(BROKEN_NODE)
    job = [*project.add_gate(4), *SPANNING, "lora.rank=8", "trainer.lr=1e-2"]
    project.call(*job)
    project.allow(3)
    assert max(row["logprob_gap"] for row in project.steps()) < 1e-3
    assert list(project.run.submission(1).folder.glob("adapters-*/*"))
    (project.folder / "broken").touch()
    half_on(project, "node2").kill()
    project.wait_for("an empty queue", lambda: not slurm.jobs())
    status = project.status()
    assert status["state"] == "failed" and "this GPU is broken" in status["error"]

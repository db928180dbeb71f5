"""Whole runs of each robot policy, small and random, in bfloat16, and rendering through EGL.

Run them side by side, as with `scripts/test -n8 -rP tests/gpu/test_robots.py`. That also prints the
figures.
"""

import math
import subprocess

import pytest
import torch
from harness import COLD, Project
from tiny_robots import TYPES, make_policy

from scripts import faulty_robot
from slurmrl.runtime.children import python_command

CONFIG = """
run_dir: run
model: {path: model}
rollout: {group_size: 4}
trainer: {steps: 3, prompts_per_step: 4, lr: 1e-3, dtype: bfloat16}
cluster: {backend: local, gpus_per_node: %d, gpu_memory_gb: 10}
"""
POINT = {"observation.images.render": (24, 24, 3), "observation.state": (2,), "action": (1,)}
ARM = {"observation.images.image": (24, 24, 3), "observation.state": (4,), "action": (4,)}
LARGEST_GAP = 0.05


def train(folder, name, shapes, *options):
    make_policy(folder / "model", name, shapes)
    (folder / "config.yaml").write_text(CONFIG % torch.cuda.is_available())
    project = Project(folder, env=COLD)
    project.call("config.yaml", *options)
    steps = project.steps()
    for metric in ("reward", "loss", "grad_norm", "logprob_gap", "logprob_shift"):
        print(name, metric, *(f"{row[metric]:.2g}" for row in steps if row.get(metric) is not None))
    assert [row["attempt"] for row in steps] == [1, 1, 1] and "Traceback" not in project.logs()
    assert all(math.isfinite(row["loss"]) for row in steps)
    assert steps[0]["logprob_gap"] < LARGEST_GAP
    return project, steps


def toss_coins(folder, name, *options):
    """Meta-World would give a random policy no reward, and so no gradient."""
    robot = f"simulator: '{faulty_robot.__file__}:make', simulator_args: {{notes: {folder}}}"
    own = f"robot={{{robot}, simulators: 4, max_steps: 8}}"
    rows = "data.train={tasks: [coin], initial_states: 100}"
    project, steps = train(folder, name, POINT, own, rows, *options)
    assert all(row["grad_norm"] > 0 for row in steps)
    return project, steps


@pytest.mark.parametrize("name", TYPES)
def test_a_sleeping_worker_follows_grpo(tmp_path, name):
    """Without staleness, one that kept older weights would show a gap of more than the shift."""
    options = "algorithm.name=grpo", "rollout.sleep=true", "rollout.max_staleness=0"
    _, (*_, before, last) = toss_coins(tmp_path, name, *options, "trainer.lr=0.01")
    assert last["logprob_gap"] < before["logprob_shift"] / 2


@pytest.mark.parametrize("name", ["smolvla", "pi05", "openvla_oft"])
def test_ppo_trains_an_adapter_under_zero_3(tmp_path, name):
    lean = "trainer.zero_stage=3", "trainer.activation_checkpointing=1"
    toss_coins(tmp_path, name, "algorithm.name=ppo", "critic.warmup_steps=0", "lora.rank=4", *lean)


def test_meta_world_renders_for_a_policy_and_for_its_videos(tmp_path):
    project, _ = train(
        tmp_path,
        "smolvla",
        ARM,
        "algorithm.name=ppo",
        "robot={simulator: metaworld, simulators: 4, max_steps: 8}",
        "data.train={tasks: [reach-v3], initial_states: 100}",
        "data.eval={tasks: [push-v3], initial_states: 2}",
    )
    assert "EGL does not find" not in project.logs() and "cannot be filmed" not in project.logs()
    assert list(project.run.root.rglob("*.webp"))


@pytest.mark.parametrize("naming", ["{index}", "GPU-{uuid}"])
def test_each_gpu_has_a_device_of_its_own_in_egl(monkeypatch, naming):
    found = []
    for index in range(torch.cuda.device_count()):
        uuid = torch.cuda.get_device_properties(index).uuid
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", naming.format(index=index, uuid=uuid))
        command = python_command("cluster.side_jobs.render_probe")
        found.append(subprocess.check_output(command, text=True))
    print(*found)
    assert all("through egl" in way and "NVIDIA" in way for way in found)
    assert len(set(found)) == len(found)

"""`check`, against the sandbox's real controller. Nothing is queued."""

import json
import shutil
from pathlib import Path

import pytest

from slurmrl.cluster.plan.disk import peak_disk_bytes
from slurmrl.cluster.plan.placement import make_plan
from slurmrl.cluster.plan.workload import Workload

SBATCH = shutil.which("sbatch")
NEEDS_LEVEL = "def vowels(completions, level, **columns): return [0.0] * len(completions)"


def test_check_shows_what_a_run_would_be_and_creates_nothing(project, slurm):
    before = sorted(project.folder.rglob("*"))
    options = ["cluster.gpus_per_node=4", "rollout.nodes=2", "rollout.engine=transformers"]
    report = json.loads(project.call("check", "config.yaml", *options, "--json").stdout)
    assert (report["rows"], report["eval_rows"], report["warnings"]) == (50, 8, [])
    assert report["first_prompt"] == "<s>user:say 0</s>assistant:"
    assert "4 trainer ranks, 8 rollout workers" in report["plan"] and "node[1-3]" in report["queue"]
    # In float32: whole weights, two versions, and a quarter of the optimizer and two gradients.
    assert report["gpu_bytes"]["trainer"] == report["parameters"] * (4 + 2 * 2 + (12 + 2 * 4) / 4)
    assert report["fits"] is None  # nothing says what the sandbox's GPUs are
    assert [p for p in sorted(project.folder.rglob("*")) if "pycache" not in str(p)] == before
    assert slurm.jobs() == []


@pytest.mark.parametrize(
    ("override", "rewards", "messages"),
    [
        ("--partition=nope", None, ["invalid partition", "normal (default): 4 nodes with 4 GPUs"]),
        ("--gpus-per-node=5", None, ["Slurm refused", "--gres=gpu:5", "4 nodes with 4 GPUs"]),
        ("rollout.nodes=4", None, ["Slurm refused", "--nodes=5"]),
        ("--container=nope.sqsh", None, ["cluster.container.image: there is no file"]),
        ("data.prompt_key=question", None, ["line 1: no column 'question'"]),
        ("seed=0", NEEDS_LEVEL, ["'level'", "The row's columns are: prompt, answer"]),
        ("seed=0", "import nope", ["rewards.0.fn: cannot load", "No module named 'nope'"]),
    ],
)
def test_check_catches(project, slurm, override, rewards, messages):
    if rewards:
        (project.folder / "rewards.py").write_text(rewards)
    error = project.call("check", "config.yaml", override, expect=2).stderr
    assert all(message in error for message in messages) and "Traceback" not in error


def test_the_disk_estimate_covers_a_real_run(trained):
    run = trained.run
    parts = [run.model, run.data, run.weights, run.checkpoints]
    held = sum(path.stat().st_size for part in parts for path in part.rglob("*") if path.is_file())
    config = run.submission(1).config
    work = Workload.read(config, run.facts, make_plan(config), run.model)
    assert held < peak_disk_bytes(work, 0) < 2 * held


def test_check_reports_though_the_controller_does_not_answer(project, slurm, tmp_path):
    usual = Path(slurm.env["SLURM_CONF"]).read_text()
    (dead := tmp_path / "slurm.conf").write_text(f"{usual}\nSlurmctldPort=1\nMessageTimeout=1\n")
    (wrapper := tmp_path / "sbatch").write_text(
        f'#!/bin/sh\nexec {slurm.folder}/bin/in-cluster env SLURM_CONF={dead} {SBATCH} "$@"\n'
    )
    wrapper.chmod(0o755)
    project.env["PATH"] = f"{tmp_path}:{project.env['PATH']}"
    report = json.loads(project.call("check", "config.yaml", "--json").stdout)
    assert (report["rows"], report["queue"]) == (50, None)
    assert "Slurm does not answer" in report["warnings"][0]

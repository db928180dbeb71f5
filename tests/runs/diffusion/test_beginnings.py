"""Runs of a pipeline that begin from another run or from an adapter, and ranks that load shards."""

import json

import numpy as np
import pytest
import torch
from harness import Project, wait_for
from PIL import Image
from safetensors.torch import load_file
from tiny_diffusion import make_pipeline

from slurmrl.api import control, new_run
from slurmrl.config.load import load_config
from slurmrl.tracking.verify import find_problems

CONFIG = """
model: {path: model}
data: {train: train.jsonl, eval: train.jsonl}
algorithm: {name: sft}
diffusion: {height: 16, width: 16}
trainer: {steps: 2, prompts_per_step: 4, lr: 0.01, dtype: float32}
checkpoint: {every_steps: 1}
cluster: {backend: local, gpus_per_node: 0}
"""
REWARDS = "import numpy\ndef bright(images): return [numpy.mean(each) for each in images]"


@pytest.fixture
def project(tmp_path):
    Image.effect_mandelbrot((16, 16), (-2, -1, 1, 1), 9).save(tmp_path / "set.png")
    rows = [{"prompt": f"say {number}", "image": "set.png"} for number in range(8)]
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "config.yaml").write_text(CONFIG)
    return Project(tmp_path)


def tried(project, beginning):
    """The pixels that `try` draws."""
    options = ["algorithm.name=flow_grpo", "rewards=[{fn: 'rewards.py:bright'}]"]
    project.call("try", "config.yaml", beginning, *options, "--prompts", 1, "--samples", 1)
    (path,) = (project.folder / "try-samples").iterdir()
    return np.asarray(Image.open(path), float)


def eval_losses(folder, name):
    rows = Project(folder, name).lines("metrics")
    return [row["eval_loss"] for row in rows if "eval_loss" in row]


def weights(pipeline):
    paths = sorted(pipeline.glob("*/*.safetensors"))
    return {f"{path.parent.name}/{n}": t for path in paths for n, t in load_file(path).items()}


@pytest.mark.full
@pytest.mark.parametrize("family", ["sd3", "wan_a14b"])
def test_a_stage_and_a_run_from_an_adapter_begin_where_the_first_run_ended(
    project, tmp_path, family
):
    model = make_pipeline(tmp_path / "model", family)
    project.call("config.yaml", "run_dir=first", "lora={rank: 2, alpha: 6}")
    start, end = eval_losses(tmp_path, "first")
    assert start - end > 1e-3

    sharded = ["trainer.cpu_ranks=2", "trainer.zero_stage=3"]
    project.call("config.yaml", "run_dir=adapted", "lora.path=first/export", *sharded)
    assert eval_losses(tmp_path, "adapted")[0] == pytest.approx(end, abs=1e-5)
    project.call("config.yaml", "run_dir=stage", "model.path=first", *sharded)
    assert eval_losses(tmp_path, "stage")[0] == pytest.approx(end, abs=1e-5)
    project.call("verify", "stage")

    project.call("export", "adapted", "unchanged", "--step", 0, "--merge")
    merged = weights(tmp_path / "stage/model")
    torch.testing.assert_close(weights(tmp_path / "unchanged"), merged)
    trained = weights(tmp_path / "stage/export")
    changed = {name.partition("/")[0] for name in merged if not trained[name].equal(merged[name])}
    assert changed == {path.name for path in model.glob("transformer*")}

    (tmp_path / "rewards.py").write_text(REWARDS)
    beginnings = "model.path=model", "lora.path=first/export", "model.path=unchanged"
    plain, adapted, whole = (tried(project, each) for each in beginnings)
    assert abs(adapted - whole).mean() < abs(adapted - plain).mean() / 10

    refused = project.call("config.yaml", "model.path=first/export", expect=2)
    assert "is an adapter, which names no model" in refused.stderr


@pytest.mark.full
def test_a_stage_waits_for_its_parents_export(project, tmp_path, monkeypatch):
    model = make_pipeline(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    (parent, _), (stage, job) = (
        new_run.submit(load_config(tmp_path / "config.yaml", overrides))
        for overrides in (["run_dir=parent"], ["run_dir=stage", "model.path=parent"])
    )
    assert not weights(stage.model)
    assert wait_for("its end", control.RunningJob(stage, job).poll).state == "completed"
    torch.testing.assert_close(weights(stage.model), weights(parent.export), atol=0, rtol=0)
    assert any(not tensor.equal(weights(model)[n]) for n, tensor in weights(stage.model).items())
    assert list(find_problems(stage)) == []

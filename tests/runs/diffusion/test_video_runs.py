"""Runs of the video families from first frames, on two sharded ranks, of which one may be idle."""

import json

import numpy as np
import pytest
from harness import Project
from PIL import Image
from tiny_diffusion import make_pipeline

CONFIG = """
model: {path: model}
data: {train: train.jsonl}
algorithm: {name: sft}
diffusion: {height: 32, width: 32, frames: 5, first_frame: true, micro_batch: 1}
trainer: {steps: 2, prompts_per_step: 3, lr: 0.01, dtype: float32, cpu_ranks: 2, zero_stage: 3}
cluster: {backend: local, gpus_per_node: 0}
"""
REWARDS = "import numpy\ndef bright(videos): return [numpy.mean(each) for each in videos]"
RL = [
    "rewards=[{fn: 'rewards.py:bright'}]", "rollout.group_size=3", "trainer.prompts_per_step=2",
    "diffusion.steps=4", "lora.rank=2", "run_dir=run", "model.path=warm",
]  # fmt: skip
METHODS = {
    "wan_from_frame": "ddrl",
    "wan_5b": "nft",
    "wan_a14b_from_frame": "flow_grpo",
    "cosmos": "flow_grpo",
}


@pytest.mark.full
@pytest.mark.parametrize(("name", "method"), METHODS.items())
def test_a_family_learns_from_first_frames_by_sft_and_then_by_rl(tmp_path, name, method):
    make_pipeline(tmp_path / "model", name)
    rows = [{"prompt": "it flickers", "video": f"{seed}.gif"} for seed in range(3)]
    for seed, row in enumerate(rows):
        pixels = np.random.default_rng(seed).integers(256, size=(6, 32, 48), dtype=np.uint8)
        first, *others = map(Image.fromarray, pixels)
        first.save(tmp_path / row["video"], save_all=True, append_images=others, duration=100)
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "config.yaml").write_text(CONFIG)
    (tmp_path / "rewards.py").write_text(REWARDS)
    project, own = Project(tmp_path), ["diffusion.skip_guardrail=true"] if name == "cosmos" else []

    project.call("config.yaml", *own, "run_dir=warm", "data.eval=train.jsonl")
    rows = Project(tmp_path, "warm").lines("metrics")
    first, last = (row["eval_loss"] for row in rows if "eval_loss" in row)
    assert last < first

    project.call("config.yaml", *own, *RL, f"algorithm.name={method}")
    assert [row["grad_norm"] > 0 for row in project.steps()] == [True, True]
    if method != "nft":  # which has no log-probs
        assert max(row["logprob_gap"] for row in project.steps()) < 1e-5

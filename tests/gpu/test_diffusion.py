"""Whole runs of each diffusion family and method, small and random, in bfloat16 and compiled.

Each case compiles in two processes for a while, so run them side by side, as with
`scripts/test -n12 -rP tests/gpu/test_diffusion.py`. That also prints the figures.
"""

import json
import math

import pytest
import torch
from harness import COLD, Project
from PIL import Image
from tiny_diffusion import make_pipeline

from slurmrl.config.schema import Trainer
from slurmrl.models.diffusion import Canvas, read_pipeline
from slurmrl.models.diffusion.policy import load_policy
from slurmrl.trainers.diffusion.networks import Denoiser

CONFIG = """
run_dir: run
model: {path: model}
data: {train: train.jsonl}
diffusion: {height: 32, width: 32, micro_batch: 3}
trainer: {steps: 3, prompts_per_step: 2, lr: 0.01, dtype: bfloat16, compile: true}
cluster: {backend: local, gpus_per_node: %d, gpu_memory_gb: 10}
"""
REWARDS = "import numpy\ndef bright({0}): return [numpy.mean(each) for each in {0}]"
RL = ["rewards=[{fn: 'rewards.py:bright'}]", "rollout.group_size=4", "diffusion.steps=4"]
FLOW_GRPO = [*RL, "algorithm.name=flow_grpo", "diffusion.window=2"]
LORA = "lora.rank=8"
LARGEST_GAP = 0.005
FAMILIES = ["qwen_image", "sd3", "flux", "sana", "wan", "cosmos"]


def train(folder, family, *options):
    """Returns the run and its steps, once it is sure that all was compiled and nothing failed."""
    is_video = family.startswith(("wan", "cosmos"))
    make_pipeline(folder / "model", family)
    Image.new("RGB", (32, 32), "red").save(folder / "red.png")
    has_examples = {"algorithm.name=sft", "algorithm.name=ddrl"} & set(options)
    example = {"image": "red.png"} if has_examples else {}
    rows = [json.dumps({"prompt": text} | example) for text in ("a cat", "two red dogs")]
    (folder / "train.jsonl").write_text("\n".join(rows))
    (folder / "config.yaml").write_text(CONFIG % torch.cuda.is_available())
    (folder / "rewards.py").write_text(REWARDS.format("videos" if is_video else "images"))
    project = Project(folder, env=COLD | {"TORCHINDUCTOR_COMPILE_THREADS": "2"})
    own = f"diffusion={{frames: {5 if is_video else 1}, skip_guardrail: {family == 'cosmos'}}}"
    project.call("config.yaml", own, *options)
    logs = "".join(path.read_text() for path in project.run.root.rglob("*.log"))
    for sign in ("WON'T CONVERT", "without torch.compile", "recompile_limit", "Traceback"):
        assert sign not in logs, logs[max(0, logs.find(sign) - 500) :][:8000]
    steps = project.steps()
    for name in ("loss", "grad_norm", "logprob_gap", "kl", "clipped_share"):
        print(family, name, *(f"{row[name]:.2g}" for row in steps if row.get(name) is not None))
    assert [row["attempt"] for row in steps] == [1, 1, 1]
    assert all(math.isfinite(row["loss"]) and row["grad_norm"] > 0 for row in steps)
    return project, steps


def gradient(folder, dtype, compiles):
    """Of all the transformer's weights, for a fixed input and a fixed gradient of its output."""
    family, device = read_pipeline(folder), "cuda" if torch.cuda.is_available() else "cpu"
    shape = family.latent_shape(Canvas(32, 32, 5 if family.makes_video else 1))
    prompts = family.encode_prompts(family.load_encoders(torch.float32), ["a cat", "two dogs"])
    prompts = [{name: tensor.detach() for name, tensor in each.items()} for each in prompts]
    network = Denoiser(load_policy(family, dtype, device).requires_grad_(), Trainer(), compiles)
    points, upstream = torch.randn(2, 2, *shape, generator=torch.manual_seed(0)).to(device)
    velocity = family.field(network, prompts, 1.0, {})(points, points.new_full([2], 0.5))
    (velocity * upstream).sum().backward()
    parts = (torch.zeros_like(p) if p.grad is None else p.grad for p in network.parameters())
    return torch.cat([part.float().flatten() for part in parts])


@pytest.mark.parametrize("family", FAMILIES)
def test_the_gradient_in_bfloat16_is_that_of_float32(tmp_path, family):
    make_pipeline(tmp_path, family)
    exact = gradient(tmp_path, torch.float32, compiles=False)
    for compiles in (False, True):
        error = (gradient(tmp_path, torch.bfloat16, compiles) - exact).norm() / exact.norm()
        print(f"{family}, {compiles=}: off by {error:.3f}")
        assert error < 0.05


@pytest.mark.parametrize("family", FAMILIES)
def test_a_worker_follows_the_adapter(tmp_path, family):
    """One that went on with the first weights would show a gap of more than the KL."""
    _, (first, _, last) = train(
        tmp_path, family, *FLOW_GRPO, LORA, "trainer.lr=0.2", "lora.alpha=32"
    )
    assert first["logprob_gap"] < LARGEST_GAP and last["logprob_gap"] < last["kl"] / 2


def test_the_ratio_is_exactly_1_while_no_weight_changes(tmp_path):
    _, steps = train(tmp_path, "sd3", *FLOW_GRPO, LORA, "trainer.lr=0", "diffusion.clip=1e-9")
    assert not any(row["clipped_share"] for row in steps)


def test_a_sleeping_worker_takes_deltas_of_all_weights(tmp_path):
    project, steps = train(tmp_path, "sd3", *FLOW_GRPO, "rollout.sleep=true", "trainer.lr=1e-5")
    assert project.run.attempt(1).record().memory.takes_turns
    assert max(row["logprob_gap"] for row in steps) < LARGEST_GAP
    assert steps[1]["weights_bytes"] < steps[2]["weights_bytes"] and "afresh" not in project.logs()


def test_zero_3_recomputes_half_of_the_blocks(tmp_path):
    lean = ["trainer.zero_stage=3", "trainer.activation_checkpointing=0.5", "diffusion.noise=cps"]
    _, steps = train(tmp_path, "wan", *FLOW_GRPO, LORA, *lean)
    assert max(row["logprob_gap"] for row in steps) < LARGEST_GAP


def test_sft_lowers_its_held_out_loss(tmp_path):
    project, _ = train(tmp_path, "sd3", "algorithm.name=sft", "data.eval=train.jsonl")
    first, last = (row["eval_loss"] for row in project.lines("metrics") if "eval_loss" in row)
    assert last < first


def test_nft_leaves_its_lagging_copy_behind(tmp_path):
    _, steps = train(tmp_path, "sd3", *RL, LORA, "algorithm.name=nft", "diffusion.ema=0.9")
    assert steps[-1]["lag_gap"] > 0


def test_ddrl_learns_its_examples(tmp_path):
    _, steps = train(tmp_path, "sd3", *RL, LORA, "algorithm.name=ddrl")
    assert all(row["sft_loss"] > 0 and row["logprob_gap"] < LARGEST_GAP for row in steps)

"""A run of each diffusion family on two sharded ranks, whose adapter diffusers then loads."""

import diffusers
import pytest
import torch
from harness import Project
from tiny_diffusion import NoGuardrail, make_pipeline

CONFIG = """
run_dir: run
model: {path: model}
data: {train: train.jsonl}
rewards: [{fn: 'rewards.py:bright'}]
algorithm: {name: flow_grpo}
lora: {rank: 2, alpha: 6}
diffusion: {height: 32, width: 32, steps: 4, window: 3, micro_batch: 3}
rollout: {group_size: 2}
trainer: {steps: 2, prompts_per_step: 2, lr: 0.01, dtype: float32, cpu_ranks: 2, zero_stage: 3}
cluster: {backend: local, gpus_per_node: 0}
"""
REWARDS = "import numpy\ndef bright({0}): return [numpy.mean(each) for each in {0}]"


@pytest.mark.full
@pytest.mark.parametrize(
    "name", ["sd3", "flux", "sana", "qwen_image", "wan", "wan_5b", "wan_a14b", "cosmos"]
)
def test_a_family_trains_an_adapter_that_diffusers_loads(tmp_path, name):
    model, is_video = make_pipeline(tmp_path / "model", name), name.startswith(("wan", "cosmos"))
    (tmp_path / "train.jsonl").write_text('{"prompt": "a cat"}\n{"prompt": "two red dogs"}\n')
    (tmp_path / "config.yaml").write_text(CONFIG)
    (tmp_path / "rewards.py").write_text(REWARDS.format("videos" if is_video else "images"))
    project = Project(tmp_path)
    frames = f"diffusion.frames={5 if is_video else 1}"
    project.call("config.yaml", frames, f"diffusion.skip_guardrail={name == 'cosmos'}")
    first, second = project.steps()
    assert max(first["logprob_gap"], second["logprob_gap"]) < 1e-5 and second["kl"] > 0

    project.call("export", "run", "merged", "--merge")
    parts = {"safety_checker": NoGuardrail()} if name == "cosmos" else {}
    start, adapted, merged = (
        diffusers.DiffusionPipeline.from_pretrained(folder, **parts)
        for folder in (model, model, tmp_path / "merged")
    )
    adapted.load_lora_weights(project.run.export, weight_name="pytorch_lora_weights.safetensors")
    parts = ["transformer", "transformer_2"] if name == "wan_a14b" else ["transformer"]
    if parts[1:]:
        second = {"weight_name": "pytorch_lora_weights_2.safetensors"}
        adapted.load_lora_weights(project.run.export, **second, load_into_transformer_2=True)
    for part in parts:
        getattr(adapted, part).fuse_lora()
        getattr(adapted, part).unload_lora()
        before, found, wanted = (getattr(p, part).state_dict() for p in (start, adapted, merged))
        torch.testing.assert_close(found, wanted)
        assert max((wanted[key] - before[key]).abs().max() for key in before) > 1e-3

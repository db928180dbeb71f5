"""vLLM's experts and masks are the trainer's, also from its prefix cache and after a preemption."""

import subprocess
import sys

import pytest
import tiny
from harness import DELTAS, SUPPORT, Project
from published import make_published

FAMILIES = ["qwen3_5_moe", "nemotron_h", "qwen3_moe", "deepseek_v3", "gpt_oss", "gemma4-experts"]


@pytest.mark.parametrize("family", FAMILIES)
def test_vllm_records_what_the_trainer_replays(tmp_path, family):
    subprocess.run([sys.executable, SUPPORT / "scripts/on_replay.py", tmp_path, family], check=True)


@pytest.mark.parametrize("weights", [["lora.rank=8"], []], ids=["lora", "deltas"])
def test_a_whole_run_replays_experts_and_masks_in_compiled_layers(tmp_path, weights):
    model = make_published(tmp_path / "source", "deepseek_v3", quantization=None)
    project = Project(tiny.make_project(tmp_path, model))
    options = [*weights, "cluster={gpus_per_node: 1, gpu_memory_gb: 8}", "data.eval=null"]
    options.append("trainer={dtype: auto, zero_stage: 3, activation_checkpointing: true}")
    options.append("rollout={router_replay: true, top_p: 0.8, sleep: true, max_staleness: 0}")
    project.call("config.yaml", *DELTAS, *options)
    gaps = [row["logprob_gap"] for row in project.steps()]
    print("the gaps of a whole run are", *(f"{gap:.4f}" for gap in gaps))
    assert len(gaps) == 6 and max(gaps) < 0.03

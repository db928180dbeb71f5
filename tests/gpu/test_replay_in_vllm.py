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


@pytest.mark.parametrize(
    "options", [["trainer.zero_stage=3"], ["lora.rank=8"]], ids=["zero3", "lora"]
)
def test_a_whole_run_replays_experts_and_masks(tmp_path, options):
    project = Project(tiny.make_project(tmp_path, make_published(tmp_path / "source", "glm4_moe")))
    options = [*options, "cluster={gpus_per_node: 1, gpu_memory_gb: 6}", "trainer.dtype=auto"]
    project.call("config.yaml", *DELTAS, *options, "rollout={router_replay: true, top_p: 0.8}")
    gaps = [row["logprob_gap"] for row in project.steps()]
    print("the gaps of a whole run are", *(f"{gap:.4f}" for gap in gaps))
    assert len(gaps) == 6 and max(gaps) < 0.03

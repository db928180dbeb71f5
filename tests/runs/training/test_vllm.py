"""Real vLLM on CPUs, taking new weights. Each check runs in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import on_engine
import pytest
import torch
from harness import DELTAS, SUPPORT
from safetensors.torch import load_file


@pytest.mark.full
def test_vllm_does_the_same(vllm, tmp_path):
    subprocess.run([sys.executable, Path(on_engine.__file__), tmp_path], check=True)


def test_each_familys_tensor_parallel_shards_get_their_exact_bits_by_deltas(vllm, tmp_path):
    script = Path(on_engine.__file__).parent / "scripts/on_shards.py"
    subprocess.run([sys.executable, script, tmp_path, "bfloat16"], check=True)


@pytest.mark.full
def test_so_do_the_shards_of_each_mixture_under_expert_parallelism(vllm, tmp_path):
    mixtures = "qwen3_moe qwen3_5_moe qwen3_next qwen3_vl_moe nemotron_h deepseek_v3 glm4_moe"
    families = [f"{name}+ep" for name in (*mixtures.split(), "gpt_oss", "gemma4-experts")]
    script = SUPPORT / "scripts/on_shards.py"
    subprocess.run([sys.executable, script, tmp_path, "bfloat16", *families], check=True)


@pytest.mark.parametrize(
    "families",
    [
        ["qwen3_5_moe", "gpt_oss", "qwen3_moe+ep"],
        pytest.param([], marks=pytest.mark.full, id="all"),
    ],
)
def test_fp8_codes_and_scales_reach_their_rows_in_each_shard(vllm, tmp_path, families):
    script = SUPPORT / "scripts/on_shards.py"
    subprocess.run([sys.executable, script, tmp_path, "fp8", *families], check=True)


@pytest.mark.full
def test_only_the_workers_of_an_fp8_run_see_rounded_weights(vllm, project):
    options = ["rollout.engine=vllm", "rollout.fp8_weights=true", "trainer.dtype=bfloat16"]
    project.call("config.yaml", *options, *DELTAS, "trainer.steps=4")
    project.assert_deltas_were_served()
    assert all(0 < row["logprob_gap"] < 0.1 for row in project.steps())
    project.call("verify", "run")
    version = load_file(project.run.weights / "1-v000004/model.safetensors")
    name = "model.layers.0.mlp.down_proj.weight"
    assert version[name].dtype == torch.float8_e4m3fn
    exported = load_file(project.run.export / "model.safetensors")
    (checkpoint,) = project.run.checkpoints.glob("*4/state.safetensors")
    masters = load_file(checkpoint)
    for name, tensor in exported.items():
        assert tensor.itemsize > 1 and torch.equal(tensor, masters[f"weight/{name}"].to(tensor))
    project.call("eval", "run", "rollout.engine=transformers")  # which FP8 would refuse

    project.call("resume", "run", "trainer.steps=6", "rollout={fp8_weights: false, engine: auto}")
    project.assert_each_prompt_trained_once(6)
    assert load_file(project.run.weights / "2-v000006/model.safetensors").keys() == exported.keys()


def test_vllm_keeps_an_adapter_that_is_below_bfloat16s_resolution(vllm, tmp_path):
    subprocess.run([sys.executable, Path(on_engine.__file__), tmp_path, "adapter"], check=True)


@pytest.mark.full
def test_vllm_sees_images_as_the_trainer_does_also_after_a_delta(vllm, tmp_path):
    command = [sys.executable, SUPPORT / "scripts/on_vllm_images.py", tmp_path, "idefics3"]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": str(SUPPORT)})

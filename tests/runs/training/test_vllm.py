"""Real vLLM on CPUs, taking new weights. Each check runs in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import on_engine
import pytest
from harness import SUPPORT


@pytest.mark.full
def test_vllm_does_the_same(vllm, tmp_path):
    subprocess.run([sys.executable, Path(on_engine.__file__), tmp_path], check=True)


def test_each_familys_tensor_parallel_shards_get_their_exact_bits_by_deltas(vllm, tmp_path):
    script = Path(on_engine.__file__).parent / "scripts/on_shards.py"
    subprocess.run([sys.executable, script, tmp_path, "bfloat16"], check=True)


def test_vllm_keeps_an_adapter_that_is_below_bfloat16s_resolution(vllm, tmp_path):
    subprocess.run([sys.executable, Path(on_engine.__file__), tmp_path, "adapter"], check=True)


@pytest.mark.full
def test_vllm_sees_images_as_the_trainer_does_also_after_a_delta(vllm, tmp_path):
    command = [sys.executable, SUPPORT / "scripts/on_vllm_images.py", tmp_path, "idefics3"]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": str(SUPPORT)})

"""FP8 weights and an FP8 cache in vLLM's kernels: the gap to the trainer, through ten deltas.

Run several cases at once, as with `scripts/test -n8 -rP tests/gpu/test_fp8.py`.
"""

import os
import subprocess
import sys

import pytest
import torch
from harness import SUPPORT

CASES = [
    ("qwen2", "weights"),  # with biases, and with scales that grow
    ("qwen2", "overflow"),
    ("qwen3", "both"),
    ("qwen3_moe", "both"),
    ("gpt_oss", "both"),  # experts with biases, sinks and a window
    ("gemma4", "both"),  # layers that read another's cache
    ("qwen3_5_moe", "both"),
    ("nemotron_h", "both"),
    ("deepseek_v3", "weights"),
]


def on_fp8(*arguments, **variables):
    command = [sys.executable, SUPPORT / "scripts/on_fp8.py", *arguments]
    subprocess.run(command, check=True, env=os.environ | variables)


@pytest.mark.parametrize(("family", "what"), CASES)
def test_the_gap_stays_small_in_fp8(tmp_path, family, what):
    on_fp8(tmp_path, family, what)


def test_fp8_works_under_tensor_parallelism(tmp_path):
    variables = {}
    if torch.cuda.device_count() == 1:  # many_gpus knows a worker by its VLLM_PORT
        path = [str(SUPPORT / "many_gpus"), os.environ.get("PYTHONPATH")]
        variables = {"PYTHONPATH": os.pathsep.join(filter(None, path)), "VLLM_PORT": "0"}
    on_fp8(tmp_path, "qwen3_moe", "both", "2", **variables)

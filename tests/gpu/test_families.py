"""Each family in bfloat16: the trainer and vLLM agree, and go on agreeing through ten deltas.

Each case is a process that compiles Triton kernels for a while, so run several at once, as with
`scripts/test -n8 -rP tests/gpu/test_families.py`. That also prints the figures.
"""

import os
import subprocess
import sys

import pytest
import tiny
import torch
from harness import DELTAS, SUPPORT, Project
from published import IN_VLLM, make_published

SLOWEST = ["qwen3_5_moe", "qwen3_next", "qwen3_5", "nemotron_h"]


def on_family(*arguments, **variables):
    command = [sys.executable, SUPPORT / "scripts/on_family.py", *arguments]
    subprocess.run(command, check=True, env=os.environ | variables)


@pytest.mark.parametrize("family", dict.fromkeys(SLOWEST + IN_VLLM))
def test_the_gap_stays_small_through_ten_deltas(tmp_path, family):
    on_family(tmp_path, family)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "nemotron_h", "deepseek_v3", "gpt_oss"])
@pytest.mark.parametrize("experts", ["sliced", "whole"])
def test_it_does_so_under_tensor_parallelism(tmp_path, family, experts):
    variables = {}
    if torch.cuda.device_count() == 1:  # many_gpus knows a worker by its VLLM_PORT
        path = [str(SUPPORT / "many_gpus"), os.environ.get("PYTHONPATH")]
        variables = {"PYTHONPATH": os.pathsep.join(filter(None, path)), "VLLM_PORT": "0"}
    on_family(tmp_path, family, "2", experts, **variables)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4", "gpt_oss"])
def test_a_whole_run_starts_vllm_as_planned_and_serves_deltas(tmp_path, family):
    project = Project(tiny.make_project(tmp_path, make_published(tmp_path / "source", family)))
    options = ["cluster.gpus_per_node=1", "cluster.gpu_memory_gb=10", "data.eval=null"]
    project.call("config.yaml", *DELTAS, *options, "trainer={dtype: auto, compile: false}")
    gaps = [row["logprob_gap"] for row in project.steps()]
    print(f"{family}: the gaps of a whole run are", *(f"{gap:.4f}" for gap in gaps))
    assert len(gaps) == 6 and max(gaps) < 0.05
    project.assert_deltas_were_served()

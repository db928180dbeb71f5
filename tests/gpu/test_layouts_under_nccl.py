"""Sequence, tensor and expert parallelism under NCCL, on four ranks that may share a GPU."""

import layouts as cases
import pytest
from layouts import ALL, ALONE, FRUGAL, PAIRS, STAGES, assert_as_one_rank, each_of, layout
from ranks import many_gpus

IN_FLOAT32 = [
    ("qwen3_moe", cases.gspo, ALONE + PAIRS + STAGES),
    ("qwen3_moe", cases.adapted, [ALL]),
    ("qwen3_moe", cases.replayed, [layout(2, experts=4)]),
    ("qwen3", cases.dpo, [layout(2, 2)]),
    ("qwen3", cases.critic, [layout(2, 2)]),
    ("qwen3_vl", cases.shown, [layout(2, 2)]),
]


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    cases.run(folder := tmp_path_factory.mktemp("layouts"), IN_FLOAT32, many_gpus(4))
    return folder


@pytest.mark.parametrize(("name", "trainer"), each_of(IN_FLOAT32))
def test_loss_norm_and_weights_are_those_of_one_rank(out, name, trainer):
    assert_as_one_rank(out, name, trainer)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "qwen3_5_moe"])
def test_the_compiled_kernels_in_bfloat16_give_one_ranks_gradient(tmp_path, family):
    trainers = [ALL, layout(2, 1, 2, **FRUGAL)]
    assert max(cases.errors_in_bfloat16(tmp_path, family, trainers, many_gpus(4))) < 0.05

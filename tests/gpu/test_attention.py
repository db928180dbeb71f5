"""Packed micro-batches under the GPU's kernels, against one whole sequence at a time in float32."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from plain import (
    assert_same_loss_and_gradients,
    errors_of_flash,
    make_pair,
    make_trees,
    segments_of,
)

from slurmrl.trainers.text.agreement import confirm
from slurmrl.trainers.text.batching import Tree, TreeCompletion
from slurmrl.trainers.text.layers import flash

# Windows, sinks, latent attention, a cap, heads of 512, DeltaNet and Mamba 2.
DENSE = ["llama", "qwen2-sliding", "gemma2", "gemma4", "qwen3_5"]
WITH_EXPERTS = ["gpt_oss", "deepseek_v3", "nemotron_h"]
CASES = [(family, compiles) for family in DENSE + WITH_EXPERTS for compiles in (False, True)]


def long_tree(prompt, *lengths):
    ids = [np.random.default_rng(length).integers(3, 41, length) for length in (prompt, *lengths)]
    return Tree(ids[0], [TreeCompletion(each, np.full(len(each), -4), 0.1) for each in ids[1:]])


@pytest.mark.parametrize(("family", "compiles"), CASES)
def test_the_kernels_give_the_same(tmp_path, family, compiles):
    policy, plain = make_pair(tmp_path, family, "bfloat16", torch.device("cuda"), compile=compiles)
    # transformers sums the gradient of the experts' biases in bfloat16.
    tolerance = 0.1 if family == "gpt_oss" else 0.06
    for router in [*policy.family.routers(policy.model), *policy.family.routers(plain)]:
        router.weight.data.zero_()  # rounding must not choose other experts, so a bias chooses
    for trees in (make_trees(6, 30), [long_tree(300, 400, 1, 150), long_tree(1, 200)]):
        assert_same_loss_and_gradients(policy, plain, trees, budget=9999, tolerance=tolerance)
    confirm(policy)
    assert policy.packs


# Heads, key heads and their width: Qwen3's, gpt-oss's, Qwen3.5's, and latent attention's.
@pytest.mark.parametrize("shape", [(8, 2, 128), (8, 1, 64), (4, 1, 256), (4, 4, 192)], ids=str)
def test_long_segments_give_the_same_through_cudnn(shape):
    segments = segments_of([(128, 4096, 1, 5000), (1, 4100)], torch.device("cuda"))
    with patch.object(flash, "_cudnn_backward", wraps=flash._cudnn_backward) as cudnn:
        errors = errors_of_flash(segments, *shape, torch.bfloat16, has_sinks=shape[2] == 64)
    print(f"errors {errors}, after {cudnn.call_count} calls of cuDNN")
    assert all(error < 0.02 for error in errors)
    if torch.cuda.get_device_capability()[0] == 9 and shape[2] <= 128:
        assert cudnn.call_count >= 4

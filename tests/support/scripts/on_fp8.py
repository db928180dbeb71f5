"""One family's real learner, writer, follower and vLLM engine, with FP8 between them.

python on_fp8.py FOLDER FAMILY weights|cache|both|overflow [GPUS OF THE ENGINE]
"""

import os
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from on_family import (
    NEW_TOKENS,
    PROMPTS,
    check_whole_load_and_sleep,
    distance,
    sampled,
    start_pair,
)
from published import make_published

from slurmrl.config.schema import Config, Rollout, Trainer
from slurmrl.protocol.weights.manifest import read_manifest
from slurmrl.trainers.parallel import storage
from slurmrl.trainers.state.quantizing import quantized

LARGEST_GAP = 0.15  # a scale that is off by a factor of 2 in one matrix gives more


def rescale(pair, factors):
    """Multiplies the weights whose names end so, in the learner's model alone."""
    for name, parameter in pair.learner.model.named_parameters():
        for end, factor in factors.items():
            if name.endswith((f"{end}.weight", f"{end}.bias")):
                parameter.data *= factor


def publish_in_fp8(pair):
    ((suffix, tensors),) = storage.weight_files(pair.learner)
    last, text = (
        pair.publisher.writer.last_copy(suffix),
        pair.learner.model.config.get_text_config(),
    )
    with patch("slurmrl.trainers.state.writer._MOST_CHANGED", 1):  # however dense a delta is
        pair.publisher.publish(quantized(tensors, last, text))
    pair.catch_up()


def gap_now(pair):
    pair.publish()
    trees = pair.sample()
    return distance(pair.logprobs(trees), sampled(trees)), trees


def check_ten_deltas(pair, label):
    first_gap, first = gap_now(pair)
    before, trees = pair.logprobs(first), first
    for _ in range(10):
        pair.train(trees)
        last_gap, trees = gap_now(pair)
    moved = distance(pair.logprobs(first), before)
    weights = np.exp(pair.logprobs(trees) - sampled(trees))
    print(
        f"{label}: the gap is {first_gap:.4f} at first and {last_gap:.4f} after ten deltas, the "
        f"log-probs moved {moved:.3f}, and the mean importance weight is {weights.mean():.4f}",
        flush=True,
    )
    assert all(read_manifest(folder).base for folder in pair.publisher.folders[1:])
    assert pair.loads == 1, "a delta was not applied in place"
    assert max(first_gap, last_gap) < LARGEST_GAP and moved > 3 * last_gap
    assert abs(weights.mean() - 1) < 0.05, "the sampler's log-probs are not those it sampled by"


def check_scales_that_grow(pair, label):
    """The model computes as before, with values 16 times as large."""
    rescale(pair, {"v_proj": 16, "self_attn.o_proj": 1 / 16})
    gap, _ = gap_now(pair)
    print(f"{label}: with new scales the gap is {gap:.4f}", flush=True)
    assert gap < LARGEST_GAP and pair.loads == 1


def check_cache_far_beyond_448(pair, label):
    rescale(pair, {"v_proj": 1024, "o_proj": 1 / 1024, "k_proj": 64, "q_proj": 1 / 64})
    gaps = [gap_now(pair)[0] for _ in range(2)]
    print(f"{label}: with large keys and values the gaps are {gaps}", flush=True)
    assert max(gaps) < LARGEST_GAP
    rescale(pair, {"v_proj": 64})
    with pytest.raises(OverflowError, match=r"the values of model\.layers\.0.* have grown"):
        for _ in range(100):
            gap_now(pair)


def main(folder, family, what, gpus="1"):
    folder, label = Path(folder), f"{family}, {what}"
    keys = {"fp8_weights": what in ("weights", "both"), "fp8_cache": what != "weights"}
    trainer = Trainer(dtype="bfloat16", compile=False)
    config = Config(trainer=trainer, rollout=Rollout(max_new_tokens=NEW_TOKENS, **keys))
    model = make_published(folder / "model", family)
    pair = start_pair(folder, model, config, len(PROMPTS[-1]), int(gpus))
    if config.rollout.fp8_weights:
        pair.publish = partial(publish_in_fp8, pair)
    if what == "overflow":
        check_cache_far_beyond_448(pair, label)
    else:
        check_ten_deltas(pair, label)
        if what == "weights":
            check_scales_that_grow(pair, label)
        check_whole_load_and_sleep(pair)
    print(f"{label} passed", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)

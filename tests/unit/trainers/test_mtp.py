"""The MTP head in the trainer: what it computes, and that the policy does not notice it."""

import pytest
import torch
from drafting import WITH_HEAD, PlainHead
from plain import CPU, TEMPERATURE, make_trees
from published import make_published

from slurmrl.config.schema import Config
from slurmrl.trainers.text.networks import Trained

CONFIG = Config().with_values({"mtp.train": True, "rollout.temperature": TEMPERATURE})
TREES = make_trees(seed=1, count=4)


@pytest.mark.parametrize("family", WITH_HEAD)
def test_packed_or_padded_it_computes_the_plain_formula(tmp_path, family):
    make_published(tmp_path, family, "float32")
    expected = PlainHead(tmp_path, family).logprobs(TREES, TEMPERATURE)
    networks = Trained(CONFIG.with_values({"model.images": False}), tmp_path, "float32", {}, CPU)
    for _ in ("packed", "padded"):
        outputs = networks(TREES, {})
        found = outputs["drafted"][outputs["is_drafted"] > 0]
        torch.testing.assert_close(found, expected, rtol=0, atol=2e-4)
        networks.main.stop_packing()

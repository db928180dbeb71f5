"""The rewards that are let through, and what every method makes of the largest and smallest."""

from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
import torch
from plain import Solo, value_and_gradient

from slurmrl.config.errors import BadInput
from slurmrl.config.limits import LARGEST_REWARD
from slurmrl.config.load import load_config
from slurmrl.config.presets import PRESETS
from slurmrl.config.schema import Algorithm, Config
from slurmrl.data.group import Group, Sample
from slurmrl.runtime.user_code import as_reward
from slurmrl.trainers.algorithms.updates import Planner


def test_a_reward_is_any_librarys_scalar_within_the_limit():
    ones = True, np.bool_(True), np.float16(1), torch.tensor([1]), Decimal(1), Fraction(1)
    assert [(type(each), each) for each in map(as_reward, ones)] == [(float, 1)] * 6
    assert (as_reward(5e-324), as_reward(-LARGEST_REWARD)) == (5e-324, -LARGEST_REWARD)
    too_large = 1e20, -1e39, 1e308, 10**400, 10**5000, Decimal("1e999"), np.int64(2**62)
    for value in (*too_large, np.nan, -np.inf, torch.tensor(np.nan), Decimal("nan")):
        with pytest.raises(BadInput, match="must be finite, and within the limit"):
            as_reward(value)


@pytest.mark.parametrize(
    "setting",
    [
        "rewards=[{fn: math, weight: 1e20}]",
        "rewards=[{fn: math, weight: 1e9, on_failure: -1e9}]",
        "environment={fn: a.py:A, penalty: 1e300}",
    ],
)
def test_a_config_cannot_bring_what_a_reward_may_not(project, setting):
    with pytest.raises(BadInput, match="within the limit"):
        load_config(project.folder / "config.yaml", [setting])


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
def test_at_the_limit_no_method_overflows_float32(model, scale):
    def sample(index, reward):
        ids = np.arange(3, 9) + index
        return Sample(ids, np.full(6, -3.7), ids, "", False, reward, {})

    rewards = [LARGEST_REWARD, -LARGEST_REWARD, 0.0], [5e-324, 0.0, 1e-45], [LARGEST_REWARD] * 3
    groups = [Group(0, np.ones(2, int), [*map(sample, range(3), each)]) for each in rewards]
    for name in list(PRESETS)[:9]:
        config = Config(algorithm=Algorithm(name, **PRESETS[name] | {"scale": scale}))
        solo = Solo(config, model)
        for update in Planner(config, solo.annotate).plan(groups, 1):
            if update.trees:
                loss, gradient = value_and_gradient(solo.loss(update), solo.networks.parameters())
                assert np.isfinite(loss) and gradient.square().sum().isfinite(), name

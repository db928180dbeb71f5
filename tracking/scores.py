"""An evaluation's figures, each with a 95% interval that takes the prompts for the random draw.

The samples of one prompt are not independent, so each prompt counts as one observation.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev
from typing import Any

import numpy as np

_LEVEL = 0.95

Estimate = dict[str, float | None]


def summarize(
    rewards: Sequence[Sequence[float | None]], passes: Sequence[int], ks: Sequence[int]
) -> dict[str, Any]:
    """From each prompt's rewards, and how many of its samples pass. A sample without a reward is
    in no mean."""
    scored = [[reward for reward in own if reward is not None] for own in rewards]
    samples = len(rewards[0])
    return {
        "reward": mean_with_interval([fmean(own) for own in scored if own]),
        **{
            f"pass@{k}": share_with_interval([pass_at_k(samples, count, k) for count in passes])
            for k in ks
        },
        "unscored_samples": sum(samples - len(own) for own in scored),
    }


def pass_at_k(samples: int, passes: int, k: int) -> float:
    """The chance that k of these samples hold a pass: unbiased, unlike 1 - (1 - share) ** k."""
    return 1 - math.comb(samples - passes, k) / math.comb(samples, k)


def mean_with_interval(values: Sequence[float]) -> Estimate:
    """Student's. One value gives none."""
    mean, count = fmean(values), len(values)
    if count < 2:
        return {"mean": mean, "low": None, "high": None}
    half = _student(count - 1) * stdev(values) / math.sqrt(count)
    return {"mean": mean, "low": mean - half, "high": mean + half}


def share_with_interval(values: Sequence[float]) -> Estimate:
    """Agresti and Coull's, for values between 0 and 1: about two 0s and two 1s join them.

    So it keeps a width where every prompt passes, or none does.
    """
    z = NormalDist().inv_cdf((1 + _LEVEL) / 2)
    count = len(values) + z * z
    centre = (sum(values) + z * z / 2) / count
    variance = (sum(value * value for value in values) + z * z / 2) / count - centre**2
    half = z * math.sqrt(variance / count)
    return {"mean": fmean(values), "low": max(0.0, centre - half), "high": min(1.0, centre + half)}


def _student(freedom: int) -> float:
    """The quantile. With t = sqrt(freedom) tan(a), the density of a is cos(a) ** (freedom - 1)."""
    edges = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(freedom)), 10_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(_LEVEL * mass[-1], mass, edges[1:]))

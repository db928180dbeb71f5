"""An evaluation's figures, each with a 95% confidence interval over the choice of prompts.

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
    """The mean reward and each pass@k, from every prompt's rewards and its number of passes.

    A sample without a reward is in no mean.
    """
    scored = [[reward for reward in group if reward is not None] for group in rewards]
    samples = len(rewards[0])
    is_share = all(reward in (0, 1) for group in scored for reward in group)
    estimate = share_with_interval if is_share else mean_with_interval
    return {
        "reward": estimate([fmean(group) for group in scored if group]),
        **{
            f"pass@{k}": share_with_interval([pass_at_k(samples, count, k) for count in passes])
            for k in ks
        },
        "unscored_samples": sum(samples - len(group) for group in scored),
    }


def pass_at_k(samples: int, passes: int, k: int) -> float:
    """The chance that k of these samples hold a pass: unbiased, unlike 1 - (1 - share) ** k."""
    return 1 - math.comb(samples - passes, k) / math.comb(samples, k)


def mean_with_interval(values: Sequence[float]) -> Estimate:
    """The mean with Student's t interval. A single value has no interval."""
    mean, count = fmean(values), len(values)
    if count < 2:
        return {"mean": mean, "low": None, "high": None}
    half = _student(count - 1) * stdev(values) / math.sqrt(count)
    return {"mean": mean, "low": mean - half, "high": mean + half}


def share_with_interval(values: Sequence[float]) -> Estimate:
    """The mean of values from 0 to 1, with the Agresti-Coull interval.

    That adds about two 0s and two 1s, so it has a width even where all prompts pass, or none.
    """
    z = NormalDist().inv_cdf((1 + _LEVEL) / 2)
    count = len(values) + z * z
    centre = (sum(values) + z * z / 2) / count
    variance = (sum(value * value for value in values) + z * z / 2) / count - centre**2
    half = z * math.sqrt(variance / count)
    return {"mean": fmean(values), "low": max(0.0, centre - half), "high": min(1.0, centre + half)}


def _student(freedom: int) -> float:
    """The two-sided quantile of Student's t, by numerical integration.

    With t = sqrt(freedom) tan(a), the density of a is cos(a) ** (freedom - 1).
    """
    edges = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(freedom)), 10_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(_LEVEL * mass[-1], mass, edges[1:]))

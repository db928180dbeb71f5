"""The interval of the difference between two groups of runs that answered the same prompts.

Prompts and seeds are crossed random effects. A prompt's difficulty cancels in the pairing. What is
left is the spread of the runs' means, and that of how much each prompt favours one group.
"""

import math

import numpy as np
from scipy.special import stdtrit

_ROUNDING = 1e-9  # a spread below this share of the rewards is no more than rounding


def half_width(first: np.ndarray, second: np.ndarray, level: float) -> float | None:
    """Half the interval around the difference of two means. Each array is (seeds, prompts).

    With one seed on both sides it is the paired t interval, which knows nothing of seeds. Returns
    None where the rewards show no spread from which to tell their noise.
    """
    if (prompts := first.shape[1]) < 2:
        return None
    tail = (1 + level) / 2
    paired = (second.mean(0) - first.mean(0)).var(ddof=1) / prompts
    of_prompts = stdtrit(prompts - 1, tail)
    half = of_prompts * math.sqrt(paired)
    if len(first) > 1 or len(second) > 1:
        between, within, freedom = _seed_variances(first, second)
        # Each answer's own noise is in both `between` and `paired`, and must count only once.
        favour = max(0.0, paired - within)
        # Cochran and Cox's weighted quantile. Satterthwaite's would take a few seeds that happen
        # to agree for proof that seeds do not matter, and claim too many differences.
        if total := between + favour:
            quantile = (stdtrit(freedom, tail) * between + of_prompts * favour) / total
            half = max(half, quantile * math.sqrt(total))
    largest = max(np.abs(first).max(), np.abs(second).max())
    return float(half) if half > _ROUNDING * largest else None


def _seed_variances(first: np.ndarray, second: np.ndarray) -> tuple[float, float, float]:
    """The difference's variance going by the runs' means, the part of it that is due to single
    answers, and the former's degrees of freedom."""
    if min(len(first), len(second)) == 1:  # a lone run is taken to vary as the others do
        shares = [(max(first, second, key=len), 1 / len(first) + 1 / len(second))]
    else:
        shares = [(group, 1 / len(group)) for group in (first, second)]
    between = within = 0.0
    for group, share in shares:
        seeds, prompts = group.shape
        residuals = group - group.mean(0) - group.mean(1, keepdims=True) + group.mean()
        between += share * group.mean(1).var(ddof=1)
        within += share * np.square(residuals).sum() / ((seeds - 1) * (prompts - 1) * prompts)
    # Welch's formula, from the counts alone: the variances of a few seeds are too rough for it.
    spread = sum(share**2 / (len(group) - 1) for group, share in shares)
    return between, within, sum(share for _, share in shares) ** 2 / spread

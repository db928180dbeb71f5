"""What looks wrong in a run's curves. docs/report.md states the rules."""

import math
from collections.abc import Iterator
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from .curves import Curve

_STRETCHES, _FEWEST_POINTS, _FEWEST_EVALUATIONS = 10, 3, 3
_STANDARD_ERRORS = 4  # more than is usual, since the best of several stretches is compared
_COLLAPSED_SHARE, _TRUNCATION_GROWTH, _FOLLOWING_SHARE = 0.25, 0.1, 0.1


class Finding(NamedTuple):
    """A sign of trouble, and the metrics whose curves show it."""

    title: str
    text: str
    metrics: tuple[str, ...]


class _Stretch(NamedTuple):
    mean: float
    first: int
    last: int

    def __str__(self) -> str:
        return f"{self.mean:.3g} (steps {self.first} to {self.last})"


def find_trouble(curves: dict[str, Curve]) -> list[Finding]:
    return [
        *_collapsing_entropy(curves.get("entropy", [])),
        *_growing_truncation(curves.get("truncated_share", [])),
        *_evaluation_left_behind(curves, "reward", 1),
        *_evaluation_left_behind(curves, "loss", -1),
    ]


def _collapsing_entropy(curve: Curve) -> Iterator[Finding]:
    stretches, noise = _stretches(curve)
    if not stretches:
        return
    first, last = stretches[0], stretches[-1]
    if last.mean < _COLLAPSED_SHARE * first.mean and first.mean - last.mean > noise:
        yield Finding(
            "Entropy is collapsing",
            f"It fell from {first} to {last}. The model explores far less. Unless the "
            "task is solved, lower trainer.lr, or add a KL term or an entropy bonus.",
            ("entropy",),
        )


def _growing_truncation(curve: Curve) -> Iterator[Finding]:
    stretches, noise = _stretches(curve)
    if not stretches:
        return
    lowest, last = min(stretches), stretches[-1]
    if last.mean - lowest.mean > max(_TRUNCATION_GROWTH, noise):
        yield Finding(
            "Truncation is growing",
            f"The share of completions that were cut off rose from {lowest} to {last}. Read "
            "some: if they do not just repeat themselves, raise the limit that cuts them.",
            ("truncated_share",),
        )


def _evaluation_left_behind(curves: dict[str, Curve], name: str, sign: int) -> Iterator[Finding]:
    """`sign` is 1 for a metric that should rise, and -1 for one that should fall."""
    evaluations = curves.get(f"eval_{name}", [])
    # The second half is looked at apart, since an evaluation often gains at first and then stalls.
    for start in (0, len(evaluations) // 2):
        if len(held_out := evaluations[start:]) < _FEWEST_EVALUATIONS:
            return
        first, last = held_out[0][0], held_out[-1][0]
        stretches, noise = _stretches([p for p in curves.get(name, []) if first <= p[0] <= last])
        if not stretches:
            return
        count = max(1, len(held_out) // 4)
        before, after = (fmean(v for _, v in end) for end in (held_out[:count], held_out[-count:]))
        gain = sign * (stretches[-1].mean - stretches[0].mean)
        # An evaluation that got to the top first has nothing left to gain.
        is_ahead = start > 0 and sign * (after - stretches[-1].mean) >= 0
        if gain > noise and sign * (after - before) < _FOLLOWING_SHARE * gain and not is_ahead:
            yield Finding(
                f"The {name} {'rises' if sign > 0 else 'falls'}, but the evaluation's does not",
                f"{name} went from {stretches[0]} to {stretches[-1]}, and eval_{name} from "
                f"{before:.3g} to {after:.3g}. The model may be learning what holds only for the "
                "training data.",
                (name, f"eval_{name}"),
            )
            return


def _stretches(curve: Curve) -> tuple[list[_Stretch], float]:
    """Cut a curve into equal stretches, or none if it is too short to have a trend.

    The second result is by how much two of their means may differ through noise alone.
    """
    if (count := min(_STRETCHES, len(curve) // _FEWEST_POINTS)) < 3:
        return [], math.inf
    edges = [len(curve) * number // count for number in range(count + 1)]
    parts = [curve[start:end] for start, end in pairwise(edges)]
    stretches = [_Stretch(fmean(v for _, v in part), part[0][0], part[-1][0]) for part in parts]
    # The differences of neighbours hold twice a point's variance, and hardly any of the trend.
    jitter = math.hypot(*(b - a for (_, a), (_, b) in pairwise(curve))) / math.sqrt(len(curve) - 1)
    return stretches, _STANDARD_ERRORS * jitter / math.sqrt(len(parts[0]))

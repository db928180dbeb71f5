"""A run's metrics as curves, each with a bounded number of points."""

import math
from collections import defaultdict
from statistics import fmean

from ..feed import is_finite
from ..log import Record

MOST_POINTS = 2000
Curve = list[tuple[int, float]]
"""Pairs of a step and a value, in the order of the steps."""


def curves_of(rows: list[Record]) -> dict[str, Curve]:
    curves = defaultdict[str, Curve](list)
    for row in rows:
        for name, value in row.items():
            if name not in ("step", "attempt", "time") and is_finite(value):
                curves[name].append((row["step"], value))
    return dict(curves)


def drawable(name: str, curve: Curve) -> Record:
    """The curve as the page takes it. In a long one, each point is the mean of `span` points."""
    span = math.ceil(len(curve) / MOST_POINTS)
    parts = (curve[start : start + span] for start in range(0, len(curve), span))
    points = [(part[-1][0], float(f"{fmean(v for _, v in part):.6g}")) for part in parts]
    return {"name": name, "span": span, "points": points, "last": curve[-1][1]}

"""Each group's difference from the baseline, over the prompts that both have."""

from collections.abc import Mapping, Sequence

import numpy as np

from ..log import Record
from .interval import half_width

LEVEL = 0.95
"""The chance that all of a comparison's intervals hold at once."""
SeedRewards = Sequence[Mapping[str, float]]
"""For each of a group's runs, its reward by prompt."""


def differences(
    groups: Mapping[int, SeedRewards], baseline: int, sets: Mapping[str, set[str]]
) -> dict[int, list[Record]]:
    """For each other group, its difference over all shared prompts, and then over each set's.

    A group that shares no prompt with the baseline gets an empty list.
    """
    parts: dict[int, dict[str | None, list[str]]] = {}
    for number in groups.keys() - {baseline}:
        shared = set.intersection(*map(set, (*groups[baseline], *groups[number])))
        of_sets = {name: sorted(shared & each) for name, each in sets.items() if shared & each}
        parts[number] = {None: sorted(shared)} if shared else {}
        if len(of_sets) > 1:
            parts[number].update(of_sets.items())
    # Bonferroni's correction, since every interval is another chance of a false claim.
    level = 1 - (1 - LEVEL) / max(1, sum(map(len, parts.values())))
    return {
        number: [
            {"against": baseline, "eval_set": name}
            | _difference(groups[baseline], groups[number], prompts, level)
            for name, prompts in parts[number].items()
        ]
        for number in sorted(parts)
    }


def _difference(base: SeedRewards, other: SeedRewards, prompts: list[str], level: float) -> Record:
    first, second = (np.array([[run[p] for p in prompts] for run in g]) for g in (base, other))
    mean, half = float(second.mean() - first.mean()), half_width(first, second, level)
    return {
        "mean": mean,
        "low": None if half is None else mean - half,
        "high": None if half is None else mean + half,
        "level": level,
        "differs": half is not None and abs(mean) > half,
        "prompts": len(prompts),
        "seeds": [len(base), len(other)],
        "covers_seeds": len(base) > 1 or len(other) > 1,
    }

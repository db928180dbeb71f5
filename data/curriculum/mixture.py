"""Taking turns between data sets, so that each gets its share of any stretch of tickets.

Each ticket passes down the list of sets. A set earns its weight as credit, and takes the ticket
once its credit equals the weights of itself and of all later sets. No chance is involved.
"""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

_RESOLUTION = 1 << 32


class Credit(NamedTuple):
    """The part of a ticket that a set has earned and not yet had."""

    earned: int = 0
    needed: int = 1


def whole(weights: Sequence[float]) -> list[int]:
    """Return large integers in exactly the same proportions, so that credits never drift."""
    exact = [Fraction(weight) for weight in weights]
    scale = _RESOLUTION * math.lcm(*(weight.denominator for weight in exact))
    return [int(weight * scale) for weight in exact]


def choose(weights: list[int], credits: tuple[Credit, ...]) -> tuple[int, tuple[Credit, ...]]:
    """Return the index of the set that takes the next ticket, and the credits after it."""
    needed, after = sum(weights), []
    for index, (weight, credit) in enumerate(zip(weights, credits, strict=True)):
        earned = credit.earned * needed // credit.needed + weight  # the weights may have changed
        after.append(Credit(earned % needed, needed))
        if earned >= needed:
            return index, (*after, *credits[index + 1 :])
        needed -= weight
    raise AssertionError("the last set with a weight takes every ticket")


def after(tickets: int, weights: list[int]) -> Iterator[tuple[int, Credit]]:
    """Yield how many of the first tickets each set takes at constant weights, and its credit."""
    needed = sum(weights)
    for weight in weights:
        taken, earned = divmod(tickets * weight, needed)
        yield taken, Credit(earned, needed)
        tickets, needed = tickets - taken, needed - weight

"""The order of training rows, as a pure function of the seed and a ticket's number.

Any process can so find a ticket's row without a table, and a resume needs only the next number.
"""

from collections.abc import Sequence
from fractions import Fraction

import xxhash

_ROUNDS = 6


def row_in_mixture(ticket: int, parts: Sequence[tuple[int, float]], seed: int) -> int:
    """Return the index of the row that a ticket stands for.

    `parts` gives the row count and the weight of consecutive ranges of the rows. Each range gets
    its share of any stretch of tickets, and goes through its epochs independently of the others.
    """
    first, left = 0, sum(Fraction(weight) for _, weight in parts)
    for place, (rows, weight) in enumerate(parts):
        share = Fraction(weight) / left
        before = int(ticket * share)
        if int((ticket + 1) * share) > before:
            return first + row_of(before, rows, derive_seed(seed, place) if place else seed)
        ticket, first, left = ticket - before, first + rows, left - Fraction(weight)
    raise AssertionError("the last part takes every ticket")


def row_of(ticket: int, rows: int, seed: int) -> int:
    """Return the ticket's row among `rows`. Each epoch visits every row once, in a new order.

    A Feistel network permutes a range whose size is a power of four. Applying it again until the
    result is below `rows` (cycle walking) keeps the mapping one to one.
    """
    epoch, position = divmod(ticket, rows)
    key, bits = derive_seed("order", seed, epoch), max(3, (rows.bit_length() + 1) // 2)
    while True:
        left, right = divmod(position, 1 << bits)
        for turn in range(_ROUNDS):
            mixed = xxhash.xxh3_64_intdigest(f"{turn} {right}".encode(), key)
            left, right = right, (left + mixed) % (1 << bits)
        if (position := left << bits | right) < rows:
            return position


def derive_seed(*parts: object) -> int:
    """Return a 62-bit seed that depends only on `parts`, and is the same in every process."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode()) >> 2

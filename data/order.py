"""Shuffling as a pure function of a seed, so that it needs no table of the rows."""

import xxhash

_ROUNDS = 6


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

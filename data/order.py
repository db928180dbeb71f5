"""The stream of prompts: a pure function of the seed and a ticket's number."""

from functools import lru_cache

import numpy as np
import xxhash


def row_of(ticket: int, rows: int, seed: int) -> int:
    """Each epoch visits every row once, in an order of its own."""
    epoch, position = divmod(ticket, rows)
    return int(_permutation(rows, seed, epoch)[position])


def derive_seed(*parts: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(parts).encode()) >> 2


@lru_cache(maxsize=2)
def _permutation(rows: int, seed: int, epoch: int) -> np.ndarray:
    # Unlike NumPy's shuffles, a bit generator's raw output is the same in every release.
    keys = np.random.PCG64(derive_seed("order", seed, epoch)).random_raw(rows)
    return np.argsort(keys, kind="stable")

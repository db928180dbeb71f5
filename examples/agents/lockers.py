"""A tool without which no question can be answered: each locker's content is a hash."""

from hashlib import sha256

THINGS = [
    "apple",
    "book",
    "coat",
    "drum",
    "fork",
    "glove",
    "hat",
    "key",
    "lamp",
    "map",
    "pen",
    "rope",
]


def locker(number: int) -> str:
    """Look into a locker."""
    return THINGS[sha256(str(number).encode()).digest()[0] % len(THINGS)]

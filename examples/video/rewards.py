"""Whether the square in a video moves the way that its prompt asks for."""

import numpy as np
from PIL.Image import Image

DIRECTIONS = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
DISTANCE = 4
"""How many pixels a square should travel."""


def centre(frame: Image) -> np.ndarray:
    """The row and the column of the middle of what is bright, or NaN if nothing is."""
    bright = np.argwhere(np.asarray(frame.convert("L")) > 127)
    return bright.mean(0) if len(bright) else np.full(2, np.nan)


def moves(videos: list[list[Image]], direction: list[str]) -> list[float]:
    """1 if the square ends within half the distance of where it should."""
    travelled = np.array([centre(frames[-1]) - centre(frames[0]) for frames in videos])
    asked = DISTANCE * np.array([DIRECTIONS[name] for name in direction])
    return (np.linalg.norm(travelled - asked, axis=1) < DISTANCE / 2).astype(float).tolist()

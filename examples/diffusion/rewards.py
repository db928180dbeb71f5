"""Whether an image shows the square that its prompt asks for."""

import numpy as np
from PIL.Image import Image

SIDE = 8
COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255), "white": (255, 255, 255)}
PLACES = ("top left", "top right", "bottom left", "bottom right")


def quadrant(pixels: np.ndarray, place: str) -> np.ndarray:
    row, column = (SIDE // 2 * part for part in divmod(PLACES.index(place), 2))
    return pixels[row : row + SIDE // 2, column : column + SIDE // 2]


def read_square(image: Image) -> tuple[str, str]:
    """The colour and the place of the brightest quadrant."""
    means = {place: quadrant(np.asarray(image), place).mean((0, 1)) for place in PLACES}
    place = max(PLACES, key=lambda place: means[place].max())
    return min(COLOURS, key=lambda name: np.square(means[place] - COLOURS[name]).sum()), place


def correct(images: list[Image], colour: list[str], place: list[str]) -> list[float]:
    asked = zip(images, colour, place, strict=True)
    return [float(read_square(image) == tuple(square)) for image, *square in asked]

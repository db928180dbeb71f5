"""A vision-language model's input embeddings, for token ids among which images' features stand."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .images import Picture
from .vision import Vision, decode_features


def embed(
    model: Any, vision: Vision, rows: Sequence[tuple[np.ndarray, Sequence[Picture]]]
) -> torch.Tensor:
    """The embeddings (N, hidden) of all rows' ids, joined. A row comes with the images it numbers.

    Each image goes through the tower once, however often it is shown. The tower runs exactly once,
    with images or without, so that ranks stay in step.
    """
    ids = np.concatenate([row_ids for row_ids, _ in rows]).astype(np.int64)
    numbers: dict[Picture, int] = {}  # of the distinct images in all rows
    images, features = [], []
    for row_ids, pictures in rows:
        image, feature = decode_features(row_ids[row_ids < 0])
        used, places = np.unique(image, return_inverse=True)
        renumbered = [numbers.setdefault(pictures[index], len(numbers)) for index in used]
        images.append(np.array(renumbered, int)[places])
        features.append(feature)
    pixels = [vision.pixels(picture) for picture in numbers] or [vision.blank()]
    tiles_KFD = vision.family.image_features(model, _joined(pixels, model))
    first_tiles = np.cumsum([0, *(len(image["pixel_values"]) for image in pixels)])
    chosen = first_tiles[np.concatenate(images)] * tiles_KFD.shape[1] + np.concatenate(features)
    tokens_N, places_M, chosen_M = (
        torch.from_numpy(array).to(tiles_KFD.device)
        for array in (ids.clip(0), np.flatnonzero(ids < 0), chosen)
    )
    text_ND = model.get_input_embeddings()(tokens_N)
    shown_MD = tiles_KFD.flatten(0, 1).index_select(0, chosen_M).to(text_ND.dtype)
    return text_ND.index_copy(0, places_M, shown_MD)


def _joined(pixels: list[dict[str, np.ndarray]], model: Any) -> dict[str, torch.Tensor]:
    joined = {
        name: torch.from_numpy(np.concatenate([image[name] for image in pixels])).to(model.device)
        for name in pixels[0]
    }
    return joined | {"pixel_values": joined["pixel_values"].to(model.dtype)}

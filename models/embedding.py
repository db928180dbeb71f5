"""A model's class, and its input embeddings where some ids stand for images' features."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
)

from .files import VISION_FAMILIES
from .images import Picture
from .vision import Vision, decode_features


def auto_class(model_config: Any, scores: bool = False) -> Any:
    if scores:
        return AutoModelForSequenceClassification
    is_visual = model_config.model_type in VISION_FAMILIES
    return AutoModelForImageTextToText if is_visual else AutoModelForCausalLM


def text_part(model: Any) -> Any:
    """The layers between the embeddings and the head."""
    return model.get_decoder() if model.config.model_type in VISION_FAMILIES else model.base_model


def embed(
    model: Any, vision: Vision, rows: Sequence[tuple[np.ndarray, Sequence[Picture]]]
) -> torch.Tensor:
    """Of all rows' ids, joined. Each image goes through the tower once, however often it is shown.

    The tower runs exactly once, with images or without, so that ranks stay in step.
    """
    ids = np.concatenate([own for own, _ in rows]).astype(np.int64)
    numbers: dict[Picture, int] = {}
    images, features = [], []
    for own, pictures in rows:
        image, feature = decode_features(own[own < 0])
        used, places = np.unique(image, return_inverse=True)
        images += [
            np.array([numbers.setdefault(pictures[i], len(numbers)) for i in used], int)[places]
        ]
        features.append(feature)
    pixels = [vision.pixels(picture) for picture in numbers] or [vision.blank()]
    tiles_KFD = _run_tower(model, pixels)
    first_tiles = np.cumsum([0, *(len(each["pixel_values"]) for each in pixels)])
    chosen = first_tiles[np.concatenate(images)] * tiles_KFD.shape[1] + np.concatenate(features)
    tokens, places_M, chosen_M = (
        torch.from_numpy(each).to(tiles_KFD.device)
        for each in (ids.clip(0), np.flatnonzero(ids < 0), chosen)
    )
    text_ND = model.get_input_embeddings()(tokens)
    shown_MD = tiles_KFD.flatten(0, 1).index_select(0, chosen_M).to(text_ND.dtype)
    return text_ND.index_copy(0, places_M, shown_MD)


def _run_tower(model: Any, pixels: list[dict[str, np.ndarray]]) -> torch.Tensor:
    joined = {
        name: torch.from_numpy(np.concatenate([each[name] for each in pixels])).to(model.device)
        for name in pixels[0]
    }
    joined["pixel_values"] = joined["pixel_values"].to(model.dtype)
    if model.config.model_type == "llava":
        return torch.stack(model.get_image_features(**joined).pooler_output)
    return model.get_image_features(**{n: t[None] for n, t in joined.items()}).pooler_output

"""`score` for a diffusion model: files of images or videos, as pixels for the rewards."""

import io
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageSequence

from ...config.errors import BadInput, suggest
from ...config.schema import Config
from ...data.columns import spelling
from ...models.diffusion import Canvas
from ...models.diffusion.media import Opening, fitted
from ...models.images import as_picture
from ...models.vision.video import as_video
from ...rewards.batch import Batch
from ...tracking.history import is_joined
from ..login_node import log
from .saved import SavedFile


def saved_pixels(config: Config, file: SavedFile) -> Iterator[Batch]:
    """Neighbours with the same row and size are one batch, of at most a group."""
    if file.is_logged:
        log.warning("a run keeps compressed previews, so their scores may differ from the run's")
    take = partial(_take_pixels, config, file.path.absolute().parent)
    number, samples = 0, file.samples(config, take)
    for (row, _), same in groupby(samples, lambda sample: (sample[0], sample[1].shape)):
        while group := [pixels for _, pixels in islice(same, config.samples_per_prompt)]:
            yield Batch(replace(row, number=number), pixels=np.stack(group))
            number += len(group)


def _take_pixels(config: Config, folder: Path, stored: dict[str, Any]) -> np.ndarray:
    kind = config.medium.removesuffix("s")
    given = config.data.image_key if kind == "image" else config.data.video_key
    names = ["images"] if is_joined(stored) else [given] if given else [kind, f"{kind}s"]
    if not (name := next(filter(None, (spelling(stored, each) for each in names)), None)):
        raise BadInput(f"no column {names[0]!r}. {suggest(names[0], stored)}")
    if isinstance(value := stored.pop(name), list) and len(value) == 1:
        (value,) = value
    frames = (
        [as_picture(value, folder).open()] if kind == "image" else _frames(config, value, folder)
    )
    pixels = np.stack([np.asarray(frame) for frame in frames])
    return pixels[0] if kind == "image" else pixels


def _frames(config: Config, value: Any, folder: Path) -> list[Image.Image]:
    """A preview is taken as it is, and any other video as SFT would take it."""
    if isinstance(value, str) and value.endswith(".webp"):
        (picture := as_picture(value, folder)).open()  # which says if it is damaged
        with Image.open(io.BytesIO(picture.content)) as file:
            return [frame.convert("RGB") for frame in ImageSequence.Iterator(file)]
    canvas = Canvas.of(config.diffusion)
    return fitted(Opening(canvas, config.data.video_args).sample(as_video(value, folder)), canvas)

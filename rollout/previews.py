"""Samples that are pixels, as people see them: a JPEG of an image, and a moving WebP of a video."""

import io
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from ..config.limits import PREVIEW_BYTES, PREVIEW_FRAMES
from ..data.group import Failures
from ..models.images import Picture
from ..rewards.batch import Batch
from ..rewards.pool import Scores

_VIDEO_SIDE = 384
_FRAMES_PER_SECOND = 16  # that of Wan and of Cosmos


@dataclass(frozen=True)
class PreviewedGroup:
    """The `ScoredGroup` of a policy whose samples are pixels."""

    row: int
    records: list[dict[str, Any]]
    previews: list[Picture]
    failures: Failures

    @classmethod
    def of(cls, row: int, batch: Batch, scores: Scores) -> "PreviewedGroup":
        pictures = [preview(batch, place) for place in range(batch.size)]
        records = [
            {"completion": "", "images": [picture.name], **scores.of(place)}
            for place, picture in enumerate(pictures)
        ]
        return cls(row, records, pictures, scores.failures)


def preview(batch: Batch, place: int) -> Picture:
    """A sample in at most `PREVIEW_BYTES`. A video loses frames, but keeps its length in time."""
    assert batch.pixels is not None
    frames = batch.frames(place, PREVIEW_FRAMES)
    if batch.medium == "videos":
        return _moving(frames, batch.pixels.shape[1] / _FRAMES_PER_SECOND)
    return _encoded(frames, max(frames[0].size), format="JPEG", quality=90, subsampling=0)


def film_preview(frames: np.ndarray, seconds: float) -> Picture:
    """The same of an episode's frames [T, H, W, 3], slowed down if they would only flicker."""
    return _moving([*map(Image.fromarray, frames)], max(seconds, len(frames) / _FRAMES_PER_SECOND))


def _moving(frames: list[Image.Image], seconds: float) -> Picture:
    options: dict[str, Any] = {"format": "WEBP", "quality": 70, "method": 2, "save_all": True}
    # With key frames only, the encoder does not try each frame in two ways.
    options |= {"append_images": frames[1:], "kmax": 1}
    options["duration"] = round(1000 * seconds / len(frames))
    return _encoded(frames, min(max(frames[0].size), _VIDEO_SIDE), **options)


def _encoded(frames: list[Image.Image], side: int, **options: Any) -> Picture:
    while True:
        for frame in frames:
            frame.thumbnail((side, side))
        frames[0].save(content := io.BytesIO(), **options)
        if content.tell() <= PREVIEW_BYTES:
            return Picture(content.getvalue())
        side = side * 3 // 4

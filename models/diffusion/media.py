"""What a row shows a generator: an image or a video to learn, and the frame that a video opens on.

A prepared row has at most one image and one video. Where a run makes videos, the image is the first
frame. All are scaled to cover the canvas, and cropped to its middle.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from ...config.errors import BadInput
from ..images import Picture
from ..vision.preprocessor import Settings, Size
from ..vision.video import Video, VideoSource, check_settings
from .base import Canvas

_RESAMPLE = Image.Resampling.LANCZOS


class Caption(NamedTuple):
    """All that a generator is told of a sample."""

    text: str
    first_frame: Picture | None = None

    @classmethod
    def of(cls, text: Any, pictures: Iterable[Picture], frames: int) -> "Caption":
        """From a prepared row's prompt and pictures, in a run that makes so many `frames`."""
        images = (each for each in pictures if frames > 1 and not each.is_video)
        return cls(str(text), next(images, None))


def to_learn(pictures: Iterable[Picture]) -> Picture:
    """Of a row that was prepared for SFT: its video, or else its image."""
    return max(pictures, key=lambda each: each.is_video)


def fitted(picture: Picture, canvas: Canvas) -> list[Image.Image]:
    """An image, or each frame of a video, at the canvas's size."""
    frames = Video.of(picture).frames if picture.is_video else [picture]
    size = canvas.width, canvas.height
    return [ImageOps.fit(frame.open(), size, _RESAMPLE) for frame in frames]


@dataclass(frozen=True)
class Opening:
    """The `FrameChoice` that takes as many frames from a video's start as the canvas has."""

    canvas: Canvas
    settings: Settings
    """`data.video_args`, of which only `fps` applies."""
    resample = _RESAMPLE

    def __post_init__(self) -> None:
        check_settings(self.settings, ["fps"], "data.video_args")

    def sample(self, source: VideoSource) -> Picture:
        check_settings(dict(source.settings), ["fps"], "a video for a diffusion model")
        settings = {"fps": None, "num_frames": None, "max_frames": self.canvas.frames}
        picture = source.sample(self, settings | self.settings)
        if isinstance(source.content, tuple):  # a list that is too short was not chosen from
            self.choose_frames(len(source.content), 1, {"fps": None})
        return picture

    def choose_frames(self, total: int, rate: float, settings: Settings) -> np.ndarray:
        stride = rate / (settings["fps"] or rate)
        indices = (stride * np.arange(self.canvas.frames)).round().astype(int)
        if indices[-1] >= total:
            raise BadInput(
                f"the video has {total} frames, and diffusion.frames={self.canvas.frames} needs "
                f"{indices[-1] + 1} of them"
            )
        return indices

    def frame_size(self, size: Size, count: int, settings: Settings) -> Size:
        scale = max(self.canvas.width / size[0], self.canvas.height / size[1])
        return round(size[0] * scale), round(size[1] * scale)

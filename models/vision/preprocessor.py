"""The half of a family that sees which needs no torch: from a picture to its text and its pixels.

A *feature* is one vector of the tower that takes the place of a token. A *picture* is an image or a
video.
"""

from abc import ABC, abstractmethod
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

if TYPE_CHECKING:
    from .video import Video

Pixels = dict[str, np.ndarray]
"""The tower's inputs for one picture."""
Settings = dict[str, Any]
Size = tuple[int, int]
"""Width and height, as in Pillow."""


class Preprocessor(ABC):
    """Turns an image into text and pixels, as the model's processor does, but without torch.

    `images` is transformers' image processor for Pillow, and `stored` has the settings of the
    whole processor.
    """

    image_token: str
    """What the chat template writes for an image."""
    feature_token: str
    """What stands for each feature in the texts that the methods return."""

    def __init__(self, images: Any, tokenizer: Any, stored: Settings) -> None:
        self.images, self.tokenizer = images, tokenizer

    @classmethod
    def images_class(cls, stored: Settings) -> Any:
        """The class of `images`. It resizes with Pillow, since some nodes lack torchvision."""
        kind = stored["image_processor_type"].partition("ImageProcessor")[0]
        return pillow_processor(kind.lower(), kind)

    @abstractmethod
    def image(self, image: Any) -> tuple[str, Pixels]:
        """The text that replaces the `image_token` of a PIL image, and its pixels."""

    def image_text(self, image: Any) -> str:
        """Override this if the text can be had without the pixels."""
        return self.image(image)[0]

    def blank(self) -> Pixels:
        """Few pixels, for a rank that must run the tower and has no picture."""
        from PIL import Image

        return self.image(Image.new("RGB", (64, 64), "white"))[1]

    def coordinates(self, pixels: Pixels, config: Any) -> np.ndarray | None:
        """Where a picture's features are, unless they take one position each, as tokens do.

        A feature's row has its offset along each axis, and then how far it moves the position
        that the offsets of all later features and tokens count from. `config` is the model's.
        """
        return None

    def for_vllm(self, pixels: Pixels) -> Pixels:
        """The pixels as vLLM's processor names them. They may be of several equal images."""
        return pixels


class VideoPreprocessor(Preprocessor):
    """The same for videos, where transformers' own processors need torchvision."""

    video_token: str
    video_defaults: ClassVar[Settings]
    """Those of its video processor, for each setting that is followed here."""

    @property
    def resample(self) -> int:
        """Pillow's filter for resizing a frame."""
        return self.images.resample

    @abstractmethod
    def choose_frames(self, total: int, rate: float, settings: Settings) -> np.ndarray:
        """The indices of the frames to show, of `total` that come at `rate` a second."""

    @abstractmethod
    def frame_size(self, size: Size, count: int, settings: Settings) -> Size:
        """The size at which `count` frames of this size are shown."""

    @abstractmethod
    def video_text(self, video: "Video") -> str:
        """The text that replaces the `video_token`."""

    @abstractmethod
    def video_pixels(self, video: "Video", settings: Settings) -> Pixels: ...


def pillow_processor(module: str, kind: str) -> Any:
    """From its own module, since transformers' index may ask for torchvision needlessly."""
    found = import_module(f"transformers.models.{module}.image_processing_pil_{module}")
    return getattr(found, f"{kind}ImageProcessorPil")

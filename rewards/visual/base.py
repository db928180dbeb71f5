"""What the rewards share that look at one image at a time."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import islice
from statistics import fmean
from typing import TYPE_CHECKING

from ...config.errors import BadInput
from ...data.store import Row
from ..batch import Batch, Builtin, Result

if TYPE_CHECKING:
    from PIL.Image import Image

Verdict = dict[str, float]
"""An image's `score`, and whatever else is worth logging."""


@dataclass(kw_only=True)
class ImageReward(Builtin):
    """Scores images. A video gets the mean over a few of its `frames`, which ignores motion."""

    frames: int = 8
    media = ("images", "videos")
    dedicated_processes = 1
    images_a_pass = 32

    def __post_init__(self) -> None:
        if self.frames < 1:
            raise BadInput("frames must be at least 1")

    def look(self, images: "list[Image]", rows: list[Row]) -> list[Verdict]:
        """Judge each image against the row from which it was made."""
        raise NotImplementedError

    def __call__(self, batch: Batch) -> Result:
        return self.together([batch])[0]

    def together(self, batches: list[Batch]) -> list[Result]:
        samples = [(batch, place) for batch in batches for place in range(batch.size)]
        frames = (
            (index, frame, batch.row)
            for index, (batch, place) in enumerate(samples)
            for frame in batch.frames(place, self.frames)
        )
        verdicts = defaultdict[int, list[Verdict]](list)
        while some := list(islice(frames, self.images_a_pass)):
            indices, images, rows = zip(*some, strict=True)
            for index, verdict in zip(indices, self.look([*images], [*rows]), strict=True):
                verdicts[index].append(verdict)

        def mean(index: int) -> Verdict:
            return {key: fmean(each[key] for each in verdicts[index]) for key in verdicts[index][0]}

        return Result.per_completion(len(samples), mean).split(batches)

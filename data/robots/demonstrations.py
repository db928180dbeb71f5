"""A run's own copy of its LeRobot data sets, from which SFT reads frames on demand.

A data set is a *recording* in the folder of prepared rows. `NAME.json` lists its episodes,
`NAME.npy` has a record for each frame, `NAME.images` holds the images that were in its tables, and
`NAME.N.mp4` are its videos as they came. No video is decoded before a step needs its frame.
"""

import io
import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from ...config.errors import BadInput
from ...protocol import files
from .footage import Footage
from .rows import Frame

_MOST_THREADS = 8


class Demonstration(NamedTuple):
    """What was seen at one frame, and what was done from then on."""

    observation: dict[str, np.ndarray]
    instruction: str
    actions: np.ndarray
    """[chunk, A]. After the episode's end, its last action is repeated."""
    is_padding: np.ndarray
    """[chunk], which is true for those repeats."""


@dataclass(frozen=True)
class Recording:
    """The content of `NAME.json`. JSON's keys are text, so the numbers among them are too."""

    fps: float
    vectors: list[str]
    """The observation's, which are fields of a frame's record, as are `action`, `timestamp` and
    `task_index`."""
    images: list[str]
    """The cameras for which a record has the offset and the size of a file in `NAME.images`."""
    instructions: dict[str, str]
    """By `task_index`."""
    spans: dict[str, list[int]]
    """Each episode's first record, and the one after its last."""
    videos: dict[str, dict[str, tuple[str, float]]]
    """By camera and episode, the file and the time in it at which the episode begins."""

    def write(self, folder: Path, name: str, records: np.ndarray) -> None:
        (folder / f"{name}.json").write_text(json.dumps(vars(self)))
        np.save(folder / f"{name}.npy", records)


class Demonstrations:
    """Reads the frames of a folder of prepared rows."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._footage = folder, Footage()
        self._loaded: dict[str, tuple[Recording, np.ndarray]] = {}

    def read(self, frames: Sequence[Frame], chunk: int) -> list[Demonstration]:
        """Each has the features that the policy reads, under the data set's keys."""
        for name in {frame.recording for frame in frames} - self._loaded.keys():
            recording = files.read_required(self._folder / f"{name}.json", Recording)
            self._loaded[name] = recording, np.load(self._folder / f"{name}.npy", mmap_mode="r")
        recordings = (self._loaded[frame.recording][0] for frame in frames)
        if not any(each.videos or each.images for each in recordings):
            return [self._read(frame, chunk) for frame in frames]
        with ThreadPoolExecutor(min(_MOST_THREADS, len(os.sched_getaffinity(0)))) as pool:
            return list(pool.map(lambda frame: self._read(frame, chunk), frames))

    def close(self) -> None:
        self._footage.close()

    def _read(self, frame: Frame, chunk: int) -> Demonstration:
        recording, records = self._loaded[frame.recording]
        first, end = recording.spans[episode := str(frame.episode)]
        places = first + frame.frame + np.arange(chunk)
        record = records[places[0]]
        observation = {key: np.array(record[key]) for key in recording.vectors}
        try:
            for key in recording.images:
                observation[key] = self._image(frame, *map(int, record[key]))
            for key, episodes in recording.videos.items():
                file, start = episodes[episode]
                seconds = start + float(record["timestamp"])
                observation[key] = self._footage.frame(self._folder / file, seconds, recording.fps)
        except BadInput as error:
            raise files.Damaged(f"episode {episode}, frame {frame.frame}: {error}") from None
        actions = np.array(records["action"][np.minimum(places, end - 1)])
        instruction = recording.instructions[str(record["task_index"])]
        return Demonstration(observation, instruction, actions, places >= end)

    def _image(self, frame: Frame, offset: int, size: int) -> np.ndarray:
        with (self._folder / f"{frame.recording}.images").open("rb") as file:
            return decode_image(os.pread(file.fileno(), size, offset))


def decode_image(content: bytes) -> np.ndarray:
    try:
        with Image.open(io.BytesIO(content), formats=("PNG", "JPEG", "WEBP")) as image:
            return np.array(image.convert("RGB"))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        raise BadInput("the image is damaged, or is no PNG, JPEG or WebP") from None

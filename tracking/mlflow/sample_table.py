"""Tables of samples from all along a run, of bounded size however many the run keeps."""

import json
from itertools import islice
from pathlib import Path

from ...config.secrets import hide
from ...models.images import VIDEO_FORMAT
from ...protocol import files
from ...protocol.run.directory import Run
from .. import history
from ..log import Record
from ..previews import spacing
from ..report.gallery import Gallery
from .names import legal_text

IMAGE_FOLDER = "images"
_PER_STEP, _IMAGES = 8, 8
_MOST_CELL_CHARACTERS = 1 << 18
_COLUMNS = ("step", "row", "prompt", "completion", "reward")


class SampleTable:
    """Keeps a few samples of evenly spaced steps. The spacing doubles as the run grows."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._kept: dict[tuple[int, int], list[Record]] = {}
        """By attempt and step."""

    def update(self) -> bool:
        """Read the samples of the steps that are new to the table, and say whether it changed."""
        attempts = history.surviving_attempts(self._run)
        newest = max((row["step"] for row in history.newest(self._run, "loss", 1)), default=0)
        before, self._kept = self._kept, {}
        for step in [*range(1, newest, spacing(newest)), newest] if attempts else ():
            key = next(attempt.number for attempt, last in attempts if last >= step), step
            samples = islice(history.logged_samples(attempts, step, step), _PER_STEP)
            self._kept[key] = before.get(key) or list(samples)
        return self._kept != before

    def images(self) -> set[str]:
        """The names of the images that the table shows."""
        return {name for sample in self._samples() for name in _images(sample)}

    def to_json(self, secrets: list[str]) -> str:
        """The table in the format of MLflow's `log_table`, which itself can only append."""
        read_row = history.row_reader(self._run, history.surviving_attempts(self._run))
        data, samples = [], self._samples()
        width = min(_IMAGES, max((len(_images(each)) for each in samples), default=0))
        for sample in samples:
            row = read_row(sample["step"], sample["row"])
            whole = history.texts(sample | {"prompt": row.prompt})
            texts = [legal_text(hide(text, secrets), _MOST_CELL_CHARACTERS) for text in whole]
            cells = [*map(_image_cell, _images(sample)), *[None] * width][:width]
            data.append([sample["step"], row.number, *texts, sample["reward"], *cells])
        columns = [*_COLUMNS, *(f"image {number + 1}" for number in range(width))]
        place = columns.index("completion")
        if width and not any(each[place] for each in data):
            # The images are what the policy has made.
            columns.remove("completion")
            data = [each[:place] + each[place + 1 :] for each in data]
        return json.dumps({"columns": columns, "data": data})

    def _samples(self) -> list[Record]:
        return [sample for samples in self._kept.values() for sample in samples]


class GalleryTable:
    """The `Gallery`, in which a user follows each evaluation prompt through training."""

    def __init__(self, run: Run) -> None:
        self._run, self._gallery = run, Gallery([], [])
        self._sizes: list[tuple[Path, float, int]] = []

    def update(self) -> bool:
        """Read the logs again if they have changed, and say whether the table has."""
        logs = ((a.evaluation_samples, last) for a, last in history.surviving_attempts(self._run))
        sizes = [(path, last, path.stat().st_size) for path, last in logs if files.exists(path)]
        if sizes == self._sizes:
            return False
        before, self._gallery, self._sizes = self._gallery, Gallery.read(self._run).thinned(), sizes
        return self._gallery != before

    def images(self) -> set[str]:
        return set(self._gallery.images())

    def to_json(self, secrets: list[str]) -> str:
        data = [
            [each["row"], legal_text(hide(each["prompt"], secrets), _MOST_CELL_CHARACTERS)]
            + [sample and _image_cell(sample["images"][0]) for sample in each["samples"]]
            for each in self._gallery.prompts
        ]
        columns = ["row", "prompt", *(f"step {step}" for step in self._gallery.steps)]
        return json.dumps({"columns": columns, "data": data})


def _images(sample: Record) -> list[str]:
    """A cell cannot show a prompt's video, which is an archive of frames."""
    return [name for name in sample.get("images", ()) if not name.endswith(VIDEO_FORMAT)]


def _image_cell(name: str) -> dict[str, str]:
    path = f"{IMAGE_FOLDER}/{name}"
    return {"type": "image", "filepath": path, "compressed_filepath": path}

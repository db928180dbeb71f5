"""A table of samples from all along a run, of bounded size however many the run keeps."""

import json

from ...config.secrets import hide
from ...data.store import Rows
from ...protocol.run.directory import Run
from .. import history
from ..log import Record, Tail

IMAGE_FOLDER = "images"
_STEPS, _PER_STEP, _IMAGES = 50, 8, 8
_COLUMNS = ("step", "row", "prompt", "completion", "reward")


class SampleTable:
    """Keeps a few samples of evenly spaced steps. The spacing doubles as the run grows."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._tails: dict[tuple[int, float], Tail] = {}
        self._kept: dict[int, list[Record]] = {}
        self._stride = 1

    def update(self) -> bool:
        """Read what is new, and say whether there was any."""
        attempts = history.surviving_attempts(self._run)
        tails = {(attempt.number, last): Tail(attempt.samples) for attempt, last in attempts}
        if changed := tails.keys() != self._tails.keys():  # a restart may have rolled steps back
            self._tails, self._kept, self._stride = tails, {}, 1
        for (_, last), tail in self._tails.items():
            for record in tail.records():
                if record["step"] <= last:
                    self._add(record)
                    changed = True
        return changed

    def images(self) -> set[str]:
        """The names of the images that the table shows."""
        return {name for sample in self._samples() for name in sample.get("images", ())}

    def to_json(self, secrets: list[str]) -> str:
        """The table in the format of MLflow's `log_table`, which itself can only append."""
        rows, data, samples = Rows(self._run.data, "train"), [], self._samples()
        width = min(_IMAGES, max((len(each.get("images", ())) for each in samples), default=0))
        for sample in samples:
            row = rows[sample["row"]]
            texts = [hide(text, secrets) for text in history.texts(sample | {"prompt": row.prompt})]
            cells = [*map(_image_cell, sample.get("images", ())), *[None] * width][:width]
            data.append([sample["step"], row.number, *texts, sample["reward"], *cells])
        columns = [*_COLUMNS, *(f"image {number + 1}" for number in range(width))]
        return json.dumps({"columns": columns, "data": data})

    def _samples(self) -> list[Record]:
        return [sample for samples in self._kept.values() for sample in samples]

    def _add(self, record: Record) -> None:
        if (step := record["step"]) not in self._kept:
            while step > _STEPS * self._stride:
                self._stride *= 2
            self._kept = {s: kept for s, kept in self._kept.items() if (s - 1) % self._stride == 0}
        if len(samples := self._kept.setdefault(step, [])) < _PER_STEP:
            samples.append(record)


def _image_cell(name: str) -> dict[str, str]:
    path = f"{IMAGE_FOLDER}/{name}"
    return {"type": "image", "filepath": path, "compressed_filepath": path}

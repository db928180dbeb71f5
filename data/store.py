"""Prepared rows on disk, read by index so that no process holds the set, or even its index.

`rows.jsonl` has a line for each row, and `images` the content of all images. `train.index` and
`eval.index` list the start and end offsets of each split's rows.
"""

import json
import os
import struct
from array import array
from bisect import bisect
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import IO, Any, NamedTuple

from ..models.images import Picture, stored_name
from ..protocol import files
from .sequences import TrainingSequence

Prompt = str | list[dict[str, Any]]
_SPAN = struct.Struct("<QQ")
_IMAGE_FILES = "image-files.jsonl"


@dataclass
class Row:
    """One prepared row. Its fields are stored under these names, so they are part of the format."""

    prompt: Prompt
    """The prompt after the prompt template, and without the config's system prompt."""
    answer: Any = None
    """The reference answer. While an offline row is being prepared, it is the list of replies."""
    columns: dict[str, Any] = field(default_factory=dict)
    data_set: str = ""
    number: int = 0
    """The row's position among those that were read, counting any dropped or held out."""
    token_ids: list[int] = field(default_factory=list)
    is_thinking: bool = False
    """Whether the rendered prompt ends inside a thought, which the completion continues."""
    sequences: list[TrainingSequence] = field(default_factory=list)
    """What an offline method learns from. `sequences.whole` gives each with all its tokens."""
    images: dict[str, list[int]] = field(default_factory=dict)
    """The offset and size of each image in the file of images, by the image's name."""
    pictures: dict[str, Picture] = field(default_factory=dict)
    """The images' content by name. It is stored apart, and only `Rows.with_pictures` loads it."""
    system: str | None = None
    """The row's system prompt, which replaces the config's."""
    template_args: dict[str, Any] = field(default_factory=dict)
    """The row's variables for the chat template, among them its `tools`."""
    hashes: list[int] = field(default_factory=list)
    """An offline row's `identity`, since the columns that it follows from are not stored."""
    set_key: str = ""
    """Where its data set is in the config, for `Config.for_set`. It is not stored, since the row's
    place says it."""

    @property
    def data_source(self) -> str:
        """The column `data_source`, as in verl, or else the data set's name."""
        given = self.columns.get("data_source")
        return self.data_set if given in (None, "") else str(given)


def prompt_text(prompt: Prompt) -> str:
    """Return a prompt as plain text, without any chat template, for people and graders to read."""
    if isinstance(prompt, str):
        return prompt
    return "\n".join(f"{message['role']}: {_message_text(message)}" for message in prompt)


def _message_text(message: dict[str, Any]) -> str:
    content = message["content"]
    if not isinstance(content, str):
        content = "".join(
            p["text"] if "text" in p else f"[{p['type']} {stored_name(p)}]" for p in content
        )
    calls = (call.get("function") or call for call in message.get("tool_calls") or ())
    written = (f"{call.get('name')}({call.get('arguments')})" for call in calls)
    return " ".join(filter(None, [content, *written]))


class TrainingSet(NamedTuple):
    """Consecutive training rows that go through their epochs together."""

    id: str
    """It follows from the rows' columns, so it outlasts a change of name, place or template."""
    name: str
    rows: int


@dataclass
class Summary:
    """What preparation found out about the rows as a whole."""

    columns: list[str]
    """The names of the columns that any row has."""
    eval_sets: list[tuple[str, int]]
    """The name and row count of consecutive ranges of the evaluation rows."""
    data_sources: list[str]
    """The values of the column `data_source`, if there are several but few enough for a curve each.
    """
    data_sets: list[dict[str, Any]]
    """Each data set's counts and lengths, which `check` shows."""
    warnings: list[str]
    mixture: list[tuple[int, float]] = field(default_factory=list)
    """In format 1, the row count and weight of each training set, or of all as one."""

    def reports(self) -> list[dict[str, Any]]:
        """`data_sets`, each with an `id`. In format 1, its name stands in."""
        return [{"id": each["name"]} | each for each in self.data_sets]

    def evaluated(self) -> set[str]:
        """The ids of the sets that have rows in the evaluation."""
        return {
            each["id"] for each in self.reports() if each["split"] == "eval" or each["held_out"]
        }

    def training_sets(self, apart: bool) -> list[TrainingSet]:
        """Format 1 shuffles sets without weights as one, unless they are asked for `apart`."""
        sets, copies = [], Counter[str]()
        for each in (report for report in self.reports() if report["split"] == "train"):
            copies[key := each["id"]] += 1  # two sets may put the same rows in different ways
            sets.append(TrainingSet(f"{key}/{copies[key]}", each["name"], each["rows"]))
        if len(self.mixture) == 1 < len(sets) and not apart:
            return [TrainingSet("all", "all", self.mixture[0][0])]
        return sets

    def write(self, folder: Path) -> None:
        (folder / "summary.json").write_text(json.dumps(vars(self)))

    @classmethod
    def read(cls, folder: Path) -> "Summary":
        return files.read_required(folder / "summary.json", cls)


class Writer:
    """Appends rows to one file, and then writes each split as a list of positions in it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._ends = folder, array("Q", [0])
        self.file = (folder / "rows.jsonl").open("wb")
        self._images: dict[str, list[int]] = {}

    def __len__(self) -> int:
        return len(self._ends) - 1

    def add(self, row: Row) -> None:
        """Store the row, and those of its images that are new. This empties `row.pictures`."""
        for name in [name for name in row.pictures if name not in self._images]:
            with (self._folder / "images").open("ab") as file:
                self._images[name] = [file.tell(), file.write(row.pictures[name].content)]
            for source in row.pictures[name].files:
                with (self._folder / _IMAGE_FILES).open("a") as listing:
                    print(json.dumps(str(source)), file=listing)
        row.images, row.pictures = {name: self._images[name] for name in row.pictures}, {}
        line = json.dumps({name: value for name, value in vars(row).items() if name != "set_key"})
        self._ends.append(self._ends[-1] + self.file.write(line.encode() + b"\n"))

    def write_split(self, split: str, places: Iterable[int]) -> None:
        with (self._folder / f"{split}.index").open("wb") as file:
            file.writelines(_SPAN.pack(self._ends[i], self._ends[i + 1]) for i in places)


def image_files(folder: Path) -> Iterator[Path]:
    """Yield the files from which the prepared rows' images were read."""
    if (folder / _IMAGE_FILES).exists():
        with (folder / _IMAGE_FILES).open() as listing:
            yield from (Path(json.loads(line)) for line in listing)


class Rows:
    """The prepared rows of one split, as a sequence. A row has None in columns that only others
    have."""

    def __init__(self, folder: Path, split: str) -> None:
        self._folder, self._split, self._files = folder, split, list[IO[bytes]]()
        for name in (f"{split}.index", "rows.jsonl"):
            self._files.append((folder / name).open("rb"))
        self._count = os.fstat(self._files[0].fileno()).st_size // _SPAN.size
        self._size = os.fstat(self._files[1].fileno()).st_size

    @cached_property
    def summary(self) -> Summary:
        return Summary.read(self._folder)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Row:
        row = self.as_stored(index)
        folded = {name.casefold(): value for name, value in row.columns.items()}
        row.columns = {n: folded.get(n.casefold()) for n in self.summary.columns} | row.columns
        split = "train" if self._is_held_out(index) else self._split
        row.set_key = self._set_keys.get((split, row.data_set), "")
        return row

    def as_stored(self, index: int) -> Row:
        """Return the row without its `set_key`, and with its own columns only."""
        if not 0 <= index < self._count:
            raise IndexError(index)
        spans, rows = (file.fileno() for file in self._files[:2])
        start, end = _SPAN.unpack(os.pread(spans, _SPAN.size, index * _SPAN.size))
        try:
            if not start < end <= self._size:
                raise ValueError(f"there is no row from byte {start} to {end}")
            return Row(**json.loads(os.pread(rows, end - start, start)))
        except (ValueError, TypeError) as error:
            names = " or ".join(file.name for file in self._files[:2])
            raise files.Damaged(f"{names} is damaged: {error}") from None

    @cached_property
    def _set_keys(self) -> dict[tuple[str, str], str]:
        keys: dict[tuple[str, str], str] = {}
        for split in ("train", "eval"):
            names = (each["name"] for each in self.summary.data_sets if each["split"] == split)
            keys |= {(split, name): f"data.{split}.{i}" for i, name in enumerate(names)}
        return keys

    def _is_held_out(self, index: int) -> bool:
        """Whether it is a training set's row in the evaluation, where those come last."""
        return self._split == "eval" and index >= self._rows_of_eval_sets

    @cached_property
    def _rows_of_eval_sets(self) -> int:
        return sum(each["rows"] for each in self.summary.data_sets if each["split"] == "eval")

    def pictures(self, row: Row) -> list[Picture]:
        """Load the row's images, in the order of `row.images`."""
        if row.images and len(self._files) == 2:
            self._files.append((self._folder / "images").open("rb"))
        spans = row.images.values()
        return [Picture(os.pread(self._files[2].fileno(), size, start)) for start, size in spans]

    def with_pictures(self, index: int) -> Row:
        """Return the row at `index` with its images loaded."""
        row = self[index]
        row.pictures = dict(zip(row.images, self.pictures(row), strict=True))
        return row

    def curves(self, index: int, row: Row) -> list[str]:
        """Return the data sets and sources that the row counts towards in per-source metrics."""
        summary, names = self.summary, []
        if self._split == "eval" and len(summary.eval_sets) > 1:
            ends = accumulate(count for _, count in summary.eval_sets)
            names.append(summary.eval_sets[bisect(list(ends), index)][0])
        is_mixture = sum(each["split"] == "train" for each in summary.data_sets) > 1
        if is_mixture and self._split == "train":
            names.append(row.data_set)
        elif is_mixture and self._is_held_out(index):
            names.append(f"{summary.eval_sets[-1][0]}/{row.data_set}")
        if row.data_source in summary.data_sources and row.data_source not in names:
            names.append(row.data_source)
        return names

    def __del__(self) -> None:
        for file in self._files:
            file.close()

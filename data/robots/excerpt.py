"""Taking from a LeRobot data set what a policy reads, into the form of `demonstrations.py`."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ...config.errors import BadInput, suggest
from .demonstrations import Recording, decode_image
from .footage import Footage
from .lerobot import ACTION, LeRobotSet


class StoredEpisode(NamedTuple):
    number: int
    instructions: list[str]
    """Each frame's."""
    hash: int
    """Of its vectors and its instructions, so that a copy in another data set is known."""


class Excerpt:
    """`keys` are the observation's. With `tasks`, only episodes of those instructions are kept."""

    def __init__(self, source: LeRobotSet, keys: Sequence[str], tasks: Sequence[str] = ()) -> None:
        self._source, self._keys = source, keys
        self._vectors = [key for key in keys if key not in (*source.videos, *source.images)]
        self.columns = source.columns([*self._vectors, ACTION])
        """Those of all frames."""
        instructions, indices = source.instructions, self.columns["task_index"]
        for index in set(np.unique(indices).tolist()) - instructions.keys():
            raise BadInput(f"{source.folder}/meta/tasks.parquet lacks the task {index}")
        for task in (each for each in tasks if each not in instructions.values()):
            advice = suggest(task, instructions.values())
            raise BadInput(f"{source.folder} has no task {task!r}. {advice}")
        self._spans = {
            number: rows
            for number, rows in source.spans(self.columns.pop("episode_index")).items()
            if not tasks or instructions[indices[rows.start]] in tasks
        }
        self._hashes = [self._hash(slice(rows.start, rows.stop)) for rows in self._spans.values()]
        origin = str(source.folder), keys, tasks, self._hashes
        self.name = xxhash.xxh3_64_hexdigest(repr(origin).encode())

    def episodes(self) -> Iterator[StoredEpisode]:
        instructions = self._source.instructions
        for (number, rows), digest in zip(self._spans.items(), self._hashes, strict=True):
            indices = self.columns["task_index"][rows.start : rows.stop].tolist()
            yield StoredEpisode(number, [instructions[index] for index in indices], digest)

    def write(self, folder: Path) -> None:
        """The videos become links, which `freeze_rows` follows."""
        source, columns = self._source, dict(self.columns)
        images = [key for key in self._keys if key in source.images]
        columns |= {key: self._copy_images(key, folder / f"{self.name}.images") for key in images}
        fields: Any = [(name, each.dtype, each.shape[1:]) for name, each in columns.items()]
        records = np.empty(len(columns[ACTION]), fields)
        for name, column in columns.items():
            records[name] = column
        links: dict[Path, str] = {}
        videos = {key: self._list_videos(key, links) for key in self._keys if key in source.videos}
        for path, name in links.items():
            (folder / name).symlink_to(path)
        Recording(
            source.fps,
            self._vectors,
            images,
            {str(index): text for index, text in source.instructions.items()},
            {str(number): [rows.start, rows.stop] for number, rows in self._spans.items()},
            videos,
        ).write(folder, self.name, records)

    def _hash(self, rows: slice) -> int:
        instruction = self._source.instructions[self.columns["task_index"][rows.start]]
        vectors = (self.columns[key][rows].tobytes() for key in (*self._vectors, ACTION))
        return xxhash.xxh3_64_intdigest(instruction.encode() + b"".join(vectors))

    def _copy_images(self, key: str, target: Path) -> np.ndarray:
        """Parquet gives an image only along with hundreds of others, which would slow each step.
        Returns each frame's offset and size."""
        places = np.zeros((len(self.columns[ACTION]), 2), np.int64)
        is_kept = np.zeros(len(places), bool)
        for rows in self._spans.values():
            is_kept[rows.start : rows.stop] = True
        firsts = {rows.start: number for number, rows in self._spans.items()}
        with target.open("ab") as file:
            for row, content in enumerate(self._source.pictures(key)):
                if row in firsts:
                    try:
                        decode_image(content)
                    except BadInput as error:
                        where = f"{self._source.folder}: episode {firsts[row]}, {key}"
                        raise BadInput(f"{where}: {error}") from None
                if is_kept[row]:
                    places[row] = file.tell(), file.write(content)
        return places

    def _list_videos(self, key: str, links: dict[Path, str]) -> dict[str, tuple[str, float]]:
        """Each file must have the last frame that is wanted of it, as one cut short has not."""
        source, episodes, ends = self._source, {}, dict[Path, float]()
        for number, rows in self._spans.items():
            path, start = source.video_of(number, key)
            episodes[str(number)] = links.setdefault(path, f"{self.name}.{len(links)}.mp4"), start
            end = start + float(self.columns["timestamp"][rows[-1]])
            ends[path] = max(end, ends.get(path, 0))
        with closing(Footage()) as footage:
            for path, end in ends.items():
                footage.frame(path, end, source.fps)
        return episodes

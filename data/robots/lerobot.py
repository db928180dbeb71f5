"""A data set in LeRobot's format v3.0, as the login node reads it.

`meta/info.json` lists the features. Vectors and images have a row for each frame in the parquet
files under `data`, and a camera may instead have videos. Episodes share both kinds of file.
"""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...config.errors import BadInput, suggest
from ...config.schema.robot import DATA_SET_INFO
from ..readers.files import is_lerobot

VERSION, ACTION = "v3.0", "action"
_IMAGES_AT_ONCE = 64
_CONVERTER = "python -m lerobot.scripts.convert_dataset_v21_to_v30"


class LeRobotSet:
    """Making one reads only `meta/info.json`. Whatever is amiss raises BadInput.

    `stored_as` has the data set's own key for each feature that is to go by another.
    """

    def __init__(self, folder: Path, stored_as: Mapping[str, str] | None = None) -> None:
        if not is_lerobot(str(folder)):
            lack = f"has no {DATA_SET_INFO}" if folder.exists() else "does not exist"
            raise BadInput(f"{folder} {lack}, and so is no LeRobot data set")
        self.folder = folder
        with _reading(folder / DATA_SET_INFO):
            self._info = info = json.loads((folder / DATA_SET_INFO).read_bytes())
            if (version := info["codebase_version"]) != VERSION:
                raise BadInput(
                    f"{folder} is in LeRobot's format {version}, and slurmrl reads {VERSION}. "
                    f"LeRobot converts v2.1: {_CONVERTER} --repo-id=NAME --root={folder}"
                )
            stored, stored_as = info["features"], stored_as or {}
            for key in (each for each in stored_as.values() if each not in stored):
                raise BadInput(f"{folder} has no feature {key!r}. {suggest(key, stored)}")
            self._stored = {key: key for key in stored if key not in stored_as.values()}
            self._stored |= stored_as
            self.fps, features = float(info["fps"]), {k: stored[s] for k, s in self._stored.items()}
            self.videos = [key for key in features if features[key]["dtype"] == "video"]
            self.images = [key for key in features if features[key]["dtype"] == "image"]
            self.shapes = {
                key: _shape(feature)
                for key, feature in features.items()
                if key == ACTION or key.startswith("observation.")
            }
            """Those of one frame's observation and action. A camera's is [height, width, 3]."""
        if ACTION not in self.shapes or not self.fps > 0:
            raise BadInput(f"{folder / DATA_SET_INFO} needs a positive fps, and an {ACTION!r}")

    @cached_property
    def instructions(self) -> dict[int, str]:
        """By `task_index`."""
        with _reading(path := self.folder / "meta/tasks.parquet"):
            columns = pq.read_table(path).to_pydict()
            texts = columns["task" if "task" in columns else "__index_level_0__"]  # pandas' index
            return dict(zip(columns["task_index"], map(str, texts), strict=True))

    @cached_property
    def episodes(self) -> dict[int, dict[str, Any]]:
        """Each one's length and places in the videos, by its number."""
        places = ("chunk_index", "file_index", "from_timestamp")
        names = ["episode_index", "length"]
        names += [f"videos/{self._stored[key]}/{place}" for key in self.videos for place in places]
        found: dict[int, dict[str, Any]] = {}
        for path in self._tables("meta/episodes"):
            with _reading(path):
                rows = pq.read_table(path, columns=names).to_pylist()
            found |= {row["episode_index"]: row for row in rows}
        return found

    def video_of(self, episode: int, key: str) -> tuple[Path, float]:
        """The file that has an episode as this camera saw it, and when it begins there."""
        own, key = self.episodes[episode], self._stored[key]
        place = {name: own[f"videos/{key}/{name}"] for name in ("chunk_index", "file_index")}
        with _reading(self.folder / DATA_SET_INFO):
            name = os.path.normpath(self._info["video_path"].format(video_key=key, **place))
        if not name.startswith("videos/"):
            raise BadInput(f"{self.folder / DATA_SET_INFO} puts videos outside its folder videos")
        return self.folder / name, own[f"videos/{key}/from_timestamp"]

    def columns(self, vectors: Sequence[str]) -> dict[str, np.ndarray]:
        """These vectors of all frames, with their `episode_index`, `task_index` and `timestamp`.

        Like LeRobot it reads every file, since some published lists of episodes name wrong ones.
        """
        scalars = ("episode_index", "task_index", "timestamp")
        parts: dict[str, list[np.ndarray]] = {name: [] for name in (*scalars, *vectors)}
        for path in self._tables("data"):
            with _reading(path):
                table = pq.read_table(path, columns=[*scalars, *map(self._stored.get, vectors)])
                for name in scalars:
                    parts[name].append(table[name].to_numpy())
            for key in vectors:
                name = self._stored[key]
                parts[key].append(_vectors(table[name], self.shapes[key], f"{path}: {name}"))
        return {name: np.concatenate(each) for name, each in parts.items()}

    def spans(self, numbers: np.ndarray) -> dict[int, range]:
        """Each episode's rows, given the column `episode_index`."""
        found, firsts, counts = np.unique(numbers, return_index=True, return_counts=True)
        spans = {int(n): range(a, a + b) for n, a, b in zip(found, firsts, counts, strict=True)}
        for number in sorted(spans.keys() | self.episodes.keys()):
            rows = spans.get(number, range(0))
            if len(rows) != (length := self.episodes.get(number, {}).get("length", 0)):
                raise BadInput(
                    f"{self.folder}: episode {number} has {len(rows):,} frames in the folder data, "
                    f"and {length:,} in meta/episodes. Is the data set whole?"
                )
            if (numbers[rows.start : rows.stop] != number).any():
                raise BadInput(f"{self.folder}: the frames of episode {number} are not together")
        return spans

    def pictures(self, key: str) -> Iterator[bytes]:
        """The file of each frame's image, for a camera without videos."""
        key = self._stored[key]
        for path in self._tables("data"):
            with _reading(path), pq.ParquetFile(path) as file:
                for batch in file.iter_batches(_IMAGES_AT_ONCE, columns=[key]):
                    for content in batch[key].field("bytes").to_pylist():
                        if not content:
                            raise BadInput(f"{path}: {key} names an image that it does not hold")
                        yield content

    def _tables(self, part: str) -> list[Path]:
        if not (found := sorted((self.folder / part).glob("*/[!.]*.parquet"))):
            raise BadInput(f"{self.folder / part} has no parquet files. Is the data set whole?")
        return found


def _shape(feature: dict[str, Any]) -> tuple[int, ...]:
    shape = tuple(map(int, feature["shape"]))
    is_planar = feature["dtype"] in ("video", "image") and shape[0] in (1, 3) and shape[2] > 4
    return (*shape[1:], shape[0]) if is_planar else shape


def _vectors(column: pa.ChunkedArray, shape: tuple[int, ...], where: str) -> np.ndarray:
    """A feature of size 1 is stored as a number, and any other as a list."""
    values = column.combine_chunks()
    try:
        values = values.flatten() if hasattr(values, "flatten") else values
        array = values.to_numpy(zero_copy_only=False).astype(np.float32)
        array = array.reshape(len(column), *shape)
    except (ValueError, TypeError, AttributeError):
        raise BadInput(f"{where} is not {list(shape)} numbers in each frame") from None
    if len(bad := np.flatnonzero(~np.isfinite(array).all(axis=1))):
        raise BadInput(f"{where} is not finite in row {bad[0] + 1}")
    return array


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except BadInput:
        raise
    except LookupError as error:
        raise BadInput(f"{path} lacks {error}") from None
    except (OSError, ValueError, TypeError, AttributeError, pa.ArrowException) as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0][:200]
        cause = cause if path.exists() else "it does not exist"
        raise BadInput(f"cannot read {path}: {cause}") from None

"""Writing demonstrations as a LeRobot data set, with one file for each kind of content."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...config.schema.robot import DATA_SET_INFO
from ...models.vision.video import import_av
from .lerobot import ACTION, VERSION

_FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
_FIRST = {"chunk_index": 0, "file_index": 0}
_DATA, _VIDEOS = f"data/{_FILE}.parquet", f"videos/{{video_key}}/{_FILE}.mp4"
_ENCODING = {"g": "2", "crf": "18"}  # every other frame is a key frame, so that any is read at once
_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}


class RecordedEpisode(NamedTuple):
    instruction: str
    frames: Mapping[str, np.ndarray]
    """`action` and the observation's keys: vectors as [T, size], and cameras as uint8
    [T, height, width, 3], whose sides are even."""


def statistics_of(vectors: np.ndarray) -> dict[str, list[float]]:
    """An entry of `meta/stats.json`, for vectors as [frames, size]."""
    wide = vectors.astype(np.float64)
    found = {"min": wide.min(0), "max": wide.max(0), "mean": wide.mean(0), "std": wide.std(0)}
    found |= dict(zip(_QUANTILES, np.quantile(wide, [*_QUANTILES.values()], axis=0), strict=True))
    return {name: values.tolist() for name, values in found.items()} | {"count": [len(vectors)]}


def write_data_set(
    folder: Path, episodes: Iterable[RecordedEpisode], fps: int
) -> dict[str, dict[str, list[float]]]:
    """Returns the statistics of each vector. Cameras become H.264 as their episodes come."""
    parts, listed = defaultdict[str, list[np.ndarray]](list), list[dict[str, Any]]()
    tasks, cameras, total = dict[str, int](), dict[str, _Film](), 0
    with ExitStack() as stack:
        for number, (instruction, frames) in enumerate(episodes):
            steps, task = np.arange(len(frames[ACTION])), tasks.setdefault(instruction, len(tasks))
            start, total = total, total + len(steps)
            entry = {"episode_index": number, "tasks": [instruction], "length": len(steps)}
            entry |= {"dataset_from_index": start, "dataset_to_index": total}
            places = ["data", "meta/episodes"]
            for key, values in frames.items():
                if len(values) != len(steps):
                    raise ValueError(f"episode {number}: {key} and {ACTION} differ in length")
                if values.ndim == 2:
                    parts[key].append(values.astype(np.float32))
                    continue
                if key not in cameras:
                    path = _new_file(folder, _VIDEOS, video_key=key)
                    cameras[key] = _Film(path, values.shape[1:], fps)
                    stack.callback(cameras[key].close)
                cameras[key].add(values)
                places.append(place := f"videos/{key}")
                entry |= {f"{place}/from_timestamp": start / fps}
                entry |= {f"{place}/to_timestamp": total / fps}
            listed.append(entry | {f"{place}/{name}": 0 for place in places for name in _FIRST})
            counters = {"timestamp": (steps / fps).astype(np.float32), "frame_index": steps}
            counters |= {"episode_index": np.full_like(steps, number), "index": start + steps}
            for name, values in (counters | {"task_index": np.full_like(steps, task)}).items():
                parts[name].append(values)
    columns = {name: np.concatenate(each) for name, each in parts.items()}
    table = pa.table({name: _as_column(values) for name, values in columns.items()})
    pq.write_table(table, _new_file(folder, _DATA))
    listing = _new_file(folder, f"meta/episodes/{_FILE}.parquet")
    pq.write_table(pa.Table.from_pylist(listed), listing)
    _write_tasks(folder / "meta/tasks.parquet", tasks)
    features: dict[str, Any] = {
        name: {"dtype": str(values.dtype), "shape": values.shape[1:] or [1], "names": None}
        for name, values in columns.items()
    } | {key: film.feature for key, film in cameras.items()}
    info: dict[str, Any] = {"codebase_version": VERSION, "fps": fps, "features": features}
    info |= {"total_episodes": len(listed), "total_frames": total, "total_tasks": len(tasks)}
    info |= {"splits": {"train": f"0:{len(listed)}"}, "data_path": _DATA, "video_path": _VIDEOS}
    statistics = {key: statistics_of(each) for key, each in columns.items() if each.ndim == 2}
    (folder / "meta/stats.json").write_text(json.dumps(statistics, indent=2))
    (folder / DATA_SET_INFO).write_text(json.dumps(info, indent=2))
    return statistics


class _Film:
    """One camera's video of all episodes."""

    def __init__(self, path: Path, shape: tuple[int, ...], fps: int) -> None:
        self._av = import_av()
        self._container = self._av.open(str(path), "w")
        self._stream = self._container.add_stream("libx264", fps, _ENCODING)
        self._stream.height, self._stream.width, _ = shape
        self._stream.pix_fmt = "yuv420p"
        self.feature = {"dtype": "video", "shape": shape, "names": ["height", "width", "channels"]}

    def add(self, frames: np.ndarray) -> None:
        for pixels in frames:
            frame = self._av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        self._container.mux(self._stream.encode())
        self._container.close()


def _new_file(folder: Path, pattern: str, **names: str) -> Path:
    (path := folder / pattern.format(**_FIRST, **names)).parent.mkdir(parents=True, exist_ok=True)
    return path


def _as_column(values: np.ndarray) -> pa.Array:
    """LeRobot stores a vector of size 1 as a number."""
    flat = pa.array(values.ravel())
    is_number = values.size == len(values)
    return flat if is_number else pa.FixedSizeListArray.from_arrays(flat, values.shape[1])


def _write_tasks(path: Path, tasks: dict[str, int]) -> None:
    """LeRobot reads it with pandas, and looks for the texts in the table's index."""
    kinds = {"task_index": ("int64", "int64"), "task": ("unicode", "object")}
    columns = [
        {"name": name, "field_name": name, "pandas_type": a, "numpy_type": b, "metadata": None}
        for name, (a, b) in kinds.items()
    ]
    for_pandas = json.dumps({"index_columns": ["task"], "columns": columns})
    table = pa.table({"task_index": [*tasks.values()], "task": [*tasks]})
    pq.write_table(table.replace_schema_metadata({"pandas": for_pandas}), path)

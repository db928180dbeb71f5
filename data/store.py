"""Prepared rows on disk, read by index so that no process holds the whole set."""

import json
import os
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Row:
    token_ids: list[int]
    columns: dict[str, Any]


def write_rows(folder: Path, split: str, rows: Iterable[Row]) -> int:
    offsets = array("Q", [0])
    with (folder / f"{split}.jsonl").open("wb") as file:
        for row in rows:
            offsets.append(offsets[-1] + file.write(json.dumps(vars(row)).encode() + b"\n"))
    (folder / f"{split}.index").write_bytes(offsets.tobytes())
    return len(offsets) - 1


class Rows:
    def __init__(self, folder: Path, split: str) -> None:
        self._offsets = array("Q", (folder / f"{split}.index").read_bytes())
        self._file = (folder / f"{split}.jsonl").open("rb")

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Row:
        start, end = self._offsets[index], self._offsets[index + 1]
        return Row(**json.loads(os.pread(self._file.fileno(), end - start, start)))

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

"""Append-only JSON lines with one writer, which are the record of a run."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..protocol import files

Record = dict[str, Any]


def append(path: Path, records: Iterable[Record]) -> None:
    with path.open("a") as file:
        for record in records:
            plain = {name: None if _not_finite(value) else value for name, value in record.items()}
            file.write(json.dumps(plain) + "\n")


class Tail:
    """Reads what was added to a file since the last time, in whole lines."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._offset = 0

    def lines(self) -> Iterable[str]:
        if self.path.name not in files.list_names(self.path.parent):
            return
        with self.path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                # On NFS, what another host is still appending can show as NULs for a while.
                if not line.endswith(b"\n") or (b"\0" in line and not file.peek(1)):
                    return
                self._offset += len(line)
                yield line.decode(errors="replace").replace("\0", "").rstrip("\n")

    def records(self) -> Iterable[Record]:
        for line in self.lines():
            try:
                yield json.loads(line)
            except ValueError:
                continue  # torn by a crash; `verify` reports it if the step survived


def _not_finite(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)

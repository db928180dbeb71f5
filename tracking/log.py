"""Append-only JSON lines with one writer, which are the record of a run."""

import json
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..protocol import files

Record = dict[str, Any]
_BLOCK_BYTES = 1 << 16


def append(path: Path, records: Iterable[Record]) -> None:
    """Add records to a log. NaN and infinity become null, since JSON has neither."""
    plain = ({name: None if _not_finite(v) else v for name, v in each.items()} for each in records)
    files.append(path, "".join(f"{json.dumps(record)}\n" for record in plain).encode())


class Tail:
    """Reads what was added to a file since the last time, in whole lines."""

    def __init__(self, path: Path, polling: bool = False) -> None:
        self.path, self._polling = path, polling
        self._offset = 0

    def lines(self) -> Iterable[str]:
        """Yield the new lines. One that is still being written is left for the next call."""
        if not files.exists(self.path, self._polling):
            return
        with files.retried(lambda: self.path.open("rb")) as file:
            file.seek(self._offset)
            for line in file:
                # On NFS, what another host is still appending can show as NULs for a while.
                if not line.endswith(b"\n") or (b"\0" in line and not file.peek(1)):
                    return
                self._offset += len(line)
                yield line.decode(errors="replace").replace("\0", "").rstrip("\n")

    def records(self) -> Iterable[Record]:
        """Yield the new lines, parsed."""
        for line in self.lines():
            try:
                yield json.loads(line)
            except ValueError:
                continue  # torn by a crash; `verify` reports it if the step survived


def backwards(path: Path, field: str) -> Iterator[Record]:
    """The records that have `field`, newest first. The others are not parsed."""
    if not files.exists(path):
        return
    key = f'"{field}":'.encode()
    with files.retried(lambda: path.open("rb")) as file:
        end, rest = file.seek(0, 2), b""
        while end:
            start = file.seek(max(0, end - _BLOCK_BYTES))
            lines = (file.read(end - start) + rest).split(b"\n")
            end, rest = start, lines.pop(0) if start else b""
            for line in reversed(lines):
                if key in line:
                    with suppress(ValueError):  # torn, or still being written
                        yield json.loads(line.replace(b"\0", b""))


def _not_finite(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)

"""Append-only JSON lines with one writer, which are the record of a run."""

import json
import logging
import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..protocol import files

log = logging.getLogger("slurmrl.tracking")
Record = dict[str, Any]
MOST_LINE_BYTES = 1 << 26
_BLOCK_BYTES = 1 << 16


def append(path: Path, records: Iterable[Record]) -> None:
    """Add records to a log. NaN and infinity become null, since JSON has neither."""
    plain = ({name: None if _not_finite(v) else v for name, v in each.items()} for each in records)
    files.append(path, "".join(f"{json.dumps(record)}\n" for record in plain).encode())


class Tail:
    """Reads what was added to a file since the last time, in whole lines."""

    def __init__(self, path: Path, polling: bool = False, offset: int = 0) -> None:
        self.path, self._polling, self._offset = path, polling, offset
        self.has_skipped = False
        """Whether `records` has left out a damaged line."""

    def records(self, *fields: str) -> Iterator[Record]:
        """Yield the new lines, parsed. One that is damaged or lacks `fields` gets a warning."""
        for line in self.lines() if files.exists(self.path, self._polling) else ():
            record = _parse(line, *fields)
            if (record is None or b"\0" in line) and not self.has_skipped:
                self.has_skipped = True
                log.warning("%s has a damaged line, which is left out", self.path)
            if record is not None:
                yield record

    def lines(self, is_last_call: bool = False) -> Iterator[bytes]:
        """Yield the new lines of a file that exists, and one past the limit in pieces. A line that
        is still being written is left for the next call, if there is one."""
        with files.retried(lambda: self.path.open("rb")) as file:
            file.seek(self._offset)
            while line := file.readline(MOST_LINE_BYTES):
                is_open = not line.endswith(b"\n") and len(line) < MOST_LINE_BYTES
                # On NFS, what another host is still appending can show as NULs for a while.
                if (is_open or (b"\0" in line and not file.peek(1))) and not is_last_call:
                    return
                self._offset += len(line)
                yield line


def backwards(path: Path, field: str) -> Iterator[Record]:
    """The records that have `field`, newest first. The others are not parsed."""
    if not files.exists(path):
        return
    key = f'"{field}":'.encode()
    with files.retried(lambda: path.open("rb")) as file:
        end, rest = file.seek(0, 2), b""
        while end:
            # Within a long line the blocks double, so that its end is not copied over and over.
            start = file.seek(max(0, end - max(_BLOCK_BYTES, len(rest))))
            lines = (file.read(end - start) + rest).split(b"\n")
            end, rest = start, lines.pop(0) if start else b""
            rest = rest if len(rest) < MOST_LINE_BYTES else b""
            for line in reversed(lines):
                if key in line and (record := _parse(line, field, "step")):
                    yield record


def from_step(path: Path, step: float, *fields: str) -> Iterator[Record]:
    """The records from `step` on that have `fields`. Steps never fall, so bisection finds them."""
    if not files.exists(path):
        return
    with files.retried(lambda: path.open("rb")) as file:

        def seek_line(offset: int) -> int:
            """Go to the first line that begins at `offset` or later."""
            file.seek(max(0, offset - 1))
            file.readline(MOST_LINE_BYTES if offset else 0)
            return file.tell()

        def next_step(offset: int) -> float:
            seek_line(offset)
            while line := file.readline(MOST_LINE_BYTES):
                if record := _parse(line, "step"):
                    return record["step"]
            return math.inf

        offset = seek_line(bisect_left(range(file.seek(0, 2)), step, key=next_step))
    yield from Tail(path, offset=offset).records("step", *fields)


def _parse(line: bytes, *fields: str) -> Record | None:
    """The record in a line. What comes before a hole of NULs is the start of another record."""
    with suppress(ValueError, RecursionError):
        record = json.loads(line.rpartition(b"\0")[2].decode())
        if isinstance(record, dict) and record.keys() >= {*fields}:
            return record if isinstance(record.get("step", 0), int) else None
    return None


def _not_finite(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)

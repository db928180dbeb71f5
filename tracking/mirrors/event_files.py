"""A run's copy for TensorBoard: one event file with the surviving history, in `RUN/tensorboard`.

Each process begins a new file, and so does each rollback, so nothing depends on what a killed
sync has left. The files before it are emptied and not deleted, because a TensorBoard that is
running never gets past a file that has vanished.
"""

import io
import shlex
import time
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from ...config.schema import Config
from ...config.secrets import hide, known_secrets
from ...protocol import files
from ...protocol.run.access import as_private_as
from ...protocol.run.directory import Run
from .. import history
from ..feed import Attempts, Feed, marker_of, points_of
from ..mlflow.names import legal_title

_PREFIX = "events.out.tfevents."
_BATCH_EVENTS = 200


def open_copy(run: Run, config: Config, in_job: bool) -> "EventFiles":
    return EventFiles(run, config)


class EventFiles:
    """Every step shows at once, since the file can be written anew if one is rolled back."""

    def __init__(self, run: Run, config: Config) -> None:
        self._run, self._folder = run, run.root / "tensorboard"
        self.secrets = known_secrets(config)
        self._path: Path | None = None
        self._bytes = 0

    def sync(self, state: str) -> None:
        attempts = history.surviving_attempts(self._run)
        path, self._path = self._path, None  # none is kept after an error
        with as_private_as(self._run.root):
            if path is None or not self._is_untouched(path) or self._was_rolled_back(attempts):
                path = self._begin_file()
            events = self._new_events(attempts)
            while batch := list(islice(events, _BATCH_EVENTS)):
                self._append(path, batch)
        self._path = path

    def hangs(self) -> bool:
        return False

    def close(self) -> str:
        return f"tensorboard --logdir {shlex.quote(str(self._folder))}"

    def _numbers(self) -> list[int]:
        ends = (name.removeprefix(_PREFIX) for name in files.list_names(self._folder))
        return [int(end) for end in ends if end.isdecimal()]

    def _file(self, number: int) -> Path:
        return self._folder / f"{_PREFIX}{number:010}"  # TensorBoard reads them by name

    def _is_untouched(self, path: Path) -> bool:
        """False if another sync has taken over, or if the file was deleted or cut."""
        newest = self._file(max(self._numbers(), default=0))
        return path == newest and files.retried(path.stat).st_size == self._bytes

    def _was_rolled_back(self, attempts: Attempts) -> bool:
        last_steps = {attempt.number: last for attempt, last in attempts}
        return any(step > last_steps.get(number, -1) for number, step in self._reached.items())

    def _begin_file(self) -> Path:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        files.create_folder(self._folder)
        number = max(self._numbers(), default=0) + 1
        while not files.create_marker(self._file(number)):
            number += 1
        for older in (self._file(each) for each in self._numbers() if each < number):
            if files.retried(older.stat).st_size:
                files.write_atomic(older, b"", durable=False)
        self._feed, self._bytes = Feed(), 0
        self._written: set[tuple[str, int]] = set()
        self._reached: dict[int, int] = {}
        """The highest step that the file has of each attempt."""
        version = Event(wall_time=time.time(), file_version="brain.Event:2")
        # This has a TensorBoard that is running forget what it has read of the older files.
        restart = Event(wall_time=time.time(), session_log=SessionLog(status=SessionLog.START))
        self._append(self._file(number), [version, restart])
        return self._file(number)

    def _new_events(self, attempts: Attempts) -> Iterator[Any]:
        from tensorboard.compat.proto.event_pb2 import Event

        for number, record in self._feed.records(attempts):
            step = record["step"]
            if (key := (marker_of(record), step)) in self._written:
                continue  # a restart has repeated an evaluation
            self._written.add(key)
            self._reached[number] = max(step, self._reached.get(number, 0))
            event = Event(wall_time=record["time"], step=step)
            for name, value in points_of(record).items():
                tag = legal_title(hide(name, self.secrets))
                event.summary.value.add(tag=tag, simple_value=float(value))
            yield event

    def _append(self, path: Path, events: Iterable[Any]) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        writer = RecordWriter(content := io.BytesIO())
        for event in events:
            writer.write(event.SerializeToString())
        files.append(path, content.getvalue())
        self._bytes += content.tell()

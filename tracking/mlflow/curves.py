"""Sends a run's metrics to MLflow, reading each line of the logs once.

MLflow cannot delete a point. So a step goes into the main curves only once a checkpoint holds it,
and until then shows under `live/`, where a restart may make the curve double back.
"""

import math
import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any

from ...config.secrets import hide
from ...protocol.run.attempt import Attempt
from ..log import Record, Tail
from .names import legal_name
from .remote import RemoteRun

# Shown under `live/` as soon as they are logged.
_LIVE = ("reward", "eval_reward", "loss", "eval_loss", "tokens_per_second")
# A record's marker is sent after its other points, so a server that has it has them all.
_MARKERS = ("eval_loss", "eval_reward", "attempt")
_COUNT_TAG = "slurmrl.points"
_BATCH_POINTS = 1000

Attempts = list[tuple[Attempt, float]]
"""As `history.surviving_attempts` returns them."""


class Curves:
    """The points that one MLflow run has. After an error in `send`, make a new one."""

    def __init__(self, remote: RemoteRun, secrets: list[str]) -> None:
        self._remote, self._secrets = remote, secrets
        self._sent: dict[tuple[str, int], float] = {
            (point.key, point.step): point.value
            for name in (*_MARKERS, *(f"live/{name}" for name in _LIVE))
            for point in remote.client.get_metric_history(remote.id, name)
        }
        """The markers and the live points, by name and step."""
        self._count = 0
        self._tails: dict[int, Tail] = {}
        self._last_steps: dict[int, float] = {}
        """For each attempt that has been read, the last step that survived at the time."""
        self._unsaved: list[tuple[int, Record]] = []
        """The records that wait for a checkpoint, each with its attempt."""

    @property
    def has_saved_steps(self) -> bool:
        """Whether the main curves have begun, which they do at the first checkpoint."""
        return any(name == "attempt" and step > 0 for name, step in self._sent)

    def has_lost_points(self) -> bool:
        """Whether the server has gone back in time, as when its store comes from a backup."""
        return int(self._remote.data.tags.get(_COUNT_TAG, 0)) < self._count

    def was_rewound(self, attempts: Attempts) -> bool:
        """Whether the server has steps that a rewind gave up. Its run must then be rebuilt."""
        last_steps = {attempt.number: last for attempt, last in attempts}
        newest = max(last_steps, default=0)
        return last_steps != self._last_steps and any(
            number < newest and step > last_steps.get(int(number), 0)
            for (name, step), number in self._sent.items()
            if name == "attempt"
        )

    def reread_damaged_logs(self) -> None:
        """On NFS, a line that showed as NULs may have been filled in since."""
        for number in [number for number, tail in self._tails.items() if tail.has_skipped]:
            del self._tails[number]

    def send(self, attempts: Attempts, saved: int) -> None:
        """Send what the server lacks. `saved` is the step of the newest checkpoint."""
        points = self._due_points(attempts, saved)
        while batch := list(islice(points, _BATCH_POINTS)):
            self._remote.log("metrics", batch)
        if len(self._sent) != self._count:
            self._remote.client.set_tag(self._remote.id, _COUNT_TAG, len(self._sent))
            self._count = len(self._sent)

    def _due_points(self, attempts: Attempts, saved: int) -> Iterator[Any]:
        for number, record in self._unsent_records(attempts):
            step = record["step"]
            for name in _LIVE:
                if name in record and self._sent.get((f"live/{name}", step)) != record[name]:
                    yield from self._point(record, f"live/{name}", record[name])
            marker = next((name for name in _MARKERS if name in record), "attempt")
            if step > saved:
                self._unsaved.append((number, record))
            elif (marker, step) not in self._sent:
                for name, value in record.items():
                    if name not in ("step", "time", *_MARKERS):
                        yield from self._point(record, name, value)
                yield from self._point(record, marker, record.get(marker))

    def _unsent_records(self, attempts: Attempts) -> Iterator[tuple[int, Record]]:
        """Yield the surviving records that have waited for a checkpoint, and then the new ones."""
        before, self._last_steps = self._last_steps, {a.number: last for a, last in attempts}
        waiting, self._unsaved = self._unsaved, []
        yield from ((n, each) for n, each in waiting if each["step"] <= self._last_steps.get(n, -1))
        for attempt, last in attempts:
            # A rewind to a checkpoint that had been given up brings steps back.
            if (number := attempt.number) not in self._tails or last > before.get(number, -1):
                self._tails[number] = Tail(attempt.metrics)
            elif last == before[number] < math.inf:
                continue  # it had ended when it was last read
            records = self._tails[number].records("step", "time")
            yield from ((number, record) for record in records if record["step"] <= last)

    def _point(self, record: Record, name: str, value: Any) -> Iterator[Any]:
        """Yield the value as MLflow's point, unless it is no finite number."""
        from mlflow.entities import Metric

        if isinstance(value, int | float) and abs(value) <= sys.float_info.max:
            if name in _MARKERS or name.startswith("live/"):
                self._sent[name, record["step"]] = value
            key, milliseconds = legal_name(hide(name, self._secrets)), int(record["time"] * 1000)
            yield Metric(key, float(value), milliseconds, record["step"])

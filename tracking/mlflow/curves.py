"""Sends a run's metrics to MLflow, reading each line of the logs once.

MLflow cannot delete a point. So a step goes into the main curves only once a checkpoint holds it,
and until then shows under `live/`, where a restart may make the curve double back.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from ...config.secrets import hide
from ..feed import LIVE, MARKERS, Attempts, Feed, is_finite, marker_of, points_of
from ..log import Record
from .names import legal_name
from .remote import RemoteRun

_COUNT_TAG = "slurmrl.points"
_BATCH_POINTS = 1000


class Curves:
    """The points that one MLflow run has. After an error in `send`, make a new one."""

    def __init__(self, remote: RemoteRun, secrets: list[str]) -> None:
        self._remote, self._secrets = remote, secrets
        self._sent: dict[tuple[str, int], float] = {
            (point.key, point.step): point.value
            for name in (*MARKERS, *(f"live/{name}" for name in LIVE))
            for point in remote.client.get_metric_history(remote.id, name)
        }
        """The markers and the live points, by name and step."""
        self._count = 0
        self.feed = Feed()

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
        return last_steps != self.feed.last_steps and any(
            number < newest and step > last_steps.get(int(number), 0)
            for (name, step), number in self._sent.items()
            if name == "attempt"
        )

    def send(self, attempts: Attempts, saved: int) -> None:
        """Send what the server lacks. `saved` is the step of the newest checkpoint."""
        points = self._due_points(attempts, saved)
        while batch := list(islice(points, _BATCH_POINTS)):
            self._remote.log("metrics", batch)
        if len(self._sent) != self._count:
            self._remote.client.set_tag(self._remote.id, _COUNT_TAG, len(self._sent))
            self._count = len(self._sent)

    def _due_points(self, attempts: Attempts, saved: int) -> Iterator[Any]:
        for number, record in self.feed.records(attempts):
            step = record["step"]
            for name in LIVE:
                if name in record and self._sent.get((f"live/{name}", step)) != record[name]:
                    yield from self._point(record, f"live/{name}", record[name])
            if step > saved:
                self.feed.hold(number, record)
            elif (marker_of(record), step) not in self._sent:
                for name, value in points_of(record).items():
                    yield from self._point(record, name, value)

    def _point(self, record: Record, name: str, value: Any) -> Iterator[Any]:
        """Yield the value as MLflow's point, unless it is no finite number."""
        from mlflow.entities import Metric

        if is_finite(value):
            if name in MARKERS or name.startswith("live/"):
                self._sent[name, record["step"]] = value
            key, milliseconds = legal_name(hide(name, self._secrets)), int(record["time"] * 1000)
            yield Metric(key, float(value), milliseconds, record["step"])

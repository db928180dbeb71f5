"""Copies a run's JSON log to MLflow. It can be repeated, from anywhere, at any time.

MLflow cannot delete a point. So a step goes into the main curves only once a checkpoint holds it,
and until then shows under `live/`, where a restart may make the curve double back.
"""

import logging
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

from ..config.load import flatten
from ..protocol.checkpoints import saved_step
from ..protocol.node import become_child
from ..protocol.run import Run
from . import history
from .log import Record

_LIVE = ("reward", "eval_reward", "loss", "tokens_per_second")
_MARKERS = ("attempt", "eval_reward")  # read back to learn what the server already has
_ENDINGS = {"completed": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}
SYNC_SECONDS = 10.0

Point = tuple[str, int]


class Mirror:
    def __init__(self, run: Run, uri: str) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        from mlflow import MlflowClient

        self._run = run
        self._client = MlflowClient(uri)
        self._id: str | None = None
        self._sent: dict[Point, float] = {}
        self._shown: tuple[int, str] | None = None

    def sync(self, state: str) -> None:
        saved = saved_step(self._run)  # before the rows: they are logged before a checkpoint
        rows = history.metrics(self._run)
        if self._id is None:
            self._open()
        if self._was_rewound(rows):
            self._client.delete_run(self._id)
            self._open()
        self._show_submission(state)
        for row in rows:
            row.update({f"live/{name}": row[name] for name in _LIVE if name in row})
        self._send([point for row in rows for point in self._unsent(row, saved)])

    def _open(self) -> None:
        config = self._run.submissions()[0].config
        name = config.tracking.experiment or config.name
        found = self._client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else self._client.create_experiment(name)
        runs = self._client.search_runs([experiment], f"tags.`slurmrl.id` = '{self._run.id}'")
        tags = {"slurmrl.id": self._run.id, "slurmrl.run_dir": str(self._run.root)}
        own = runs[0] if runs else self._client.create_run(experiment, None, tags, config.name)
        self._sent = {
            (point.key, point.step): point.value
            for name in (*_MARKERS, *(f"live/{name}" for name in _LIVE))
            for point in self._client.get_metric_history(own.info.run_id, name)
        }
        self._id, self._shown = own.info.run_id, None

    def _was_rewound(self, rows: list[Record]) -> bool:
        """Were steps that a checkpoint once held trained again? Then the run is rebuilt."""
        return any(
            self._sent.get(("attempt", row["step"]), row["attempt"]) != row["attempt"]
            for row in rows
            if "loss" in row
        )

    def _show_submission(self, state: str) -> None:
        from mlflow.entities import Param, RunTag

        submissions = self._run.submissions()
        if self._shown == (submissions[-1].number, state):
            return
        first, last = (self._parameters(each.config) for each in (submissions[0], submissions[-1]))
        # Parameters cannot change, so what a resume changed becomes a tag.
        tags = [RunTag(f"resumed.{k}", value) for k, value in last.items() if first.get(k) != value]
        self._client.log_batch(self._id, params=[Param(*item) for item in first.items()], tags=tags)
        if state in _ENDINGS:
            self._client.set_terminated(self._id, _ENDINGS[state])
        else:
            self._client.update_run(self._id, "RUNNING")
        self._shown = (submissions[-1].number, state)

    def _parameters(self, config: Any) -> dict[str, str]:
        return {key: str(value)[:6000] for key, value in flatten(config).items()}

    def _unsent(self, row: Record, saved: int) -> list[tuple[str, float, int, int]]:
        step, points = row["step"], []
        for name, value in row.items():
            if name in ("step", "time") or not isinstance(value, int | float):
                continue
            if name.startswith("live/"):
                wanted = self._sent.get((name, step)) != value
            else:
                marker = "eval_reward" if name.startswith("eval_") else "attempt"
                wanted = step <= saved and (marker, step) not in self._sent
            if wanted:
                points.append((name, float(value), int(row["time"] * 1000), step))
        return points

    def _send(self, points: list[tuple[str, float, int, int]]) -> None:
        from mlflow.entities import Metric

        points.sort(key=lambda point: point[0] in _MARKERS)  # last, so that a retry misses nothing
        for start in range(0, len(points), 1000):
            batch = points[start : start + 1000]
            metrics = [Metric(re.sub(r"[^\w./ -]", "_", name), *rest) for name, *rest in batch]
            self._client.log_batch(self._id, metrics=metrics)
            for name, value, _, step in batch:
                if name in _MARKERS or name.startswith("live/"):
                    self._sent[name, step] = value


def follow(run: Run, number: int, launch: str) -> None:
    """Keep `tracking.uri` up to date until the launch is over. A dead server is only logged."""
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
    submission = run.submission(number)
    mirror, due = Mirror(run, submission.config.tracking.uri or ""), 0.0
    while True:
        ending = submission.ending()
        last = ending is not None or launch in submission.marked("over")
        if last or time.monotonic() > due:
            try:
                mirror.sync(ending.state if ending else "running")
            except Exception as error:
                logging.getLogger("slurmrl").warning("MLflow is behind: %s", error)
            due = time.monotonic() + SYNC_SECONDS
        if last:
            return
        time.sleep(0.5)


if __name__ == "__main__":
    become_child()
    follow(Run(Path(sys.argv[1])), int(sys.argv[2]), sys.argv[3])

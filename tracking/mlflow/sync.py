"""Copies a run's JSON log to MLflow. It can be repeated, from anywhere, at any time.

MLflow cannot delete a point. So a step goes into the main curves only once a checkpoint holds it,
and until then shows under `live/`, where a restart may make the curve double back.
"""

import json
import os
import re
from urllib.parse import urlencode

from ...config.load import flatten
from ...config.schema import Config
from ...config.secrets import hide, hide_in_script, known_secrets
from ...protocol import files
from ...protocol.clock import awake_time
from ...protocol.run.directory import Run
from ...protocol.weights.checkpoints import saved_step
from .. import history
from ..log import Record
from .sample_table import IMAGE_FOLDER, SampleTable

# Shown under `live/` as soon as they are logged.
_LIVE = ("reward", "eval_reward", "loss", "eval_loss", "tokens_per_second")
_MARKERS = ("attempt", "eval_reward", "eval_loss")  # read back to learn what the server has
_ENDINGS = {"completed": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}
_TABLE, _TABLE_SECONDS = "samples.json", 60.0
_USERS_TEXT = re.compile(r"prompt_template|system_prompt|args\.|command|^cluster\.(setup|env)")
SYNC_SECONDS = 10.0

Point = tuple[str, float, int, int]
"""A metric's name, its value, the time in milliseconds, and the step."""


class Mirror:
    """One run's copy on one MLflow server. Each `sync` sends what the server lacks."""

    def __init__(self, run: Run, uri: str, name: str | None = None, is_own: bool = False) -> None:
        """A server that `is_own` is the user's private dashboard, and gets all of the run."""
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        # MLflow's own retries take minutes. The next sync is the retry.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
        from mlflow import MlflowClient

        self._run, self._name = run, name
        self._is_own, self._sends_text = is_own, False
        self.secrets: list[str] = []
        self._client = MlflowClient(uri)
        self._id: str | None = None
        self._sent: dict[tuple[str, int], float] = {}
        self._sent_state: tuple[int, str] | None = None
        self._experiment = ""
        self._sent_submissions: set[int] = set()
        self._sent_images: set[str] = set()
        self._table, self._table_is_stale, self._table_due = SampleTable(run), False, 0.0

    @property
    def ids(self) -> tuple[str, str] | None:
        """MLflow's ids of the experiment and the run, once the server has them."""
        return (self._experiment, self._id) if self._id else None

    @property
    def has_saved_steps(self) -> bool:
        """Whether the main curves have begun, which they do at the first checkpoint."""
        return any(name == "attempt" and step > 0 for name, step in self._sent)

    @property
    def has_rewards(self) -> bool:
        config = self._run.submissions()[0].config
        return config.has_rewards and not config.algorithm.is_offline

    def sync(self, state: str) -> None:
        """Bring the server up to date. `state` is the run's, as `status` names it."""
        config = self._run.submissions()[-1].config
        self._sends_text = self._is_own or config.tracking.send_samples is not False
        self.secrets = known_secrets(config)
        try:
            self._send_curves(state)
        except Exception:
            self._id = None  # the server may have lost the run, or taken what seemed to fail
            raise
        # Last, so that the curves arrive even where the server's artifact store is out of reach.
        if self._sends_text:
            self._send_files()
            self._send_samples(state)

    def _send_curves(self, state: str) -> None:
        saved = saved_step(self._run)  # before the rows: they are logged before a checkpoint
        rows = history.metrics(self._run)
        if self._id is None:
            self._open()
        if self._was_rewound():
            self._client.delete_run(self._id)
            self._id = None
            self._open()
        self._send_submission(state)
        for row in rows:
            row.update({f"live/{name}": row[name] for name in _LIVE if name in row})
        self._send([point for row in rows for point in self._unsent(row, saved)])

    def _open(self) -> None:
        """Find or create the run on the server, and read back which points it has."""
        config = self._run.submissions()[0].config
        name = config.tracking.experiment or config.name
        found = self._client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else self._client.create_experiment(name)
        runs = self._client.search_runs([experiment], f"tags.`slurmrl.id` = '{self._run.id}'")
        tags = {"slurmrl.id": self._run.id, "slurmrl.run_dir": str(self._run.root)}
        name = self._name or config.name
        remote = runs[0] if runs else self._client.create_run(experiment, None, tags, name)
        self._sent = {
            (point.key, point.step): point.value
            for name in (*_MARKERS, *(f"live/{name}" for name in _LIVE))
            for point in self._client.get_metric_history(remote.info.run_id, name)
        }
        self._experiment, self._id, self._sent_state = experiment, remote.info.run_id, None
        self._sent_submissions, self._table_is_stale, self._table_due = set(), True, 0.0
        self._sent_images = set()

    def _was_rewound(self) -> bool:
        """Whether the server has steps that a rewind gave up. Its run must then be rebuilt."""
        attempts = history.surviving_attempts(self._run)
        last_steps = {attempt.number: last for attempt, last in attempts}
        return any(
            number < max(last_steps, default=0) and step > last_steps.get(int(number), 0)
            for (name, step), number in self._sent.items()
            if name == "attempt"
        )

    def _send_submission(self, state: str) -> None:
        from mlflow.entities import Param, RunTag

        submissions = self._run.submissions()
        if self._sent_state == (submissions[-1].number, state):
            return
        first, last = (self._parameters(each.config) for each in (submissions[0], submissions[-1]))
        # Parameters cannot change, so what a resume changed becomes a tag.
        tags = [RunTag(f"resumed.{k}", value) for k, value in last.items() if first.get(k) != value]
        self._client.log_batch(self._id, params=[Param(*item) for item in first.items()], tags=tags)
        if state in _ENDINGS:
            self._client.set_terminated(self._id, _ENDINGS[state])
        else:
            self._client.update_run(self._id, "RUNNING")
        self._sent_state = (submissions[-1].number, state)

    def _parameters(self, config: Config) -> dict[str, str]:
        return {
            key: hide(str(value), self.secrets)[:6000]
            for key, value in flatten(config).items()
            if self._sends_text or isinstance(value, int | float) or not _USERS_TEXT.search(key)
        }

    def _unsent(self, row: Record, saved: int) -> list[Point]:
        """The row's points that are due. A step's marker stands for all its other metrics."""
        step, points = row["step"], []
        for name, value in row.items():
            if name in ("step", "time") or not isinstance(value, int | float):
                continue
            if name.startswith("live/"):
                wanted = self._sent.get((name, step)) != value
            else:
                evaluated = "eval_loss" if "eval_loss" in row else "eval_reward"
                marker = evaluated if name.startswith("eval_") else "attempt"
                wanted = step <= saved and (marker, step) not in self._sent
            if wanted:
                points.append((name, float(value), int(row["time"] * 1000), step))
        return points

    def _send(self, points: list[Point]) -> None:
        from mlflow.entities import Metric

        points.sort(key=lambda point: point[0] in _MARKERS)  # last, so that a retry misses nothing
        for start in range(0, len(points), 1000):
            batch = points[start : start + 1000]
            metrics = [Metric(re.sub(r"[^\w./ -]", "_", name), *rest) for name, *rest in batch]
            self._client.log_batch(self._id, metrics=metrics)
            for name, value, _, step in batch:
                if name in _MARKERS or name.startswith("live/"):
                    self._sent[name, step] = value

    def _send_files(self) -> None:
        for submission in self._run.submissions():
            if submission.number in self._sent_submissions:
                continue
            for path in (submission.config_path, submission.script_path):
                if content := files.read_bytes(path):
                    text = hide_in_script(content.decode(errors="replace"), self.secrets)
                    name = f"submission-{submission.number}/{path.name}"
                    self._client.log_text(self._id, text, name)
            self._sent_submissions.add(submission.number)

    def _send_samples(self, state: str) -> None:
        if state not in _ENDINGS and awake_time() < self._table_due:
            return
        self._table_is_stale |= self._table.update()
        if self._table_is_stale:
            for name in self._table.images() - self._sent_images:
                if (path := self._run.images / name).exists():  # or a crash has lost it
                    self._client.log_artifact(self._id, str(path), IMAGE_FOLDER)
                    self._sent_images.add(name)
            self._client.log_text(self._id, self._table.to_json(self.secrets), _TABLE)
            listed = json.dumps([{"path": _TABLE, "type": "table"}])
            self._client.set_tag(self._id, "mlflow.loggedArtifacts", listed)  # shown as a table
            self._table_is_stale, self._table_due = False, awake_time() + _TABLE_SECONDS


def chart_link(page: str, mirrors: list[Mirror]) -> str | None:
    """The address of MLflow's chart of these runs' rewards, or None if none is there yet.

    `page` is the address of MLflow's first page.
    """
    if not (present := [mirror for mirror in mirrors if mirror.ids]):
        return None
    experiments, runs = zip(*(mirror.ids for mirror in present if mirror.ids), strict=True)
    metric = "reward" if all(mirror.has_rewards for mirror in present) else "loss"
    metric = metric if all(mirror.has_saved_steps for mirror in present) else f"live/{metric}"
    query = {
        "runs": runs,
        "experiments": sorted(set(experiments)),
        "metric": metric,
        "plot_metric_keys": [metric],
    }
    encoded = {name: json.dumps(value, separators=(",", ":")) for name, value in query.items()}
    return f"{page}#/metric?{urlencode(encoded)}&x_axis=step"

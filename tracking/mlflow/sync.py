"""Copies a run to MLflow. It can be repeated, from anywhere, at any time.

No file records what was sent: a new `Mirror` learns that from the server.
"""

import json
import urllib.request
from contextlib import ExitStack
from functools import cached_property
from typing import Any
from urllib.parse import urlencode

from ...config.errors import BadInput
from ...config.schema import Config
from ...config.secrets import hide, hide_in_script, known_secrets
from ...protocol import files
from ...protocol.clock import awake_time
from ...protocol.run.directory import Run
from ...protocol.run.submission import Submission
from ...protocol.weights.checkpoints import saved_step
from .. import history
from ..feed import Attempts, parameters
from .curves import Curves
from .names import legal_name, legal_text
from .remote import RemoteRun, connect
from .sample_table import IMAGE_FOLDER, GalleryTable, SampleTable

_ENDINGS = {"completed": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}
_SAMPLES, _GALLERY, _TABLE_SECONDS = "samples.json", "evaluations.json", 60.0
_MOST_VALUE_CHARACTERS = 6000
_ANSWER_SECONDS = 5.0


def open_copy(run: Run, config: Config, in_job: bool) -> "Mirror":
    if not config.tracking.uri:
        raise BadInput("there is no tracking.uri")
    return Mirror(run, config.tracking.uri)


class Mirror:
    """One run's copy on one MLflow server. Each `sync` sends what the server lacks."""

    def __init__(self, run: Run, uri: str, name: str | None = None, is_own: bool = False) -> None:
        """A server that `is_own` is the user's private dashboard, and gets all of the run."""
        self._run, self._uri, self._name = run, uri, name
        self._is_own, self._sends_text = is_own, False
        self.secrets: list[str] = []
        self.ids: tuple[str, str] | None = None
        """MLflow's ids of the experiment and the run, once the server has them."""
        self.has_rewards = False
        self._submissions: list[Submission] = []
        self._curves: Curves | None = None

    @property
    def has_saved_steps(self) -> bool:
        return bool(self._curves and self._curves.has_saved_steps)

    @cached_property
    def _client(self) -> Any:
        return connect(self._uri)

    def sync(self, state: str) -> None:
        """Bring the server up to date. `state` is the run's, as `status` names it."""
        known = {each.number: each for each in self._submissions}  # whose configs are loaded
        self._submissions = [known.get(each.number, each) for each in self._run.submissions()]
        config = self._submissions[-1].config
        self._sends_text = self._is_own or config.tracking.send_samples is not False
        self.secrets = known_secrets(config)
        try:
            self._send(state)
        except Exception:
            if self.ids is None or self._remote.is_present():
                raise
            self._send(state)  # somebody, perhaps another sync, has just deleted the run

    def hangs(self) -> bool:
        """Whether the server times out. Any other error comes quickly, and a sync will name it."""
        health = f"{self._uri.rstrip('/')}/health"
        try:
            urllib.request.urlopen(health, timeout=_ANSWER_SECONDS).close()
        except Exception as error:
            return isinstance(getattr(error, "reason", error), TimeoutError)
        return False

    def close(self) -> str:
        """Nothing is left to write after a sync. Returns a link to the run's chart."""
        return chart_link(f"{self._uri.rstrip('/')}/", [self]) or self._uri

    def _send(self, state: str) -> None:
        saved = saved_step(self._run)  # before the rows: they are logged before a checkpoint
        attempts = history.surviving_attempts(self._run)
        curves, self._curves = self._open_curves(attempts), None  # none is kept after an error
        if state in _ENDINGS and self._sent_state != (self._submissions[-1].number, state):
            curves.feed.reread_damaged_logs()
        with ExitStack() as parts:  # they run last to first, each even if the one before has failed
            if self._sends_text:
                parts.callback(self._send_samples, state)
                parts.callback(self._send_files)
            parts.callback(self._send_submission, state)
            curves.send(attempts, saved)
            self._curves = curves

    def _open_curves(self, attempts: Attempts) -> Curves:
        """Return the curves of an MLflow run that is there, and that holds only surviving steps."""
        curves = self._curves
        if curves is None or not self._remote.is_present() or curves.has_lost_points():
            curves = self._open()
        if curves.was_rewound(attempts):
            self._client.delete_run(self._remote.id)
            curves = self._open()
        return curves

    def _open(self) -> Curves:
        config, self.ids, self._curves = self._submissions[0].config, None, None
        experiment, name = config.tracking.experiment or config.name, self._name or config.name
        self._remote = RemoteRun(self._client, self._run, experiment or "", name or "")
        self.ids = self._remote.experiment_id, self._remote.id
        self.has_rewards = config.has_rewards and not config.algorithm.is_offline
        self._sent_state: tuple[int, str] | None = None
        self._sent_submissions, self._sent_images = set[int](), set[str]()
        self._tables: dict[str, SampleTable | GalleryTable] = {
            _SAMPLES: SampleTable(self._run),
            _GALLERY: GalleryTable(self._run),
        }
        self._stale_tables, self._sent_tables, self._tables_due = {_SAMPLES}, set[str](), 0.0
        return Curves(self._remote, self.secrets)

    def _send_submission(self, state: str) -> None:
        from mlflow.entities import Param, RunTag

        remote, submissions = self._remote, self._submissions
        if self._sent_state == (submissions[-1].number, state):
            return
        first, last = (self._parameters(each.config) for each in (submissions[0], submissions[-1]))
        # Parameters cannot change, so those that are there stay, and a resume's become tags.
        params = (Param(legal_name(key), value) for key, value in first.items())
        remote.log("params", [param for param in params if param.key not in remote.data.params])
        resumed = {legal_name(f"resumed.{key}"): (key, value) for key, value in last.items()}
        tags = [
            RunTag(tag, value)
            for tag, (key, value) in resumed.items()
            if value != remote.data.tags.get(tag, first.get(key))
        ]
        remote.log("tags", tags)
        if state in _ENDINGS:
            self._client.set_terminated(remote.id, _ENDINGS[state])
        else:
            self._client.update_run(remote.id, "RUNNING")
        self._sent_state = (submissions[-1].number, state)

    def _parameters(self, config: Config) -> dict[str, str]:
        return {
            key: legal_text(hide(str(value), self.secrets), _MOST_VALUE_CHARACTERS)
            for key, value in parameters(config, self._sends_text).items()
        }

    def _send_files(self) -> None:
        for submission in self._submissions:
            if submission.number in self._sent_submissions:
                continue
            for path in (submission.config_path, submission.script_path):
                if content := files.read_bytes(path):
                    text = hide_in_script(content.decode(errors="replace"), self.secrets)
                    name = f"submission-{submission.number}/{path.name}"
                    self._client.log_text(self._remote.id, text, name)
            self._sent_submissions.add(submission.number)

    def _send_samples(self, state: str) -> None:
        if state not in _ENDINGS and awake_time() < self._tables_due:
            return
        self._stale_tables |= {name for name, table in self._tables.items() if table.update()}
        for name in sorted(self._stale_tables):
            self._send_table(name)
            self._stale_tables.remove(name)
            self._tables_due = awake_time() + _TABLE_SECONDS

    def _send_table(self, name: str) -> None:
        from mlflow.entities import RunTag

        client, remote_id, table = self._client, self._remote.id, self._tables[name]
        for image in table.images() - self._sent_images:
            if (path := self._run.images / image).exists():  # or a crash has lost it
                client.log_artifact(remote_id, str(path), IMAGE_FOLDER)
                self._sent_images.add(image)
        client.log_text(remote_id, table.to_json(self.secrets), name)
        self._sent_tables.add(name)
        listed = [{"path": each, "type": "table"} for each in sorted(self._sent_tables)]
        # The tag has them shown as tables. In a batch, it may race with another sync's.
        self._remote.log("tags", [RunTag("mlflow.loggedArtifacts", json.dumps(listed))])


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

"""The MLflow run that stands for one run directory: finding or creating it, and logging to it."""

import logging
import os
from itertools import count
from typing import Any, Literal

from ...protocol.run.directory import Run
from .names import legal_title

log = logging.getLogger("slurmrl.tracking")


def connect(uri: str) -> Any:
    """Return MLflow's client. It fails at once, since the next sync is the retry."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
    from mlflow import MlflowClient

    return MlflowClient(uri)


class RemoteRun:
    """Constructing one finds the run on the server, or creates it there."""

    def __init__(self, client: Any, run: Run, experiment: str, name: str) -> None:
        self.client, self._run = client, run
        self.experiment_id: str = self._open_experiment(experiment)
        # A copy has the original's id. It differs in its path, and unlike a move also in its inode.
        self._place = {
            "slurmrl.run_dir": os.fsencode(run.root).decode(errors="backslashreplace"),
            "slurmrl.inode": str(run.root.stat().st_ino),
        }
        if not (found := self._search()):
            tags = {"slurmrl.id": run.id, **self._place}
            created = client.create_run(self.experiment_id, None, tags, legal_title(name))
            found = self._search() or [created]
            for twin in found[1:]:  # another sync has created one at the same moment
                client.delete_run(twin.info.run_id)
        self.id: str = found[0].info.run_id
        self.data = found[0].data
        """The parameters and tags, as last read from the server."""
        self._refused: set[tuple[str, str]] = set()
        for key, value in self._place.items() - self.data.tags.items():
            client.set_tag(self.id, key, value)

    def is_present(self) -> bool:
        """Whether the server still has the run, and not as deleted. This refreshes `data`."""
        from mlflow.exceptions import MlflowException

        try:
            found = self.client.get_run(self.id)
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return False
            raise
        self.data = found.data
        return found.info.lifecycle_stage == "active"

    def log(self, kind: Literal["metrics", "params", "tags"], items: list[Any]) -> None:
        """Send the items in order. A name that this server refuses is left out, with a warning."""
        from mlflow.exceptions import MlflowException

        items = [item for item in items if (kind, item.key) not in self._refused]
        try:
            self.client.log_batch(self.id, **{kind: items})
        except MlflowException as error:
            if error.get_http_status_code() != 400 or not self.is_present():
                raise
            if len(items) > 1:  # it refuses a batch as a whole
                self.log(kind, items[: len(items) // 2])
                self.log(kind, items[len(items) // 2 :])
            elif kind != "params" or items[0].key not in self.data.params:  # not just a race
                self._refused.add((kind, items[0].key))
                log.warning("MLflow refuses %s of %s: %.300s", items[0].key, self._run.root, error)

    def _open_experiment(self, wanted: str) -> str:
        """A deleted experiment keeps its name, and restoring it would bring back all its runs. So
        the first name of `wanted`, `wanted-2`, ... that is not deleted takes its place."""
        from mlflow.exceptions import MlflowException

        for number in count(1):
            name = legal_title(f"{wanted}-{number}" if number > 1 else wanted)
            if (found := self.client.get_experiment_by_name(name)) is None:
                try:
                    found = self.client.get_experiment(self.client.create_experiment(name))
                except MlflowException:
                    if (found := self.client.get_experiment_by_name(name)) is None:
                        raise  # since it is not that another sync was quicker
            if found.lifecycle_stage == "active":
                break
        if number > 1:
            log.warning("MLflow's experiment %s is deleted, so the run is in %s", wanted, name)
        return found.experiment_id

    def _search(self) -> list[Any]:
        """The server's runs of this very directory, the newest first."""
        query = f"tags.`slurmrl.id` = '{self._run.id}'"
        found = self.client.search_runs([self.experiment_id], query)
        return [each for each in found if self._place.items() & each.data.tags.items()]

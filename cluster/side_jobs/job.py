"""Follows a side job, by combining its tasks' records with what the back end says."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from ...protocol import files
from ...protocol.run.side import JobFolder
from .. import backends
from ..backends.base import JobStatus
from ..node.child import describe_exit, tail

# These directives describe one particular job, and not the site.
_NOT_INHERITED = (
    "dependency", "signal", "job-name", "output", "error", "begin", "deadline", "nodelist",
)  # fmt: skip
_FILESYSTEM_LAG_SECONDS = 90


def for_side_job(overrides: Sequence[str]) -> list[str]:
    """Return `overrides`, after those that drop what only the run's job asked of Slurm."""
    return [*(f"cluster.sbatch.{name}=null" for name in _NOT_INHERITED), *overrides]


class SideJob:
    """A side job that has been launched. Any later command can open it by its folder."""

    def __init__(self, folder: Path) -> None:
        self._job = JobFolder(folder)
        if (launch := self._job.launch()) is None:
            raise files.Damaged(f"{folder} holds no job")
        self._refs = launch.job_refs(folder)
        self.job_id = (first := self._refs[0].job_id) and first.partition("_")[0]
        self._ended: dict[int, JobStatus] = {}
        self._result_missed_since: dict[int, float] = {}

    def tasks(self) -> list[JobStatus]:
        """Return each task's status. A task that has ended is either completed or failed."""
        answers = backends.query(
            {ref for index, ref in enumerate(self._refs) if not self._known_end(index)}
        )
        # The records are read again after the query, or a task could end between the two.
        tasks = [
            self._known_end(index) or self._unfinished(index, answers[ref])
            for index, ref in enumerate(self._refs)
        ]
        self._ended = {index: task for index, task in enumerate(tasks) if not task.is_alive}
        return tasks

    def wait(self, show: Callable[[list[JobStatus]], None] = lambda _: None) -> list[JobStatus]:
        """Return once every task has ended. `show` is called with each change."""
        began, shown = time.monotonic(), None
        while True:
            if (tasks := self.tasks()) != shown:
                show(shown := tasks)
            if not any(task.is_alive for task in tasks):
                return tasks
            time.sleep(min(0.5 + (time.monotonic() - began) / 30, 10))  # spare the controller

    def cancel(self) -> None:
        backends.cancel(replace(self._refs[0], job_id=self.job_id))

    def _known_end(self, index: int) -> JobStatus | None:
        if index not in self._ended and (ended := self._job.exit(index)) and not ended.code:
            self._ended[index] = JobStatus("completed", False, self._refs[index].job_id)
        return self._ended.get(index)

    def _unfinished(self, index: int, job: JobStatus) -> JobStatus:
        """Return the status of a task that has not recorded a success."""
        if job.state == "pending":
            return JobStatus("pending", True, job.job_id, job.reason)
        ended, log = self._job.exit(index), self._job.log(index)
        if ended and ended.code and not ended.was_told:
            return self._failed(job, f"it {describe_exit(ended.code)}", [log])
        if job.is_alive:
            # Only a queue knows that a task has started before the task writes its log.
            is_running = (job.job_id and job.is_known) or self._is_listed(log)
            reason = None if job.is_known else job.reason
            return JobStatus("running" if is_running else "pending", True, job.job_id, reason)
        if job.state == "completed":
            since = self._result_missed_since.setdefault(index, time.monotonic())
            if time.monotonic() - since < _FILESYSTEM_LAG_SECONDS:
                reason = "it has ended, but its result does not show yet"
                return JobStatus("running", True, job.job_id, reason)
        cause = f"{job.reason}: it {describe_exit(ended.code)}" if ended else str(job.reason)
        is_array = job.job_id != self.job_id
        return self._failed(job, cause, [log, self._job.slurm_log(index if is_array else 0)])

    def _failed(self, job: JobStatus, cause: str, logs: list[Path]) -> JobStatus:
        tails = [tail(log) for log in logs if self._is_listed(log)]
        error = "\n".join(filter(None, [cause, *tails]))
        return JobStatus("failed", False, job.job_id, error=error)

    def _is_listed(self, log: Path) -> bool:
        return log.name in files.list_names(self._job.folder)

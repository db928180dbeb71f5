"""How a submission stands, from the run directory and from Slurm. And asking it to stop."""

import re
import socket
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from ..protocol.files import Damaged
from ..protocol.run.directory import Run
from ..protocol.run.submission import Ending, Origin, Submission
from .backends.slurm import commands as slurm
from .node.child import tail

_CAUSES = {
    "CANCELLED": "was cancelled",
    "PREEMPTED": "was preempted, and not requeued",
    "TIMEOUT": "reached its time limit, and was not requeued",
    "OUT_OF_MEMORY": "ran out of host memory: raise cluster.memory_gb_per_gpu",
    "NODE_FAIL": "lost a node, and was not requeued",
    "BOOT_FAIL": "got a node that did not boot",
    "DEADLINE": "could not finish before its deadline",
}


@dataclass(frozen=True)
class JobState:
    state: str
    is_alive: bool
    """Processes may still run. That is so for a moment even after the ending is written."""
    job_id: str | None = None
    reason: str | None = None
    error: str | None = None
    is_known: bool = True
    job: slurm.Job | None = None
    """While it is in the queue."""


class Queue:
    """Slurm's answers. Those for many submissions can be fetched at once, to spare calls."""

    def __init__(self, submissions: Iterable[Submission] = ()) -> None:
        job_ids: list[str] = []
        self._ended: set[Path] = set()
        for submission in submissions:
            with suppress(OSError, Damaged):  # `job_state` raises it again, for that run alone
                if submission.ending():
                    self._ended.add(submission.folder)
                else:
                    job_ids += submission.job_ids()[-1:]
        self._jobs = slurm.query_all(job_ids)
        gone = [each for each, job in self._jobs.items() if job and job.state == "FORGOTTEN"]
        self._accounts = dict.fromkeys(gone) | slurm.accounts(gone)

    def job(self, submission: Submission, job_id: str) -> slurm.Job | None:
        if submission.folder in self._ended:
            return None
        return self._jobs[job_id] if job_id in self._jobs else slurm.query(job_id)

    def account(self, job_id: str) -> slurm.Job | None:
        accounts = self._accounts if job_id in self._accounts else slurm.accounts([job_id])
        return accounts.get(job_id)


def last_submission(run: Run) -> Submission:
    if not (submissions := run.submissions()):
        raise Damaged(f"{run.root} holds no submission: it is being created, or damaged")
    return submissions[-1]


def job_state(submission: Submission, queue: Queue | None = None) -> JobState:
    queue = queue or Queue()
    job_id, job = _find_job(submission, queue)
    # Only now, so that a run that ends meanwhile is not taken for one that vanished.
    if ending := submission.ending():
        return JobState(ending.state, job is not None and job.is_alive, job_id, error=ending.error)
    if job is None:
        state = "running" if submission.marked("began") else "pending"
        source = "squeue" if job_id else f"its host, {submission.origin.host}"
        return JobState(state, True, job_id, f"as last seen: cannot ask {source}", is_known=False)
    if job.is_alive:
        state = "pending" if job.is_waiting else "running"
        return JobState(state, True, job_id, job.reason or None, job=job)
    if job_id is None:
        return JobState("stopped", False, None, "the command that ran it was killed")
    logs = [log for log in submission.job_logs() if log.stem.endswith(f"-{job_id}")]
    if job.state == "FORGOTTEN":
        job = queue.account(job_id) or _job_by_its_log(submission, job_id, logs)
    cause = _CAUSES.get(job.state, "ended without a result")
    if job.has_failed:
        end = "".join(f" The end of {log}:\n{tail(log)}" for log in logs)
        return JobState("failed", False, job_id, error=f"the job {cause} ({job.state}).{end}")
    return JobState("stopped", False, job_id, f"the job {cause} ({job.state})")


def _job_by_its_log(submission: Submission, job_id: str, logs: list[Path]) -> slurm.Job:
    """Without accounts. Slurm notes in the log when it ends a job, and why."""
    if not logs:  # it never left the queue, or the user has its log written elsewhere
        return slurm.Job("FAILED" if submission.marked("stillborn") else "CANCELLED")
    # What ended an earlier launch of the same job says nothing of the last.
    text = tail(logs[0], lines=200).rpartition(" begins from step ")[2]
    notes = re.findall(rf"\*\*\* JOB {job_id} ON \S+ CANCELLED AT \S+ (?:DUE TO (\w+))?", text)
    if not notes:
        return slurm.Job("OUT_OF_MEMORY" if re.search("oom.kill", text) else "FAILED")
    if notes[-1] == "JOB" and submission.marked("stillborn"):  # it requeued itself, and gave up
        return slurm.Job("FAILED")
    return slurm.Job({"TIME": "TIMEOUT", "NODE": "NODE_FAIL"}.get(notes[-1], "CANCELLED"))


def request_stop(submission: Submission, now: bool) -> None:
    submission.request_stop(now)
    state = job_state(submission)
    if state.job_id and state.state == "pending" and state.is_known:
        slurm.cancel(state.job_id)
        submission.end(Ending("stopped"))
    elif now and not state.is_known:
        submission.end(Ending("stopped"))  # agents that are still there end when they see it
    cancel_extras(submission, keep=0, only_waiting=True)


def live_extras(submission: Submission) -> dict[int, JobState]:
    states = extra_states(submission, Queue(submission.extras().values()))
    return {i: state for i, state in states.items() if state.state in ("pending", "running")}


def extra_states(submission: Submission, queue: Queue) -> dict[int, JobState]:
    extras = submission.extras().items()
    return {index: job_state(extra, queue) for index, extra in extras if extra.is_frozen()}


def cancel_extras(submission: Submission, keep: int, only_waiting: bool = False) -> None:
    """Those still in the queue go first."""
    live = sorted(live_extras(submission).items(), key=lambda item: item[1].state == "pending")
    for index, state in live[keep:]:
        if state.state == "pending" and state.job_id:
            slurm.cancel(state.job_id)
        elif not only_waiting:
            submission.extra(index).end(Ending("stopped"))


def _find_job(submission: Submission, queue: Queue) -> tuple[str | None, slurm.Job | None]:
    if not (job_ids := submission.job_ids()):
        return None, _command_as_job(submission.origin)  # local, or about to call sbatch
    job = queue.job(submission, job_ids[-1])
    if job and not job.is_alive and submission.job_ids() != job_ids:
        return _find_job(submission, queue)  # it has just submitted its successor
    return job_ids[-1], job


def _command_as_job(origin: Origin) -> slurm.Job | None:
    if origin.host != socket.gethostname():
        return None
    try:
        process = psutil.Process(origin.pid)
        same = abs(process.create_time() - origin.process_started) < 2
        return slurm.Job("RUNNING" if same and process.status() != "zombie" else "FORGOTTEN")
    except psutil.Error:
        return slurm.Job("FORGOTTEN")

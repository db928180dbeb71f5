"""How a submission stands, from the run directory and from Slurm. And asking it to stop."""

import socket
from dataclasses import dataclass

import psutil

from ..protocol.submission import Ending, Origin, Submission
from . import slurm
from .child import tail


@dataclass(frozen=True)
class JobState:
    state: str
    is_alive: bool
    """Processes may still run. That is so for a moment even after the ending is written."""
    job_id: str | None = None
    reason: str | None = None
    error: str | None = None
    is_known: bool = True


def job_state(submission: Submission) -> JobState:
    job_id, job = _find_job(submission)
    # Only now, so that a run that ends meanwhile is not taken for one that vanished.
    if ending := submission.ending():
        return JobState(ending.state, job is not None and job.is_alive, job_id, error=ending.error)
    if job is None:
        state = "running" if submission.marked("began") else "pending"
        source = "squeue" if job_id else f"its host, {submission.origin.host}"
        return JobState(state, True, job_id, f"as last seen: cannot ask {source}", is_known=False)
    if job.is_alive:
        return JobState(
            "pending" if job.is_waiting else "running", True, job_id, job.reason or None
        )
    if job.has_failed or (submission.marked("stillborn") and job.state == "FORGOTTEN"):
        logs = "".join(f" The end of {log}:\n{tail(log)}" for log in submission.job_logs()[-1:])
        return JobState("failed", False, job_id, error=f"the job ended without a result.{logs}")
    return JobState("stopped", False, job_id, "the job was cancelled or killed")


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
    frozen = {index: extra for index, extra in submission.extras().items() if extra.is_frozen()}
    states = {index: job_state(extra) for index, extra in frozen.items()}
    return {i: state for i, state in states.items() if state.state in ("pending", "running")}


def cancel_extras(submission: Submission, keep: int, only_waiting: bool = False) -> None:
    """Those still in the queue go first."""
    live = sorted(live_extras(submission).items(), key=lambda item: item[1].state == "pending")
    for index, state in live[keep:]:
        if state.state == "pending" and state.job_id:
            slurm.cancel(state.job_id)
        elif not only_waiting:
            submission.extra(index).end(Ending("stopped"))


def _find_job(submission: Submission) -> tuple[str | None, slurm.Job | None]:
    if not (job_ids := submission.job_ids()):
        return None, _command_as_job(submission.origin)  # local, or about to call sbatch
    job = slurm.query(job_ids[-1])
    if job and not job.is_alive and submission.job_ids() != job_ids:
        return _find_job(submission)  # it has just submitted its successor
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

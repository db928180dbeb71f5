"""Tells how a submission stands, from its run directory and its back end, and stops it."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from ..protocol.files import Damaged
from ..protocol.run.directory import Run
from ..protocol.run.submission import Ending, JobRef, Submission
from . import backends
from .backends.base import JobStatus


class Queue:
    """The back ends' answers about many submissions, fetched at once to spare the scheduler."""

    def __init__(self, submissions: Iterable[Submission] = ()) -> None:
        self._answers: dict[JobRef, JobStatus] = {}
        unfinished = []
        for submission in submissions:
            with suppress(OSError, Damaged):  # `job_state` raises it again, for that run alone
                job = submission.job_ref()
                if ending := submission.ending():  # then there is no need to ask
                    self._answers[job] = JobStatus(ending.state, False, job.job_id)
                else:
                    unfinished.append(job)
        self._answers |= backends.query(unfinished)

    def status(self, job: JobRef) -> JobStatus:
        return self._answers.get(job) or backends.query([job])[job]


def last_submission(run: Run) -> Submission:
    if not (submissions := run.submissions()):
        raise Damaged(f"{run.root} holds no submission: it is being created, or damaged")
    return submissions[-1]


def job_state(submission: Submission, queue: Queue | None = None) -> JobStatus:
    """Return the submission's status. Only its run directory can say that it has completed."""
    job = submission.job_ref()
    status = (queue or Queue()).status(job)
    # The ending is read last, so that a run that ends meanwhile is not taken for one that vanished.
    if ending := submission.ending():
        is_alive = status.is_alive and status.is_known
        return JobStatus(ending.state, is_alive, job.job_id, error=ending.error)
    if not status.is_known:
        status = replace(status, reason=f"as last seen: {status.reason}")
        return status if submission.marked("began") else replace(status, state="pending")
    if status.is_alive:
        return status
    if submission.job_ref() != job:  # the job has just submitted its successor
        return job_state(submission, queue)
    status = backends.backend_of(job).explain_end(submission, status)
    return replace(status, state="stopped") if status.state == "completed" else status


def request_stop(submission: Submission, now: bool) -> None:
    """Ask the agents to stop, after a save unless `now`. A job that still waits is cancelled."""
    submission.request_stop(now)
    status = job_state(submission)
    if status.state == "pending" and status.is_known:
        backends.cancel(submission.job_ref())
        submission.end(Ending("stopped"))
    elif now and not status.is_known:
        submission.end(Ending("stopped"))  # agents that are still there end when they see it
    cancel_extras(submission, keep=0, only_waiting=True)


def extra_states(submission: Submission, queue: Queue) -> dict[int, JobStatus]:
    """Return the status of each extra rollout node's job, by the node's number."""
    extras = submission.extras().items()
    return {index: job_state(extra, queue) for index, extra in extras if extra.is_frozen()}


def live_extras(submission: Submission) -> dict[int, JobStatus]:
    """Return the status of those extra nodes that are pending or running."""
    found = extra_states(submission, Queue(submission.extras().values()))
    return {i: status for i, status in found.items() if status.state in ("pending", "running")}


def cancel_extras(submission: Submission, keep: int, only_waiting: bool = False) -> None:
    """End all but `keep` of the extra nodes. Those that are still in the queue go first."""
    live = sorted(live_extras(submission).items(), key=lambda item: item[1].state == "pending")
    for index, status in live[keep:]:
        if status.state == "pending" and status.job_id:
            backends.cancel(submission.extra(index).job_ref())
        elif not only_waiting:
            submission.extra(index).end(Ending("stopped"))

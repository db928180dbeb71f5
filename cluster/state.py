"""Tells how a submission stands, from its run directory and its back end, and stops it."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from ..config.errors import BadInput
from ..protocol import files
from ..protocol.files import Damaged
from ..protocol.run.directory import Run, distinct
from ..protocol.run.stages import ParentWeights
from ..protocol.run.submission import Ending, JobRef, Submission
from . import backends
from .backends.base import SUSPENDED, JobStatus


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


def newest_jobs(runs: Iterable[Run]) -> list[tuple[Run, Submission, JobStatus]]:
    """Return each run once, with its last submission and how that stands."""
    jobs = {run: last_submission(run) for run in distinct(runs)}
    queue = Queue(jobs.values())
    return [(run, submission, job_state(submission, queue)) for run, submission in jobs.items()]


def job_state(submission: Submission, queue: Queue | None = None) -> JobStatus:
    """Return the submission's status. Only its run directory can say that it has completed."""
    job = submission.job_ref()
    status = (queue or Queue()).status(job)
    if not job.job_id and job.place != "copied":
        status = _without_id(submission, job, status)
    # The ending is read last, so that a run that ends meanwhile is not taken for one that vanished.
    if ending := submission.ending():
        is_alive = status.is_alive and status.is_known
        return JobStatus(ending.state, is_alive, status.job_id, error=ending.error)
    if not status.is_known:
        status = replace(status, reason=f"as last seen: {status.reason}")
        return status if submission.marked("began") else replace(status, state="pending")
    if status.is_alive and job.place == "moved":
        return replace(status, reason=f"the run was moved, but its job looks in {job.folder}")
    if status.is_alive:
        if submission.marked("queued") and not submission.keeper():
            status = replace(status, state="pending", reason="waits for earlier local runs")
        return _behind_parent(submission, status, queue)
    if submission.job_ref() != job:  # the job has just submitted its successor
        return job_state(submission, queue)
    status = backends.backend_of(job).explain_end(submission, status)
    return replace(status, state="stopped") if status.state == "completed" else status


def awaited_parent(submission: Submission) -> ParentWeights | None:
    """Return the weights that a stage's job was told to wait for, until it has taken them."""
    if not submission.marked("waits"):
        return None
    return ParentWeights.awaited_by(Run(submission.run_dir))


def _behind_parent(submission: Submission, status: JobStatus, queue: Queue | None) -> JobStatus:
    """Say what a stage waits for. A local one counts as pending too, though its command runs."""
    if (weights := awaited_parent(submission)) is None:
        return status
    parent = weights.run.root
    if weights.is_gone():
        return replace(status, reason=f"it will fail, since {parent} has been moved or deleted")
    state = job_state(last_submission(weights.run), queue).state
    if state in ("pending", "running"):
        reason = f"waits for {parent}, which is {state}"
        return replace(status, state="pending", reason=reason, start=None)
    if weights.are_saved():
        return status
    return replace(status, reason=f"it will fail, unless {parent}, which has {state}, is resumed")


def _without_id(submission: Submission, job: JobRef, command: JobStatus) -> JobStatus:
    """Return the status of a job that is known only by its command, which may not be all of it."""
    has_ended = submission.ending() is not None
    if not has_ended and command.is_alive and command.is_known:
        return command
    if keeper := submission.keeper():
        ref = replace(job, **vars(keeper))
        if (status := backends.query([ref])[ref]).is_alive and status.is_known:
            return replace(status, reason="its command was killed, so it saves and stops")
    if has_ended:  # a notebook or a sweep outlives its runs
        return replace(command, is_alive=False)
    if files.exists(submission.script_path):  # the command may have been killed after sbatch
        try:
            found = backends.backend_for(submission.config).find(submission)
        except BadInput as error:
            return JobStatus("pending", True, reason=str(error), is_known=False)
        if found and found.job_id:
            with suppress(OSError):  # a reader may have no right to write
                submission.record_job(found.job_id, found.cluster)
            return backends.query([found])[found]
    return command


def dequeue(submission: Submission, even_if_suspended: bool = False) -> None:
    """Cancel a job that waits, and so cannot see in the run directory that it should end."""
    if (job := submission.job_ref()).job_id:
        status = backends.query([job])[job]
        if status.state == "pending" or (even_if_suspended and status.reason == SUSPENDED):
            if not submission.ending():  # first, so that it holds even if Slurm does not answer
                submission.end(Ending("stopped"))
            backends.cancel(job)


def request_stop(submission: Submission, now: bool) -> None:
    """Ask the agents to stop, after a save unless `now`. A job that still waits is cancelled."""
    submission.request_stop(now)
    dequeue(submission, even_if_suspended=now)
    if now and not job_state(submission).is_known:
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
        if not only_waiting:
            submission.extra(index).end(Ending("stopped"))
        if status.state == "pending" or status.reason == SUSPENDED:
            dequeue(submission.extra(index), even_if_suspended=True)

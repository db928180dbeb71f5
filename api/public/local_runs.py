"""Keeps local runs going while the caller does other things, as a scheduler would.

They take turns in the order of their submission, since each expects to have the machine's GPUs.
"""

import threading
import time
from contextlib import suppress

from ...protocol.run.directory import Run
from ...protocol.run.submission import Ending, Submission
from ..control import RunningJob

_POLL_SECONDS = 0.3
_queue: list[tuple[Submission, RunningJob]] = []
_changed = threading.Condition()


def run_if_local(run: Run, submission: Submission) -> None:
    """Queue a submission that no scheduler has taken. When this process ends, a run that is
    training saves and stops."""
    if submission.job_ids():
        return
    with _changed:
        if _queue:
            submission.mark("queued", "locally")
        _queue.append((submission, RunningJob(run, submission)))
        if not _thread.is_alive():
            _thread.start()
        _changed.notify()


def _serve() -> None:
    """This never returns, because a job's processes end with the thread that started them."""
    while True:
        with _changed:
            _changed.wait_for(lambda: _queue)
            waiting = list(_queue)
        for position, (submission, job) in enumerate(waiting):
            if _has_ended(submission, job, has_turn=position == 0):
                _queue.remove((submission, job))
        time.sleep(_POLL_SECONDS)


def _has_ended(submission: Submission, job: RunningJob, has_turn: bool) -> bool:
    try:
        if has_turn:
            return job.poll() is not None
        if submission.stop_request() and not submission.keeper():
            submission.end(Ending("stopped"))
        return submission.ending() is not None
    except Exception as error:  # one run's trouble must not hold up the others
        with suppress(OSError):
            submission.end(Ending("failed", str(error)))
        return True


_thread = threading.Thread(target=_serve, name="slurmrl-local-runs", daemon=True)

"""A process beside the trainer that keeps one copy of the run current until the launch is over."""

import logging
import os
import sys
import threading
import time
from pathlib import Path

from ...config.secrets import hide
from ...protocol.run.directory import Run
from ...protocol.run.submission import Submission
from ...runtime.children import become_child
from .destinations import DESTINATIONS, SYNC_SECONDS, Destination, RunCopy

log = logging.getLogger("slurmrl")


def follow(run: Run, submission: Submission, launch: str, destination: Destination) -> None:
    """Sync until the launch is over, and then once more, unless the server hangs."""
    copy, over = destination.open(run, submission.config, in_job=True), threading.Event()
    # In a thread, so that a request that hangs cannot keep the job's nodes.
    arguments = (copy, destination.title, submission, over)
    syncing = threading.Thread(target=_keep_syncing, args=arguments, daemon=True)
    syncing.start()
    while launch not in submission.marked("over"):
        time.sleep(0.5)
    over.set()
    if copy.hangs():
        _warn(destination.title, "its server does not answer")
    else:
        syncing.join()


def _keep_syncing(copy: RunCopy, title: str, submission: Submission, over: threading.Event) -> None:
    is_behind = False
    while True:
        is_last = over.is_set()
        try:
            ending = submission.ending()
            copy.sync(ending.state if ending else "running")
            if is_last:
                copy.close()
            if is_behind:
                log.info("%s has caught up", title)
            is_behind = False
        except Exception as error:
            if is_last or not is_behind:
                _warn(title, hide(str(error), copy.secrets))
            is_behind = True
        if is_last:
            return
        over.wait(SYNC_SECONDS)


def _warn(title: str, cause: str) -> None:
    advice = "If it still is when the job has ended, use `dispatch_job dashboard RUN --push`"
    log.warning("%s is behind. %s. The cause: %s", title, advice, cause)


if __name__ == "__main__":
    become_child()
    opened = Run(Path(sys.argv[1]))
    follow(opened, opened.submission(int(sys.argv[2])), sys.argv[3], DESTINATIONS[sys.argv[4]])
    os._exit(0)  # a clean exit would wait for the libraries' own threads

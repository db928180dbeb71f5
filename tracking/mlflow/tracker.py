"""The process beside the trainer that keeps `tracking.uri` up to date until the launch is over."""

import logging
import os
import sys
import threading
import time
import urllib.request
from pathlib import Path

from ...config.secrets import hide
from ...protocol.run.directory import Run
from ...protocol.run.submission import Submission
from ...runtime.children import become_child
from .sync import SYNC_SECONDS, Mirror

log = logging.getLogger("slurmrl")
_ANSWER_SECONDS = 5.0


def follow(run: Run, submission: Submission, launch: str) -> None:
    """Sync until the launch is over, and then once more, unless the server hangs."""
    uri, over = submission.config.tracking.uri or "", threading.Event()
    # In a thread, so that a request that hangs cannot keep the job's nodes.
    syncing = threading.Thread(target=_keep_syncing, args=(run, submission, over), daemon=True)
    syncing.start()
    while launch not in submission.marked("over"):
        time.sleep(0.5)
    over.set()
    if _hangs(uri):
        _warn(f"{uri} does not answer")
    else:
        syncing.join()


def _keep_syncing(run: Run, submission: Submission, over: threading.Event) -> None:
    mirror, is_behind = Mirror(run, submission.config.tracking.uri or ""), False
    while True:
        is_last = over.is_set()
        try:
            ending = submission.ending()
            mirror.sync(ending.state if ending else "running")
            if is_behind:
                log.info("MLflow has caught up")
            is_behind = False
        except Exception as error:
            if is_last or not is_behind:
                _warn(hide(str(error), mirror.secrets))
            is_behind = True
        if is_last:
            return
        over.wait(SYNC_SECONDS)


def _warn(cause: str) -> None:
    advice = "If it still is when the job has ended, use `dispatch_job dashboard RUN --push`"
    log.warning("MLflow is behind. %s. The cause: %s", advice, cause)


def _hangs(uri: str) -> bool:
    """Whether the server times out. Any other error comes quickly, and the sync will name it."""
    try:
        urllib.request.urlopen(f"{uri.rstrip('/')}/health", timeout=_ANSWER_SECONDS).close()
    except Exception as error:
        return isinstance(getattr(error, "reason", error), TimeoutError)
    return False


if __name__ == "__main__":
    become_child()
    opened = Run(Path(sys.argv[1]))
    follow(opened, opened.submission(int(sys.argv[2])), sys.argv[3])
    os._exit(0)  # a clean exit would wait for MLflow's own threads

"""The reasons to save and end before the last step: a request, or the job's time limit."""

import logging
from typing import Literal

from ..protocol.exchange.mailbox import seconds_left
from ..runtime.process import Process

log = logging.getLogger("slurmrl")
_EXIT_SECONDS = 10.0


class Interrupted(Exception):
    """The run is `stopped` until the user resumes it, or `left` for another job to go on with."""

    def __init__(self, result: Literal["stopped", "left"], reason: str) -> None:
        log.info("saving and ending: %s", reason)
        self.result = result


class Interruptions:
    """Watches for stop requests, and learns from the steps so far how early to leave a job."""

    def __init__(self, process: Process) -> None:
        self._submission, self._assignment = process.submission, process.assignment
        self._scratch = process.scratch
        self._longest_step = self._longest_evaluation = 0.0

    def note_step(self, seconds: float) -> None:
        self._longest_step = max(self._longest_step, seconds)

    def note_evaluation(self, seconds: float) -> None:
        self._longest_evaluation = max(self._longest_evaluation, seconds)

    def check(self, save_seconds: float) -> None:
        """Raise `Interrupted` on request, or if one more step and a save might not end in time."""
        # `stop --now` ("abort") must not begin a save. The node's agent ends this process instead.
        if self._submission.stop_request() == "stop":
            raise Interrupted("stopped", "a stop was requested")
        if self._assignment.launch in self._submission.marked("leave"):
            raise Interrupted("left", "the job was told to end")
        margin = _EXIT_SECONDS
        if self._longest_step:  # before the first step there is nothing to save
            margin += 1.5 * (self._longest_step + self._longest_evaluation) + 2 * save_seconds
        if margin > seconds_left(self._scratch):
            raise Interrupted("left", "the job's time limit is near")

"""The life of a rank or a worker: its start, its reports to the node's agent, and its end."""

import faulthandler
import gc
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from ..config.errors import BadInput, Fatal, OutOfMemory, WorkersNeedRoom
from ..protocol import files
from ..protocol.clock import awake_time
from ..protocol.exchange.mailbox import Assignment, Mailbox, Status
from ..protocol.exchange.tickets import Pointer
from ..protocol.run.attempt import Failure
from ..protocol.run.directory import Run
from .children import become_child

log = logging.getLogger("slurmrl")
_LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "NCCL")


class Process:
    """What a rank or a worker knows of itself: its run, its config, and its link to the agent."""

    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        run = Run(Path(assignment.run_dir))
        self.submission = run.submission(assignment.submission)
        self.run = run.as_of(self.submission.job(assignment.extra))
        self.config = self.run.with_frozen_code(self.submission.job(assignment.extra))
        self.scratch = Path(assignment.scratch)
        self.status = Status()
        self._mailbox = Mailbox(self.scratch, assignment.name)
        self._reported = 0.0
        self._pointer: tuple[bytes | None, Pointer | None] = (None, None)
        self._started = self._last_stage = awake_time()

    @contextmanager
    def importing(self) -> Iterator[None]:
        """For the slow imports, which would load SciPy for object detection and audio alone.
        Afterwards the user's own code can still import it."""
        sys.modules.setdefault("scipy", None)  # type: ignore[arg-type]
        yield
        if sys.modules["scipy"] is None:
            del sys.modules["scipy"]
        self.log_stage("importing")

    def log_stage(self, stage: str) -> None:
        """Log that a stage of the start has just ended, so the log shows where the seconds go."""
        before, now = self._last_stage, awake_time()
        self._last_stage = now
        log.info("start: %s took %.1f s, at %.1f s", stage, now - before, now - self._started)

    def report(self, **changes: Any) -> None:
        """Show the agent that the main thread is moving, and tell it what has changed."""
        status = replace(self.status, **changes)
        if status != self.status or awake_time() - self._reported > 0.5:
            self.status, self._reported = replace(status, beat=status.beat + 1), awake_time()
            self._mailbox.report(self.status)

    def pointer(self) -> Pointer | None:
        """Return the trainer's latest pointer, from the copy that the agent keeps on the node."""
        path = self.scratch / "LATEST"
        if (content := files.read_listed(path)) != self._pointer[0]:
            parsed = files.parse_record(content, Pointer.from_fields, path) if content else None
            self._pointer = (content, parsed)
        return self._pointer[1]


def serve(main: Callable[[Process], None]) -> NoReturn:
    """Run `main` as a rank or a worker, report its failure to the agent, and exit.

    Call this before any slow import, so that the agent hears from the process early.
    """
    become_child()
    faulthandler.enable()
    sys.setswitchinterval(0.0005)  # threads that move weights must not queue for the interpreter
    faulthandler.register(signal.SIGUSR2)
    # Imports are most of a restart. Other libraries import these two if they can, to no purpose.
    sys.modules.update(dict.fromkeys(("mlflow", "sklearn")))  # type: ignore[arg-type]
    gc.set_threshold(50_000)  # imports, like decoding steps, make objects by the thousand
    assignment = files.read_record(Path(sys.argv[1]), Assignment.from_fields)
    assert assignment is not None
    process = Process(assignment)
    process.report()
    try:
        main(process)
    except BaseException as error:
        process.report(failure=vars(describe(error, process.status.step)))
        try:
            traceback.print_exc()
        finally:
            os._exit(1)  # a clean exit could wait for ever on the other ranks
    os._exit(0)


def describe(error: BaseException, step: int | None = None) -> Failure:
    """Classify an error, so that the agent can tell whether and how to restart."""
    if files.is_disk_full(error):
        return Failure(
            f"the disk or quota is full: {error}. Free some space, then resume.", "fatal"
        )
    if isinstance(error, Fatal | BadInput):
        return Failure(str(error), "fatal", step)
    if isinstance(error, OutOfMemory | WorkersNeedRoom):
        return Failure(str(error), "memory" if isinstance(error, OutOfMemory) else "room", step)
    lost_peer = type(error).__name__.startswith("Dist") or any(t in str(error) for t in _LOST_PEER)
    trace = "".join(traceback.format_exception(error, limit=-6)).rstrip()
    return Failure(trace, "peer" if lost_peer else "raised", step)

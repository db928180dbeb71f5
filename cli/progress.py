"""Staying with a run until it ends: a line per step, and then how it ended."""

import shlex
import signal
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from statistics import median

from ..cluster.backends.local import LocalJob
from ..cluster.state import job_state
from ..config.durations import format_duration
from ..config.errors import Fatal
from ..protocol.files import Damaged
from ..protocol.run.attempt import Attempt
from ..protocol.run.directory import Run
from ..protocol.run.submission import Submission
from ..tracking.log import Record, Tail
from .status import gist

_POLL_SECONDS = 0.3
_SQUEUE_SECONDS = 10.0


class Progress:
    def __init__(self, run: Run, submission: Submission) -> None:
        self._run, self._submission = run, submission
        self._following: tuple[Attempt, Tail, Tail] | None = None
        self._step_seconds: deque[float] = deque(maxlen=9)

    def show(self) -> None:
        self._show_new_lines()
        with suppress(Damaged):  # it is for the agent to end the run, and to say why
            self._follow_newest_attempt()

    def _follow_newest_attempt(self) -> None:
        attempt = self._run.attempt(self._run.highest_attempt())
        previous, record = self._following and self._following[0], attempt.record()
        if record is None or record.submission != self._submission.number:
            return
        if not previous or previous.number < attempt.number:
            if previous and (failure := previous.failure()):
                print(gist(failure.message), file=sys.stderr)
            print(record.note or f"Attempt {attempt.number} starts from step {record.step}.")
            self._following = (attempt, Tail(attempt.metrics), Tail(attempt.warnings))
            self._show_new_lines()

    def _show_new_lines(self) -> None:
        if self._following:
            for row in self._following[1].records():
                print(self._step_line(row) if "loss" in row else evaluation_line(row))
            for warning in self._following[2].records():
                print(f"warning: {warning['text']}", file=sys.stderr)
        sys.stdout.flush()

    def _step_line(self, row: Record) -> str:
        steps = self._submission.config.trainer.steps
        self._step_seconds.append(row["step_seconds"])
        left = format_duration(median(self._step_seconds) * (steps - row["step"]))
        name = "reward" if self._submission.config.has_rewards and "reward" in row else "loss"
        return (
            f"step {row['step']:>{len(str(steps))}}/{steps}  {name} {row[name] or 0:.3f}  "
            f"{row['tokens_per_second']:,.0f} tokens/s  {left} left"
        )


def evaluation_line(row: Record) -> str:
    scores = {k: v for k, v in row.items() if k.startswith("eval_reward") and v is not None}
    if "eval_loss" in row:
        own = [
            f"{k} {row[k]:.3f}" for k in ("eval_loss", "eval_accuracy") if row.get(k) is not None
        ]
        return f"evaluation of step {row['step']}: {', '.join(own)}"
    named = [f"{name.rpartition('/')[2]} {value:.3f}" for name, value in scores.items()]
    return f"evaluation of step {row['step']}: {', '.join(named if len(named) > 2 else named[:1])}"


def follow(run: Run, submission: Submission) -> None:
    progress = Progress(run, submission)
    if submission.job_ids():
        is_alive = _ask_slurm_sparingly(submission)
    else:
        is_alive = LocalJob(run, submission).is_alive
        signal.signal(signal.SIGINT, lambda *_: _interrupt(submission))
    try:
        while is_alive():
            progress.show()
            time.sleep(_POLL_SECONDS)
    except KeyboardInterrupt:
        print("\nThe job goes on. `dispatch_job stop` ends it.", file=sys.stderr)
        raise
    progress.show()
    state = job_state(submission)
    if state.state == "failed":
        raise Fatal(f"the run failed: {state.error}")
    if state.state == "completed":
        print(f"Completed. The model is in {run.export}")
    else:
        print(f"Stopped. To go on: dispatch_job resume {shlex.quote(str(run.root))}")


def _interrupt(submission: Submission) -> None:
    again = submission.stop_request() is not None
    submission.request_stop(now=again)
    message = "Stopping now." if again else "Saving, then stopping. Ctrl-C again stops at once."
    print(f"\n{message}", file=sys.stderr)


def _ask_slurm_sparingly(submission: Submission) -> Callable[[], bool]:
    due = 0.0

    def is_alive() -> bool:
        nonlocal due
        if time.monotonic() < due and not submission.ending():
            return True
        due = time.monotonic() + _SQUEUE_SECONDS
        return job_state(submission).is_alive

    return is_alive

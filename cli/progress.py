"""Staying with a run until it ends: a line per step, and then how it ended."""

import shlex
import signal
import sys
import time
from collections import deque
from contextlib import suppress
from itertools import islice
from statistics import median

from ..api.control import RunningJob
from ..config.durations import format_duration
from ..config.errors import Fatal
from ..protocol.files import Damaged
from ..protocol.run.attempt import Attempt
from ..protocol.run.directory import Run
from ..protocol.run.submission import Submission
from ..tracking.log import Record, Tail
from .status import gist

_POLL_SECONDS = 0.3
_MOST_PARTS = 4


class Progress:
    """Prints what a submission's attempts log, moving on to each new one as it begins."""

    def __init__(self, run: Run, submission: Submission) -> None:
        self._run, self._submission = run, submission
        self._following: tuple[Attempt, Tail, Tail] | None = None
        """The attempt that is shown, with the tails of its metrics and of its warnings."""
        self._step_seconds: deque[float] = deque(maxlen=9)

    def show(self) -> None:
        """Print what is new since the last call."""
        self._show_new_lines()
        with suppress(Damaged):  # it is for the agent to end the run, and to say why
            self._follow_newest_attempt()

    def _follow_newest_attempt(self) -> None:
        attempt = self._run.attempt(self._run.highest_attempt(polling=True))
        previous, record = self._following and self._following[0], attempt.record(polling=True)
        if record is None or record.submission != self._submission.number:
            return
        if not previous or previous.number < attempt.number:
            if previous and (failure := previous.failure()):
                print(gist(failure.message), file=sys.stderr)
            print(record.note or f"Attempt {attempt.number} starts from step {record.step}.")
            tails = Tail(attempt.metrics, polling=True), Tail(attempt.warnings, polling=True)
            self._following = (attempt, *tails)
            self._show_new_lines()

    def _show_new_lines(self) -> None:
        if self._following:
            _, metrics, warnings = self._following
            for row in metrics.records("step"):
                print(self._step_line(row) if "loss" in row else _evaluation_line(row))
            for warning in warnings.records("text"):
                print(f"warning: {warning['text']}", file=sys.stderr)
        sys.stdout.flush()

    def _step_line(self, row: Record) -> str:
        steps = self._submission.config.trainer.steps
        self._step_seconds.append(row["step_seconds"])
        left = format_duration(median(self._step_seconds) * (steps - row["step"]))
        has_reward = self._submission.config.has_rewards and row.get("reward") is not None
        figure = _reward_figures(row, "reward") if has_reward else f"loss {row['loss'] or 0:.3f}"
        unit = "tokens" if "tokens_per_second" in row else "samples"
        return (
            f"step {row['step']:>{len(str(steps))}}/{steps}  {figure}  "
            f"{row[f'{unit}_per_second']:,.0f} {unit}/s  {left} left"
        )


def _evaluation_line(row: Record) -> str:
    if row.get("eval_reward") is not None:
        figures = _reward_figures(row, "eval_reward")
    else:
        names = [name for name in ("eval_loss", "eval_accuracy") if row.get(name) is not None]
        figures = ", ".join(f"{name} {row[name]:.3f}" for name in names)
    return f"evaluation of step {row['step']}: {figures}"


def _reward_figures(row: Record, total: str) -> str:
    """The weighted sum, and then the first of its parts, which show a reward of weight 0 too."""
    parts = {
        name.removeprefix(f"{total}/"): value
        for name, value in row.items()
        if name.startswith(f"{total}/") and value is not None
    }
    figures = f"{total} {row[total]:.3f}"
    if list(parts.values()) in ([], [row[total]]):
        return figures
    shown = (f"{name} {value:.3f}" for name, value in islice(parts.items(), _MOST_PARTS))
    return f"{figures} ({', '.join(shown)})"


def follow(run: Run, submission: Submission) -> None:
    """Show a submission's progress until it ends, and raise Fatal if it fails.

    Ctrl-C stops a local run, but only stops following one on Slurm.
    """
    progress, job = Progress(run, submission), RunningJob(run, submission)
    if not submission.job_ids():
        signal.signal(signal.SIGINT, lambda *_: _interrupt(submission))
    try:
        while (end := job.poll()) is None:
            progress.show()
            time.sleep(_POLL_SECONDS)
    except KeyboardInterrupt:
        print("\nThe job goes on. `dispatch_job stop` ends it.", file=sys.stderr)
        raise
    progress.show()
    if end.state == "failed":
        raise Fatal(f"the run failed: {end.error}")
    if end.state == "completed":
        print(f"Completed. The model is in {run.export}")
    else:
        print(f"Stopped. To go on: dispatch_job resume {shlex.quote(str(run.root))}")


def _interrupt(submission: Submission) -> None:
    again = submission.stop_request() is not None
    submission.request_stop(now=again)
    message = "Stopping now." if again else "Saving, then stopping. Ctrl-C again stops at once."
    print(f"\n{message}", file=sys.stderr)

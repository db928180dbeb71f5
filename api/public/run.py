"""A run as an object, with a method for each command that acts on one."""

import logging
import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...cluster.state import last_submission
from ...config.errors import RunFailed
from ...protocol.run.directory import Run
from ...protocol.run.side import SideFolder
from .. import control, evaluate, export, results, resume, status
from ..login_node import log
from ..study.fork import fork
from .local_runs import run_if_local
from .values import Overrides, StrPath, as_overrides, as_path

_POLL_SECONDS = 0.3


class TrainingRun:
    """A run directory, from `submit` or `open_run`. It stands for its path wherever one is wanted.

    All state is in the directory, so the object never goes stale.
    """

    def __init__(self, run: Run, warnings: Sequence[str] = ()) -> None:
        self._run = run
        self.path: Path = run.root
        self.warnings: list[str] = list(warnings)
        """What the commands would have printed as warnings, from all calls on this object."""

    def __fspath__(self) -> str:
        return str(self.path)

    __str__ = __fspath__

    def __repr__(self) -> str:
        warnings = f", warnings={self.warnings!r}" if self.warnings else ""
        return f"TrainingRun({str(self)!r}{warnings})"

    def status(self) -> dict[str, Any]:
        """Return the run's state, progress and nodes, as `status --json` prints them."""
        return status.status(self._run)

    def wait(self, timeout: float | None = None) -> dict[str, Any]:
        """Wait through any requeues until the run has completed or stopped, and return its status.

        Raises RunFailed if it fails, and TimeoutError after `timeout` seconds. Neither that nor an
        interrupt stops the run.
        """
        job = control.RunningJob(self._run, last_submission(self._run), only_watches=True)
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while (end := job.poll()) is None:
            if time.monotonic() >= deadline:
                raise TimeoutError(f"{self} has not ended after {timeout} s, and goes on")
            time.sleep(_POLL_SECONDS)
        if end.state == "failed":
            raise RunFailed(f"{self} failed: {end.error}")
        return self.status()

    def metrics(self) -> list[dict[str, Any]]:
        """Return a record for each step, without those that a restart rolled back."""
        return results.metrics(self._run)

    def samples(
        self,
        step: int | tuple[int, int] | None = None,
        *,
        min_reward: float | None = None,
        max_reward: float | None = None,
        reward: str | None = None,
        data_set: str | None = None,
        flat: bool | None = None,
        truncated: bool | None = None,
        split: str = "train",
        row: int | None = None,
    ) -> list[dict[str, Any]]:
        """Return the samples that `tracking.samples` kept, of one step, of a range with
        both its ends, or of all. The other arguments filter as the command's flags do."""
        steps: tuple[float, float] = (0, math.inf)
        if step is not None:
            steps = step if isinstance(step, tuple) else (step, step)
        filters = min_reward, max_reward, reward, data_set, flat, truncated, split, row
        return list(results.samples(self._run, steps, *filters))

    def stop(self, *, now: bool = False) -> None:
        """Ask the run to stop, after a save unless `now`. `wait` returns once it has."""
        control.stop(self._run, now)

    def resume(
        self,
        overrides: Overrides = (),
        *,
        from_step: int | None = None,
        refresh_code: bool = False,
        refresh_data: bool = False,
    ) -> "TrainingRun":
        """Continue from the newest checkpoint, or from that of `from_step`. Returns this run."""
        given = as_overrides(overrides)
        with collecting_warnings(self.warnings):
            submission = resume.resume(self._run, given, from_step, refresh_code, refresh_data)
        run_if_local(self._run, submission)
        return self

    def fork(
        self,
        path: StrPath,
        overrides: Overrides = (),
        *,
        step: int | None = None,
        refresh_code: bool = False,
        refresh_data: bool = False,
    ) -> "TrainingRun":
        """Start a new run in `path` from the checkpoint of `step`, by default the newest."""
        arguments = as_path(path), as_overrides(overrides), step, refresh_code, refresh_data
        with collecting_warnings([]) as warnings:
            run, submission = fork(self._run, *arguments)
        run_if_local(run, submission)
        return TrainingRun(run, warnings)

    def evaluate(
        self,
        overrides: Overrides = (),
        *,
        steps: str | int | Sequence[int | str] = "all",
        samples: int | None = None,
        k: Sequence[int] = (),
        threshold: float | None = None,
        split: str = "eval",
        wait: bool = True,
    ) -> dict[str, Any]:
        """Score checkpoints in a side job, and return what `eval --json` prints."""
        listed = ",".join(map(str, [steps] if isinstance(steps, str | int) else steps))
        request = as_overrides(overrides), listed, samples, k, threshold, split
        with collecting_warnings(self.warnings):
            return _evaluated(evaluate.evaluate(self._run, *request), wait)

    def evaluation(self, number: int | str = "last", *, wait: bool = True) -> dict[str, Any]:
        """Return an evaluation that was started earlier, as `eval --show` does."""
        return _evaluated(evaluate.find_evaluation(self._run, number), wait)

    def export(
        self,
        path: StrPath,
        overrides: Overrides = (),
        *,
        step: int | str = "last",
        merge: bool = False,
        quantized: bool = False,
        wait: bool = True,
    ) -> Path:
        """Write a checkpoint as a model in Hugging Face's format, and return its folder."""
        out, given = as_path(path), as_overrides(overrides)
        with collecting_warnings(self.warnings):
            side = export.export(self._run, out, given, str(step), merge, quantized)
        if (task := export.report(side, wait)).state == "failed":
            raise RunFailed(f"the export of {self} failed: {task.error}")
        return out


def _evaluated(side: SideFolder, wait: bool) -> dict[str, Any]:
    report = evaluate.report(side, wait)
    if report["state"] == "failed":
        failed = next(each for each in report["checkpoints"] if each["error"])
        raise RunFailed(f"the evaluation of step {failed['step']} failed: {failed['error']}")
    return report


class _Collector(logging.Handler):
    """Keeps the warnings of the thread that made it."""

    def __init__(self, warnings: list[str]) -> None:
        super().__init__(logging.WARNING)
        self._warnings, self._thread = warnings, threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        if threading.get_ident() == self._thread:
            self._warnings.append(record.getMessage())


@contextmanager
def collecting_warnings(warnings: list[str]) -> Iterator[list[str]]:
    log.addHandler(collector := _Collector(warnings))
    try:
        yield warnings
    finally:
        log.removeHandler(collector)

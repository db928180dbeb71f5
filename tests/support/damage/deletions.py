"""Deleting each file and folder of a run in turn, and judging what the commands then do.

A deletion is *reported* if `verify` fails and names the path, and *harmless* if `verify` passes and
the run still gives all that it gave before. Anything else is a fault.
"""

import io
import shlex
import shutil
import subprocess
import traceback
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from unittest.mock import patch

import tiny
import typer
from harness import Project, abandon, model_files

from slurmrl.cli import control
from slurmrl.cli.main import make_app
from slurmrl.cluster.backends.local import LocalBackend
from slurmrl.config.errors import BadInput, Fatal
from slurmrl.protocol import files
from slurmrl.protocol.run.directory import Run

STEPS = 4
_READERS = ("status", "logs", "stop", "eval --show last", "scale --nodes 0")
_JOBS = ("export", "resume")
_RECORDS = ("metrics", "samples --json")


def make_run(folder: Path, model: Path, is_stopped: bool, *options: str) -> Project:
    """A real run of `STEPS` steps. One that was stopped has been resumed and evaluated before."""
    project = Project(tiny.make_project(folder, model))
    gated = project.add_gate(STEPS + 1)
    arguments = [*gated, "rollout.max_staleness=0", f"trainer.steps={STEPS}", *options]
    if is_stopped:
        project.allow(2, wait=False)
        project.call(*arguments, "trainer.steps=2")
        project.call("eval", "run", "--steps", "last")
        with project.start(
            "resume", "run", f"trainer.steps={STEPS + 1}", stdout=subprocess.DEVNULL
        ):
            project.allow(STEPS)
            project.call("stop", "run")
        project.allow(STEPS + 1, wait=False)
    else:
        project.allow(STEPS + 1, wait=False)
        project.call(*arguments)
    assert project.status()["state"] == ("stopped" if is_stopped else "completed")
    return project


@cache
def _parser():
    return typer.main.get_command(make_app())


def call_here(line: str, run: Path) -> tuple[bool, str]:
    """Run a command in this process, up to where it would start a local job.

    Returns whether it succeeded, and its output or its error. It raises what `dispatch_job` would
    show as a traceback.
    """
    name, *more = shlex.split(line)
    with (
        redirect_stdout(output := io.StringIO()),
        redirect_stderr(io.StringIO()),
        patch.object(control, "follow", lambda run, submission: abandon(submission)),
        patch.object(LocalBackend, "run_tasks", side_effect=_WouldStart),
    ):
        try:
            _parser()([name, str(run), *more], standalone_mode=False)
        except _WouldStart:
            pass
        except (BadInput, Fatal, files.Damaged, OSError) as error:
            return False, str(error)
    return True, output.getvalue()


class _WouldStart(Exception):
    pass


@dataclass
class Tally:
    counts: Counter = field(default_factory=Counter)
    reported: dict[str, str] = field(default_factory=dict)
    """What `verify` said, by the path that was deleted."""
    faults: list[str] = field(default_factory=list)


class Sweep:
    """With `runs_jobs`, each resume and export that should work is run, and must give the bytes
    that it gives on the whole run. Otherwise it only has to be accepted."""

    def __init__(self, project: Project, runs_jobs: bool) -> None:
        self.project, self.root, self.runs_jobs = project, project.run.root, runs_jobs
        self._whole, self._out = project.folder / "whole", project.folder / "out"
        self.tally = Tally()
        self._expected: dict[str, object] = {}

    def run(self, pattern: str = "**/*", every: int = 1) -> Tally:
        """The jobs are tried for only one path in `every`, and the other commands for each."""
        self.root.rename(self._whole)
        try:
            for index, path in enumerate(sorted(self._whole.glob(pattern))):
                name = str(path.relative_to(self._whole))
                try:
                    self.tally.counts[self._judge(name, index % every == 0)] += 1
                except Exception:
                    self.tally.faults.append(f"without {name}: {traceback.format_exc(-3)}")
        finally:
            files.remove(self.root)
            self._whole.rename(self.root)
        return self.tally

    def _judge(self, name: str, with_jobs: bool) -> str:
        self._reset(without=name)
        is_whole, report = call_here("verify", self.root)
        for line in _READERS:
            succeeded, error = call_here(line, self.root)
            is_expected = not is_whole or "there is no evaluation" in error
            assert succeeded or is_expected, f"{line}: {error}"
        if is_whole:
            promised = [*_RECORDS, *_JOBS]
        else:
            assert str(self.root / name) in report, f"verify does not name it: {report}"
            self.tally.reported[name] = report
            promised = report.rpartition("Can still do: ")[2].split("`")[1::2]
        tried = (*_RECORDS, *_JOBS) if with_jobs else _RECORDS
        promised = [line for line in promised if line in tried or with_jobs]
        for line in tried:
            if not any(each.startswith(line) for each in promised):
                self._try(line, really=False)  # it may be refused, but not with a traceback
        for line in promised:
            is_changed = line not in self._expected or line not in _RECORDS
            expected = self._expect(line)
            if is_changed:
                self._reset(without=name)
            assert self._outcome(line) == expected, f"{line} gives something else than before"
        return "harmless" if is_whole else "reported"

    def _expect(self, line: str) -> object:
        if line not in self._expected:
            self._reset()
            self._expected[line] = self._outcome(line)
        return self._expected[line]

    def _outcome(self, line: str) -> object:
        succeeded, output = self._try(line, really=self.runs_jobs and line not in _RECORDS)
        assert succeeded, f"{line}: {output}"
        if line in _RECORDS:
            return output
        if not self.runs_jobs:
            return None
        self.tally.counts[f"{line.split()[0]}s run"] += 1
        folder = self._out if line.startswith("export") else Run(self.root).export
        return model_files(folder)

    def _try(self, line: str, really: bool) -> tuple[bool, str]:
        files.remove(self._out)
        name, *more = line.split()
        more += {"export": [str(self._out)], "resume": [f"trainer.steps={STEPS + 1}"]}.get(name, [])
        if not really:
            return call_here(shlex.join([name, *more]), self.root)
        output = self.project.call(name, self.root, *more)
        assert "Traceback" not in output.stderr, output.stderr
        return True, output.stdout

    def _reset(self, without: str | None = None) -> None:
        files.remove(self.root)
        shutil.copytree(self._whole, self.root, symlinks=True)
        if without:
            files.remove(self.root / without)

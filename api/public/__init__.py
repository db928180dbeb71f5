"""The Python interface for scripts and notebooks, which `slurmrl.api` exports."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ...config.errors import BadInput
from ...config.load import load_config, load_text
from ...config.profiles import find_profiles
from ...protocol.run.directory import Run
from .. import new_run
from ..study import compare as comparing
from ..study import report as reporting
from .local_runs import run_if_local
from .run import TrainingRun, collecting_warnings
from .values import Overrides, StrPath, as_overrides, as_path, as_yaml


def submit(
    config: StrPath | Mapping[str, Any], overrides: Overrides = (), *, profile: str | None = None
) -> TrainingRun:
    """Check a config, freeze it into a new run directory, and start the run. It does not wait.

    `config` is a YAML file, or a dict with the same keys. Where a key takes `file.py:function`, a
    dict may hold the function itself. BadInput is raised before anything is created.
    """
    given, profiles = as_overrides(overrides), find_profiles(profile)
    if isinstance(config, Mapping):
        file, loaded = None, load_text(as_yaml(config), given, profiles)
    else:
        file = as_path(config)
        loaded = load_config(file, given, profiles)
    with collecting_warnings([]) as warnings:
        run, submission = new_run.submit(loaded, file)
    run_if_local(run, submission)
    return TrainingRun(run, warnings)


def open_run(path: StrPath) -> TrainingRun:
    """Return the run in an existing run directory, whoever started it."""
    return TrainingRun(Run.open(as_path(path)))


def compare(runs: Iterable[StrPath], step: int | None = None) -> list[dict[str, Any]]:
    """Return the settings that differ and the results, as `dispatch_job compare --json` does."""
    return comparing.compare(_opened(runs), step)


def report(runs: Iterable[StrPath], output: StrPath = "report.html") -> Path:
    """Write one HTML file about the runs, as `dispatch_job report` does, and return its path."""
    return reporting.report(_opened(runs), as_path(output)).path


def _opened(runs: Iterable[StrPath]) -> list[Run]:
    listed = [runs] if isinstance(runs, str | os.PathLike) else runs
    if not (opened := [Run.open(as_path(each)) for each in listed]):
        raise BadInput("name at least one run")
    return opened

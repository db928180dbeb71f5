"""How several runs differ, in their settings and in their results."""

from collections.abc import Sequence

from ...cluster.state import newest_jobs
from ...protocol.run.directory import Run
from ...tracking.comparison.report import ComparedRun, report
from ...tracking.log import Record


def compare(runs: Sequence[Run], step: int | None = None) -> list[Record]:
    """Return an object for each run, as `compare --json` prints them.

    The first run's group is the baseline. With `step`, all are taken at that step's evaluation.
    """
    return report([ComparedRun(run, job, s.state) for run, job, s in newest_jobs(runs)], step)

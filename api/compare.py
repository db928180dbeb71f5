"""How several runs differ, in their settings and in their results."""

from collections.abc import Sequence

from ..cluster.state import Queue, job_state, last_submission
from ..protocol.run.directory import Run
from ..tracking.comparison.report import ComparedRun, report
from ..tracking.log import Record


def compare(runs: Sequence[Run], step: int | None = None) -> list[Record]:
    """Return an object for each run, as `compare --json` prints them.

    The first run's group is the baseline. With `step`, all are taken at that step's evaluation.
    """
    by_folder: dict[str, Run] = {}
    for run in runs:  # `compare runs/base runs/*` names its baseline twice
        by_folder.setdefault(str(run.root.resolve()), run)
    newest = {run: last_submission(run) for run in by_folder.values()}
    queue = Queue(newest.values())
    compared = [ComparedRun(run, s, job_state(s, queue).state) for run, s in newest.items()]
    return report(compared, step)

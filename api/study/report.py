"""One HTML file about several runs."""

from collections.abc import Sequence
from pathlib import Path

from ...cluster.state import newest_jobs
from ...config.errors import BadInput
from ...protocol.run.directory import Run
from ...tracking.report.page import ReportedRun, WrittenReport, write_report


def report(runs: Sequence[Run], output: Path) -> WrittenReport:
    """Write one HTML file about the runs as they are now, in place of any earlier report there."""
    if not runs:
        raise BadInput("a report needs at least one run")
    reported = [
        ReportedRun(run, submission.config, status.state, status.error)
        for run, submission, status in newest_jobs(runs)
    ]
    return write_report(reported, output)

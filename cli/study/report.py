"""`report`: runs in one HTML file, which needs no server or network."""

from pathlib import Path
from typing import Annotated

import typer

from ...api.study.report import report as write_report
from ...protocol.run.directory import Run


def report(
    run_dirs: Annotated[list[Path], typer.Argument(metavar="RUN...")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="An earlier report is replaced.")
    ] = Path("report.html"),
) -> None:
    """Write curves, times, restarts and samples into one HTML file."""
    written = write_report([Run.open(run_dir) for run_dir in run_dirs], output)
    for name, findings in written.findings.items():
        for finding in findings:
            print(f"{name}: {finding.title}. {finding.text}")
    samples = f"{written.shown_samples:,}"
    if written.shown_samples < written.logged_samples:
        samples += f" of the {written.logged_samples:,}"
    print(f"Wrote {written.path} ({written.size / 1e6:.2f} MB, with {samples} samples).")

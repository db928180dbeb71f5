"""The commands that start, stop or change a run."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from ..cluster import resume as resuming
from ..cluster import scale as scaling
from ..cluster import submit
from ..cluster.plan import make_plan
from ..cluster.state import job_state, request_stop
from ..config.load import load_config
from ..protocol.run import Run
from ..protocol.submission import Submission
from .progress import follow

RunDir = Annotated[Path, typer.Argument(metavar="RUN", help="A run directory.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...")]
Wait = Annotated[bool, typer.Option("--wait", help="On Slurm too, show progress until the end.")]


def run(
    config: Annotated[Path, typer.Argument(help="A YAML file.")],
    overrides: Overrides = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the batch script, and create nothing.")
    ] = False,
    wait: Wait = False,
) -> None:
    """Train. The word `run` may be left out."""
    loaded = load_config(config, overrides or [])
    if dry_run:
        sys.stdout.buffer.write(submit.dry_run(loaded).encode())
    else:
        _accompany(*submit.create_run(loaded), wait)


def resume(
    run_dir: RunDir,
    overrides: Overrides = None,
    wait: Wait = False,
    from_step: Annotated[
        int | None, typer.Option(help="Go back to this checkpoint, and forget the steps after it.")
    ] = None,
    refresh_code: Annotated[
        bool, typer.Option("--refresh-code", help="Take your reward files as they are now.")
    ] = False,
) -> None:
    """Continue a run from its newest checkpoint."""
    opened = Run.open(run_dir)
    _accompany(opened, resuming.resume(opened, overrides or [], from_step, refresh_code), wait)


def stop(
    run_dir: RunDir,
    now: Annotated[bool, typer.Option("--now", help="Do not save first.")] = False,
) -> None:
    """Save and stop. Nothing requeues."""
    submission = Run.open(run_dir).submissions()[-1]
    if (state := job_state(submission).state) not in ("pending", "running"):
        print(f"The run is {state} already.")
        return
    request_stop(submission, now)
    print("The run stops now." if now or state == "pending" else "The run saves, and then stops.")


def scale(
    run_dir: RunDir,
    nodes: Annotated[int, typer.Option(min=0, help="How many there should be.")],
    overrides: Overrides = None,
) -> None:
    """Set the number of extra rollout nodes, each in a Slurm job of its own."""
    added = scaling.scale(Run.open(run_dir), nodes, overrides or [])
    print(f"Extra rollout nodes: {nodes}." + f" Submitted {', '.join(added)}." * bool(added))


def _accompany(run: Run, submission: Submission, wait: bool) -> None:
    print(f"Run directory: {run.root}\nPlan: {make_plan(submission.config).describe()}")
    if job_ids := submission.job_ids():
        print(f"Submitted job {job_ids[-1]}. See: dispatch_job status {shlex.quote(str(run.root))}")
    if wait or not job_ids:
        follow(run, submission)

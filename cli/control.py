"""The commands that start, stop or change a run."""

import os
import shlex
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from ..api import preflight, submit
from ..api import resume as resuming
from ..api import scale as scaling
from ..cluster.backends import backend_for
from ..cluster.nodes import describe_memory, placement
from ..cluster.state import job_state, request_stop
from ..config.errors import BadInput, Fatal
from ..config.profiles import find_profiles
from ..config.schema import Config
from ..config.sweep import load_sweep
from ..protocol.run.directory import Run
from ..protocol.run.submission import Submission
from .flags import with_slurm_flags
from .options import Overrides, Profile, RunDir
from .progress import follow

Wait = Annotated[bool, typer.Option("--wait", help="On Slurm too, show progress until the end.")]


@with_slurm_flags
def run(
    config: Annotated[str | None, typer.Argument(metavar="CONFIG", help="A YAML file.")] = None,
    overrides: Overrides = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the batch script, and create nothing.")
    ] = False,
    wait: Wait = False,
    profile: Profile = None,
    sweep: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B", help="One run for each combination.")
    ] = None,
    config_path: Annotated[str | None, typer.Option(hidden=True)] = None,
    output_root_path: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="In place of ./runs.")
    ] = None,
) -> None:
    """Train. The word `run` may be left out."""
    words = [word for word in (config_path, config, *(overrides or [])) if word is not None]
    if not config_path and not config:
        raise BadInput("which config? Write: dispatch_job CONFIG [key=value ...]")
    configs = load_sweep(Path(words[0]), words[1:], find_profiles(profile), sweep or [])
    if output_root_path:
        configs = [replace(c, run_dir=_moved(c.run_dir or "", output_root_path)) for c in configs]
    if dry_run:
        sys.stdout.buffer.write("".join(map(submit.dry_run, configs)).encode())
    elif sweep:
        _run_all(configs, Path(words[0]), wait)
    else:
        _accompany(*submit.create_run(configs[0], Path(words[0])), wait)


def _moved(run_dir: str, root: Path) -> str:
    if not Path(run_dir).is_relative_to(usual := Path.cwd() / "runs"):
        raise BadInput(f"--output-root-path stands for ./runs, but run_dir is {run_dir}")
    return os.path.abspath(root / Path(run_dir).relative_to(usual))


def _run_all(configs: list[Config], file: Path, wait: bool) -> None:
    """Slurm's runs are all queued first. Local ones run in turn, until one is stopped."""
    configs = [preflight.settle(config)[0] for config in configs]
    for config in configs:
        submit.dry_run(config)  # so that a mistake in the last starts none
    runs: Iterable[tuple[Run, Submission]] = (_shown(*submit.create_run(c, file)) for c in configs)
    if is_queued := not any(backend_for(config).runs_here for config in configs):
        runs = list(runs)
    failed = []
    for opened, submission in runs if wait or not is_queued else ():
        try:
            follow(opened, submission)
        except Fatal as error:
            print(f"error: {error}", file=sys.stderr)
            failed.append(str(opened.root))
        if not is_queued and submission.stop_request():
            break
    if failed:
        raise Fatal(f"{len(failed)} of {len(configs)} runs failed: {', '.join(failed)}")


@with_slurm_flags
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


@with_slurm_flags
def scale(
    run_dir: RunDir,
    nodes: Annotated[int, typer.Option(min=0, help="How many there should be.")],
    overrides: Overrides = None,
) -> None:
    """Set the number of extra rollout nodes, each in a Slurm job of its own."""
    added = scaling.scale(Run.open(run_dir), nodes, overrides or [])
    print(f"Extra rollout nodes: {nodes}." + f" Submitted {', '.join(added)}." * bool(added))


def _accompany(run: Run, submission: Submission, wait: bool) -> None:
    _shown(run, submission)
    if wait or not submission.job_ids():
        follow(run, submission)


def _shown(run: Run, submission: Submission) -> tuple[Run, Submission]:
    print(f"Run directory: {run.root}\nPlan: {placement(run, submission).describe()}")
    for role, text in describe_memory(run, submission).items():
        print(f"  {role}: {text}")
    if job_ids := submission.job_ids():
        print(f"Submitted job {job_ids[-1]}. See: dispatch_job status {shlex.quote(str(run.root))}")
    return run, submission

"""The commands that start, stop or change a run."""

import os
import shlex
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from ..api import control, new_run
from ..api import resume as resuming
from ..api.study.sweep import SweepRun, dry_run_sweep, submit_sweep
from ..config.errors import BadInput, Fatal
from ..config.profiles import find_profiles
from ..config.schema import Config
from ..config.sweep import load_sweep
from ..protocol.files import Damaged
from ..protocol.run.directory import Run, distinct
from ..protocol.run.submission import Submission
from .flags import with_slurm_flags
from .options import Overrides, Profile, RunDir, RunDirs
from .progress import follow

Wait = Annotated[bool, typer.Option("--wait", help="On Slurm too, show progress until the end.")]
RefreshData = Annotated[
    bool, typer.Option("--refresh-data", help="Read the data sets again, as they are now.")
]
RefreshCode = Annotated[
    bool, typer.Option("--refresh-code", help="Take your reward files as they are now.")
]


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
        _show_script("".join(dry_run_sweep(configs) if sweep else map(new_run.dry_run, configs)))
    elif sweep:
        _run_sweep(configs, Path(words[0]), wait)
    else:
        accompany(*new_run.submit(configs[0], Path(words[0])), wait)


def _show_script(script: str) -> None:
    if sys.stdout.isatty():
        print(script, end="")
    else:  # it may be on its way to sbatch, so it stays exact in any locale
        sys.stdout.buffer.write(script.encode(errors="surrogateescape"))


def _moved(run_dir: str, root: Path) -> str:
    """Move a run directory from under ./runs to the same place under `root`."""
    if not Path(run_dir).is_relative_to(usual := Path.cwd() / "runs"):
        raise BadInput(f"--output-root-path stands for ./runs, but run_dir is {run_dir}")
    return os.path.abspath(root / Path(run_dir).relative_to(usual))


def _run_sweep(configs: list[Config], file: Path, wait: bool) -> None:
    """Queue all of Slurm's runs first. Local ones run in turn, until one is stopped."""
    # Being a generator, it submits a local run only once the one before has ended.
    runs: Iterable[SweepRun] = map(_announce_member, submit_sweep(configs, file))
    if all(map(new_run.would_queue, configs)):
        runs = list(runs)
    failed = []
    for each in runs:
        if each.earlier and each.earlier.state == "failed":
            failed.append(str(each.run.root))
        if not _is_followed(each, wait):
            continue
        try:
            follow(each.run, each.submission)
        except Fatal as error:
            print(f"error: {error}", file=sys.stderr)
            failed.append(str(each.run.root))
        if not each.submission.job_ids() and each.submission.stop_request():
            break
    if failed:
        raise Fatal(f"{len(failed)} of {len(configs)} runs failed: {', '.join(failed)}")


def _is_followed(member: SweepRun, wait: bool) -> bool:
    if not member.submission.job_ids():
        return not member.earlier  # a local run that was there already is another command's
    return wait and (not member.earlier or member.earlier.state in ("pending", "running"))


def _announce_member(member: SweepRun) -> SweepRun:
    if not member.earlier:
        _announce(member.run, member.submission)
        return member
    root, state = shlex.quote(str(member.run.root)), member.earlier.state
    advice = {
        "stopped": f" To go on: dispatch_job resume {root}",
        "failed": f" Resume it, or delete it to start afresh. See: dispatch_job status {root}",
    }
    print(f"Skipped {member.run.root}: {state}.{advice.get(state, '')}", flush=True)
    return member


@with_slurm_flags
def resume(
    run_dir: RunDir,
    overrides: Overrides = None,
    wait: Wait = False,
    from_step: Annotated[
        int | None, typer.Option(help="Go back to this checkpoint, and forget the steps after it.")
    ] = None,
    refresh_code: RefreshCode = False,
    refresh_data: RefreshData = False,
) -> None:
    """Continue a run from its newest checkpoint."""
    opened = Run.open(run_dir)
    submission = resuming.resume(opened, overrides or [], from_step, refresh_code, refresh_data)
    accompany(opened, submission, wait)


def stop(
    run_dirs: RunDirs,
    now: Annotated[bool, typer.Option("--now", help="Do not save first.")] = False,
) -> None:
    """Save and stop. Nothing requeues."""
    errors: list[Exception] = []
    for run in (runs := distinct(map(Run, run_dirs))):
        name = run.root if len(runs) > 1 else "The run"
        try:
            state = control.stop(Run.open(run.root), now)
        except (BadInput, Damaged, OSError) as error:  # the others must stop all the same
            errors.append(error)
            continue
        if state not in ("pending", "running"):
            print(f"{name} is {state} already.")
        elif now or state == "pending":
            print(f"{name} stops now.")
        else:
            print(f"{name} saves, and then stops.")
    for earlier in errors[:-1]:
        print(f"error: {earlier}", file=sys.stderr)
    if errors:
        raise errors[-1]


@with_slurm_flags
def scale(
    run_dir: RunDir,
    nodes: Annotated[int, typer.Option(min=0, help="How many there should be.")],
    overrides: Overrides = None,
) -> None:
    """Set the number of extra rollout nodes, each in a Slurm job of its own."""
    added = control.scale(Run.open(run_dir), nodes, overrides or [])
    print(f"Extra rollout nodes: {nodes}." + (f" Submitted {', '.join(added)}." if added else ""))


def accompany(run: Run, submission: Submission, wait: bool) -> None:
    """Announce a submission, and follow it if it is local or the user asked to."""
    _announce(run, submission)
    if wait or not submission.job_ids():
        follow(run, submission)


def _announce(run: Run, submission: Submission) -> None:
    placement, memory = control.describe_plan(run, submission)
    print(f"Run directory: {run.root}\nPlan: {placement}")
    for role, text in memory.items():
        print(f"  {role}: {text}")
    if job_ids := submission.job_ids():
        print(f"Submitted job {job_ids[-1]}. See: dispatch_job status {shlex.quote(str(run.root))}")

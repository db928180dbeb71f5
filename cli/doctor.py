"""The command that gets to know a cluster."""

import os
import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..config.errors import BadInput, Fatal
from ..config.profiles import find_profiles, user_profile
from .flags import with_slurm_flags
from .options import Overrides, Profile

if TYPE_CHECKING:
    from ..cluster.backends.base import JobStatus
    from ..cluster.side_jobs.probe import Findings


@with_slurm_flags
def doctor(
    overrides: Overrides = None,
    nodes: Annotated[
        int | None, typer.Option(min=0, help="How many to try. Default: 2. With 0, no job runs.")
    ] = None,
    folder: Annotated[Path, typer.Option(help="Where your runs will be.")] = Path(),
    write: Annotated[bool, typer.Option("--write", help="Save the profile as yours.")] = False,
    profile: Profile = None,
) -> None:
    """Read the cluster, propose a profile, and try it with a small job."""
    from ..api.doctor import propose, try_nodes, with_gpu_memory

    if write and os.path.lexists(user_profile()):
        raise BadInput(f"--write: {user_profile()} exists already. Edit it, or move it away.")
    proposal = propose(overrides or [], find_profiles(profile))
    overview = "".join(f"\n  {group.describe()}" for group in proposal.groups)
    print(f"The cluster has:{overview or ' no Slurm, so runs are local'}")
    print(f"\nA profile for it:\n{proposal.profile}", flush=True)
    nodes = max(1, min(2, proposal.most_nodes)) if nodes is None else nodes
    if nodes > 1 and not proposal.groups:
        raise BadInput("--nodes: without Slurm there is only this machine")
    parent = Path(os.path.abspath(folder))
    findings = try_nodes(proposal.config, nodes, parent, _show_progress) if nodes else []
    for found in findings:
        print("\n  ".join(_lines(found, parent)))
    if problems := [f"{found.host}: {text}" for found in findings for text in found.problems]:
        raise Fatal("\n".join([f"the profile is not fit to use{', nor saved' * write}", *problems]))
    if findings and (timed := findings[0].all_reduce):
        lag = max(found.file_lag_seconds or 0 for found in findings)
        print(
            f"An all-reduce of {timed['bytes'] >> 20} MiB over {timed['backend']}, with one rank a "
            f"node, takes {timed['seconds']:.3f} s: {timed['bytes'] / timed['seconds'] / 1e9:.2f} "
            f"GB/s.\nA file written on one node shows on the others within {lag:.1f} s."
        )
    if (complete := with_gpu_memory(proposal, findings)) != proposal.profile:
        print(f"\nWith the size of its GPUs, for the memory plan:\n{complete}")
    if write:
        user_profile().parent.mkdir(parents=True, exist_ok=True)
        with user_profile().open("x", encoding="utf-8") as file:
            file.write(complete)
        print(f"Saved the profile as {user_profile()}")
    elif not os.path.lexists(user_profile()):
        print(f"--write saves the profile as {user_profile()}")


def _show_progress(tasks: list["JobStatus"]) -> None:
    if (first := tasks[0]).job_id and len({task.state for task in tasks}) == 1:
        reason = f" ({first.reason})" if first.state == "pending" and first.reason else ""
        print(f"Job {first.job_id}: {first.state}{reason}", file=sys.stderr)


def _lines(found: "Findings", folder: Path) -> list[str]:
    if not found.system:
        return [f"Node {found.host} did not report."]
    gpus = ", ".join(f"{count} x {name}" for name, count in Counter(found.gpus).items())
    return [
        f"Node {found.host}",
        f"system   {found.system}",
        f"GPUs     {gpus or 'none'}",
        f"imports  {', '.join(' '.join(each).strip() for each in found.versions.items())}",
        f"folder   reads and writes {folder}",
    ]

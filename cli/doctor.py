"""The command that gets to know a cluster."""

import os
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..config.errors import BadInput, Fatal
from ..config.profiles import find_profiles, user_profile
from .flags import with_slurm_flags
from .options import Overrides, Profile

if TYPE_CHECKING:
    from ..api.doctor import Findings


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
    from ..api.doctor import propose, save_profile, try_nodes, with_gpu_memory

    if write and os.path.lexists(user_profile()):
        raise BadInput(f"--write: {user_profile()} exists already. Edit it, or move it away.")
    proposal = propose(overrides or [], find_profiles(profile))
    overview = "".join(f"\n  {group.describe()}" for group in proposal.groups)
    print(f"The cluster has:{overview or ' no Slurm, so runs are local'}")
    print(f"\nA profile for it:\n{proposal.profile}", flush=True)
    findings = [] if nodes == 0 else try_nodes(proposal, folder, nodes)
    for found in findings:
        print("\n  ".join(_lines(found, folder)))
    if problems := [f"{found.host}: {text}" for found in findings for text in found.problems]:
        verdict = "the profile is not fit to use" + (", nor saved" if write else "")
        raise Fatal("\n".join([verdict, *problems]))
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
        save_profile(complete)
        print(f"Saved the profile as {user_profile()}")
    elif not os.path.lexists(user_profile()):
        print(f"--write saves the profile as {user_profile()}")


def _lines(found: "Findings", folder: Path) -> list[str]:
    if not found.system:
        return [f"Node {found.host} did not report."]
    gpus = ", ".join(f"{count} x {name}" for name, count in Counter(found.gpus).items())
    return [
        f"Node {found.host}",
        f"system   {found.system}",
        f"GPUs     {gpus or 'none'}",
        f"imports  {', '.join(' '.join(pair).strip() for pair in found.versions.items())}",
        *(f"renders  {way}" for way in dict.fromkeys(found.rendering)),
        f"folder   reads and writes {os.path.abspath(folder)}",
    ]

"""The commands that read what a run has recorded: `logs`, `metrics`, `samples` and `verify`."""

import math
import re
from typing import Annotated

import typer

from ..api import results
from ..api.logs import LogRole
from ..api.logs import logs as read_logs
from ..config.errors import BadInput, Fatal
from ..protocol.run.directory import Run
from ..tracking.history import texts
from ..tracking.log import Record
from .options import Json, RunDir, to_json

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def logs(
    run_dir: RunDir,
    follow: Annotated[bool, typer.Option("-f", "--follow", help="Until the run ends.")] = False,
    role: Annotated[LogRole | None, typer.Option(help="`job` is Slurm and the agents.")] = None,
    node: Annotated[
        str | None, typer.Option(metavar="N|HOST", help="A number, name or host, as in `status`.")
    ] = None,
) -> None:
    """Print what the job, the ranks and the workers have logged."""
    for name, line in read_logs(Run.open(run_dir), role, node, follow):
        # Libraries colour their logs and redraw progress bars. Spelt out, that would be clutter.
        for part in _COLOUR.sub("", line).strip("\r").split("\r"):
            print(f"[{name}] {part}", flush=follow)


def metrics(run_dir: RunDir) -> None:
    """Print one JSON object per step."""
    for row in results.metrics(Run.open(run_dir)):
        print(to_json(row))


def samples(
    run_dir: RunDir,
    as_json: Json = False,
    step: Annotated[
        str | None, typer.Option(metavar="N|A:B", help="One step, or from A to B.")
    ] = None,
    min_reward: Annotated[float | None, typer.Option(help="At least this.")] = None,
    max_reward: Annotated[float | None, typer.Option(help="At most this.")] = None,
    reward: Annotated[
        str | None, typer.Option(metavar="NAME", help="Bound this reward, in place of the sum.")
    ] = None,
    data_set: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this data set or data_source.")
    ] = None,
    flat: Annotated[
        bool | None, typer.Option(help="Only, or no, groups whose rewards are all the same.")
    ] = None,
    truncated: Annotated[
        bool | None, typer.Option(help="Only, or no, samples that were cut off.")
    ] = None,
    split: Annotated[
        str, typer.Option(metavar="train|eval", help="`eval` has evaluations' images and videos.")
    ] = "train",
    row: Annotated[int | None, typer.Option(metavar="N", help="Only this prompt's.")] = None,
) -> None:
    """Print the samples that were kept."""
    run, steps = Run.open(run_dir), _parse_steps(step or ":")
    for sample in results.samples(
        run, steps, min_reward, max_reward, reward, data_set, flat, truncated, split, row
    ):
        if as_json:
            print(to_json(sample))
            continue
        print(_heading(sample))
        before, rest = texts(sample)
        files = [f"image: {path}" for path in sample.get("images", ())]
        print(f"{before}\n>>> " + "\n".join(filter(None, [rest, *files])) + "\n")


def verify(
    run_dir: RunDir,
    quick: Annotated[bool, typer.Option("--quick", help="Do not hash large files.")] = False,
) -> None:
    """Check every file that the run needs, and that each prompt was trained on once."""
    if problems := results.verify(Run.open(run_dir), quick):
        raise Fatal("the run directory is damaged:\n" + "\n".join(problems))
    print(
        "Nothing is missing. Large files were not hashed."
        if quick
        else "The run directory is whole."
    )


def _heading(sample: Record) -> str:
    parts = ", ".join(f"{n} {v:.3g}" for n, v in sample["rewards"].items() if v is not None)
    text = "--- step {step}, row {row} of {data_set}, reward {reward:.3g}".format(**sample)
    text += f" ({parts})"
    if "advantage" in sample:
        text += f", advantage {sample['advantage']:+.3g}"
    if "steps" in sample:
        text += f", {sample['steps']} steps"
    if sample.get("flat"):
        text += ", flat group"
    if sample.get("truncated"):
        text += f", cut off by {sample['cut_by']}" if "turn_rewards" in sample else ", cut off"
    return text


def _parse_steps(text: str) -> tuple[float, float]:
    if not (found := re.fullmatch(r"([0-9]*)([:-]([0-9]*))?", text)):
        raise BadInput(f"--step takes N, A:B, A: or :B, not {text!r}")
    return float(found[1] or 0), float(found[3] or math.inf) if found[2] else float(found[1])

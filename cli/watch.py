"""The commands that only read a run."""

import json
import math
import re
from typing import Annotated

import typer

from ..config.errors import BadInput, Fatal, suggest
from ..config.references import EPISODE_REWARDS, reward_names
from ..protocol.run.directory import Run
from ..tracking import history
from ..tracking.log import Record
from ..tracking.verify import find_problems
from .options import Json, RunDir


def metrics(run_dir: RunDir) -> None:
    """Print one JSON object per step."""
    for row in history.metrics(Run.open(run_dir)):
        print(json.dumps(row))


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
) -> None:
    """Print the training samples that were kept."""
    run, (first, last) = Run.open(run_dir), _steps(step or ":")
    names = {name for each in run.submissions() for name in reward_names(each.config)}
    names.update(EPISODE_REWARDS * run.submissions()[0].config.environment.is_on)
    if reward is not None and reward not in names:
        raise BadInput(f"--reward: the run has no reward {reward!r}. {suggest(reward, names)}")
    low = -math.inf if min_reward is None else min_reward
    high = math.inf if max_reward is None else max_reward

    def wanted(sample: Record) -> bool:
        value = sample["rewards"].get(reward) if reward else sample["reward"]
        return first <= sample["step"] <= last and value is not None and low <= value <= high

    for sample in history.samples(run, wanted):
        if as_json:
            print(json.dumps(sample))
            continue
        parts = ", ".join(f"{n} {v:.3g}" for n, v in sample["rewards"].items() if v is not None)
        print("--- step {step}, row {row}, reward {reward:.3g}".format(**sample), f"({parts})")
        before, rest = history.texts(sample)
        images = "".join(f"\nimage: {path}" for path in sample.get("images", ()))
        print(printable(f"{before}\n>>> {rest}{images}\n"))


def _steps(text: str) -> tuple[float, float]:
    if not (found := re.fullmatch(r"([0-9]*)([:-]([0-9]*))?", text)):
        raise BadInput(f"--step takes N, A:B, A: or :B, not {text!r}")
    return float(found[1] or 0), float(found[3] or math.inf) if found[2] else float(found[1])


def printable(text: str) -> str:
    """A completion may hold a terminal's escape codes."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)


def verify(run_dir: RunDir) -> None:
    """Check every pointer, manifest and hash, and that each prompt was trained on once."""
    if problems := list(dict.fromkeys(find_problems(Run.open(run_dir)))):
        raise Fatal("the run directory is damaged:\n" + "\n".join(problems))
    print("The run directory is whole.")

"""The `compare` command."""

import json
import os
from pathlib import Path
from statistics import fmean
from typing import Annotated

import typer

from ...protocol.run.directory import Run
from ...tracking.comparison.settings import EARLIER
from ...tracking.log import Record
from ..options import Json, to_json

_FIGURES = ("reward", "eval_step", "eval_reward", "eval_loss")


def compare(
    run_dirs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="The first one's group is the baseline.")
    ],
    step: Annotated[
        int | None, typer.Option(metavar="N", help="Compare the evaluations of this step.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show how runs differ, and whether it is more than noise."""
    # It is imported here, so that --help imports no scipy.
    from ...api.study.compare import compare as compare_runs

    runs = compare_runs([Run.open(folder) for folder in run_dirs], step)
    if as_json:
        print(to_json(runs))
        return
    _print_table(sorted(runs, key=lambda run: run["group"]))
    numbers = sorted({run["group"] for run in runs})
    for number in numbers:
        _print_group([run for run in runs if run["group"] == number])
    if len(numbers) == 1:
        print("\nAll runs have the same settings, so there is no other group to compare with.")
    intervals = {(run["group"], d["eval_set"]) for run in runs for d in run["differences"]}
    if len(intervals) > 1:
        print(f"\nThe {len(intervals)} intervals are widened, so that all hold at once at 95%.")


def _print_table(runs: list[Record]) -> None:
    figures = [name for name in _FIGURES if any(run[name] is not None for run in runs)]
    rows = [["group", "run", "seed", "state", "step", *figures]]
    for run in runs:
        about = [str(run["group"]), _folder(run), str(run["seed"]), run["state"]]
        rows.append([*about, "{step}/{steps}".format(**run), *(_number(run[n]) for n in figures)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _print_group(runs: list[Record]) -> None:
    counted = [run for run in runs if run["counted"]]
    title = f"\ngroup {runs[0]['group']}"
    if counted:
        mean, count = fmean(run["eval_reward"] for run in counted), len(counted)
        title += f": eval_reward {_number(mean)} over {count} {'seeds' if count > 1 else 'seed'}"
    print(title)
    settings = runs[0]["settings"]
    for key, value in settings.items():
        if value is not None or not _is_needless_null(key, settings):
            print(f"  {_one_line(key)} = {json.dumps(value, ensure_ascii=False)}")
    for difference in counted[0]["differences"] if counted else ():
        print(f"  {_in_words(difference)}")
    for note in dict.fromkeys(note for run in runs for note in run["notes"]):
        about = [_folder(run) for run in runs if note in run["notes"]]
        label = "note" if len(about) == len(runs) else f"note on {', '.join(about)}"
        print(f"  {label}: {_one_line(note)}")


def _is_needless_null(key: str, settings: Record) -> bool:
    """Whether a null says nothing new: that a setting had no earlier value, or that a reward
    whose `fn` is null has no other settings either."""
    function = f"{key.rpartition('.')[0]}.fn"
    return key.endswith(EARLIER) or (key != function and settings.get(function, "") is None)


def _in_words(difference: Record) -> str:
    name, mean = difference["eval_set"], difference["mean"]
    where = "" if name is None else f" on {_one_line(name)}"
    start = f"against group {difference['against']}{where}: {mean:+.3g}"
    prompts = f"paired prompts: {difference['prompts']}"
    if difference["low"] is None:
        return f"{start}, with no interval, since it is the same on every prompt ({prompts})"
    verdict = "no clear difference"
    if difference["differs"]:
        verdict = "higher" if mean > 0 else "lower"
        if not difference["covers_seeds"]:
            verdict += ", for these two runs"
    interval = "{low:+.3g} to {high:+.3g}".format(**difference)
    return f"{start}, {verdict} ({100 * difference['level']:.4g}% interval {interval}; {prompts})"


def _folder(run: Record) -> str:
    return _one_line(min(os.path.relpath(run["run_dir"]), run["run_dir"], key=len))


def _one_line(text: str) -> str:
    """The terminal's guard lets these through, and in a name they could pose as another line."""
    return text.replace("\n", r"\n").replace("\t", r"\t")


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return str(value) if isinstance(value, int) else f"{value:.4g}"

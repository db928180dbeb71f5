"""`eval` and `export`, which work on a run's checkpoints in side jobs."""

import os
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from ..api import evaluate as evaluating
from ..api import export as exporting
from ..api.study.bare_model import evaluate_model
from ..config.errors import BadInput, Fatal
from ..config.profiles import find_profiles
from ..config.reading.interpolation import escape
from ..protocol.files import Damaged
from ..protocol.run.directory import Run, distinct
from ..protocol.run.side import SideFolder
from .flags import with_slurm_flags
from .options import Overrides, Profile, RunDir, to_json

Wait = Annotated[bool, typer.Option("--wait", help="On Slurm too, stay until the end.")]


@with_slurm_flags
def evaluate(
    target: Annotated[
        str,
        typer.Argument(
            metavar="RUN...|[MODEL...] CONFIG",
            help="Run directories, or a YAML file with any models in place of its own.",
        ),
    ],
    overrides: Overrides = None,
    steps: Annotated[
        str | None,
        typer.Option(
            metavar="N,...", help="Steps, `last` or `all` (default). 0 is before training."
        ),
    ] = None,
    samples: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Per prompt. Default: eval.samples, or the largest k."
        ),
    ] = None,
    k: Annotated[
        str | None,
        typer.Option("--k", metavar="K,...", help="For pass@k. Default: 1, and the samples."),
    ] = None,
    threshold: Annotated[
        float | None,
        typer.Option(metavar="X", help="Pass a sample whose weighted sum is at least this."),
    ] = None,
    split: Annotated[
        str | None,
        typer.Option(metavar="eval|train", help="`train` scores the prompts to train on."),
    ] = None,
    show: Annotated[
        str | None, typer.Option(metavar="N|last", help="Show an earlier evaluation instead.")
    ] = None,
    wait: Wait = False,
    profile: Profile = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="One JSON object, or a list for several.")
    ] = False,
) -> None:
    """Score checkpoints or a bare model on held-out prompts, with pass@k and intervals."""
    names, config, overrides = _sort_words([target, *(overrides or [])])
    request = samples, [] if k is None else _parse_ks(k), threshold, split or "eval"
    flags = (config, steps, samples, k, threshold, split)
    if show is not None and (overrides or any(flag is not None for flag in flags)):
        raise BadInput("--show starts nothing, so it goes only with runs, --wait and --json")
    if config and steps not in (None, "0"):
        raise BadInput("--steps is for a run. A bare model has only step 0.")
    if profile and not config:
        raise BadInput("--profile is for a config. A run keeps its own.")

    starts: dict[str, Callable[[], SideFolder]] = {}
    if config:
        for name in names or [""]:
            given = [*overrides, f"model.path={escape(name)}"] if name else overrides
            starts[name] = partial(evaluate_model, config, given, *request, find_profiles(profile))
    else:
        for run in distinct(map(_open_run, names)):
            starts[str(run.root)] = (
                partial(
                    evaluating.evaluate, run, overrides, "all" if steps is None else steps, *request
                )
                if show is None
                else partial(evaluating.find_evaluation, run, show)
            )
    sides, refusals = _start_each(starts)
    reports = [evaluating.report(side) for side in sides]
    for report in (each for each in reports if each["job_id"] and show is None):
        again = f"dispatch_job eval {shlex.quote(report['run_dir'])} --show {report['number']}"
        print(f"Submitted job {report['job_id']}. See: {again}", file=sys.stderr)
    if wait:
        with _job_outlives_ctrl_c(" ".join(each["job_id"] for each in reports if each["job_id"])):
            reports = [evaluating.report(side, wait=True) for side in sides]

    is_several = len(names) > 1
    if as_json:
        print(to_json(reports if is_several else reports[0]))
    elif reports:
        print("\n\n".join(map(_table, reports)))
    failures = [
        (f"{report['run_dir']}: " if is_several else "")
        + "step {step} failed: {error}".format(**each)
        for report in reports
        for each in report["checkpoints"]
        if each["error"] and report["state"] == "failed"
    ]
    if refusals or failures:
        raise (BadInput if refusals else Fatal)("\n".join([*refusals, *failures]))


@with_slurm_flags
def export(
    run_dir: RunDir,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new or empty folder.")],
    overrides: Overrides = None,
    step: Annotated[str, typer.Option(metavar="N", help="The checkpoint's step.")] = "last",
    merge: Annotated[bool, typer.Option("--merge", help="Fold an adapter into the model.")] = False,
    quantized: Annotated[
        bool, typer.Option("--quantized", help="Write an FP8 or MXFP4 model in that format again.")
    ] = False,
    wait: Wait = False,
) -> None:
    """Write a checkpoint as a model in Hugging Face format."""
    if "=" in str(out) and str(out).startswith(("cluster.", "name=")):
        raise BadInput(f"OUT comes before {out}: dispatch_job export RUN OUT [key=value ...]")
    side = exporting.export(Run.open(run_dir), out, overrides or [], step, merge, quantized)
    task, out = exporting.report(side), Path(os.path.abspath(out))
    if task.job_id:
        print(f"Submitted job {task.job_id}. {out} is whole once it has its config.", flush=True)
    if wait:
        with _job_outlives_ctrl_c(task.job_id):
            task = exporting.report(side, wait=True)
    if task.state == "failed":
        raise Fatal(f"the export failed: {task.error}")
    if task.state == "completed":
        print(f"Step {side.steps[0]} is in {out}")


def _sort_words(words: list[str]) -> tuple[list[str], Path | None, list[str]]:
    """Tell apart runs or models, a config, and overrides. A sweep's folders have `=` in them."""
    names = [w for i, w in enumerate(words) if not i or "=" not in w or os.path.exists(w)]
    configs = [
        name
        for name in names
        if os.path.isfile(name) or (name.endswith((".yaml", ".yml")) and not os.path.exists(name))
    ]
    if len(configs) > 1:
        raise BadInput(f"eval takes one config, not {' and '.join(configs)}")
    others, overrides = [n for n in names if n not in configs], [w for w in words if w not in names]
    return others, Path(configs[0]) if configs else None, overrides


def _open_run(name: str) -> Run:
    try:
        return Run.open(Path(name))
    except BadInput as error:
        if Run(Path(name)).exists():
            raise
        raise BadInput(f"{error}. A model needs a config: dispatch_job eval MODEL CONFIG") from None


def _start_each(starts: dict[str, Callable[[], SideFolder]]) -> tuple[list[SideFolder], list[str]]:
    """Return the evaluations that began, and why the others did not. One refusal among several
    must not hide the jobs that are queued already."""
    sides, refusals = [], []
    for name, start in starts.items():
        try:
            sides.append(start())
        except (BadInput, Damaged) as error:
            if len(starts) == 1:
                raise
            refusals.append(f"{name}: {error}")
    return sides, refusals


def _parse_ks(text: str) -> list[int]:
    if not all(word.strip().isdecimal() and int(word) for word in text.split(",")):
        raise BadInput(f"--k takes whole numbers from 1, as in 1,8, not {text!r}")
    return list(map(int, text.split(",")))


@contextmanager
def _job_outlives_ctrl_c(job_id: str | None) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        advice = f" `scancel {job_id}` ends it." if job_id else ""
        print(f"\nThe job goes on.{advice}", file=sys.stderr)
        raise


def _table(report: dict[str, Any]) -> str:
    """A row for each checkpoint. One without scores has only its state, outside the columns."""
    judge = f"A `{report['pass_by'][0]}` reward" if report["pass_by"] else "A summed reward"
    lines = [
        f"Evaluation {report['number']}: {report['state']}, in {report['folder']}",
        f"Step 0 is {report['model']}.",
        f"{report['prompts']} prompts of {report['data']}, {_sampling(report)}",
        f"{judge} of {report['threshold']:g} or more passes. The intervals are of 95%.",
        "",
    ]
    figures = [*([] if _is_played(report) else ["reward"]), *(f"pass@{k}" for k in report["ks"])]
    may_be_cut = report["temperature"] is not None
    rows = [["step", *figures, *(["truncated"] if may_be_cut else []), "unscored"]]
    for result in report["checkpoints"]:
        if result["state"] == "completed":
            counts = [f"{result['truncated_share']:.0%}"] if may_be_cut else []
            counts.append(str(result["unscored_samples"]))
            rows.append([str(result["step"]), *(_estimate(**result[f]) for f in figures), *counts])
        else:
            why = (result["reason"] or result["error"] or "").partition("\n")[0]
            rows.append(
                [str(result["step"]), f"{result['state']}: {why}" if why else result["state"]]
            )
    whole = [row for row in rows if len(row) == len(rows[0])]
    widths = [max(map(len, column)) for column in zip(*whole, strict=True)]
    widths[0] = max(len(row[0]) for row in rows)
    lines += ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    for result in report["checkpoints"] if _is_played(report) else ():
        if by_task := result.get("pass_on"):
            lines += ["", f"pass@1 at step {result['step']}"]
            lines += (f"  {_estimate(**each)}  {name}" for name, each in by_task.items())
    return "\n".join(lines)


def _is_played(report: dict[str, Any]) -> bool:
    """Whether its samples are a robot's episodes, whose only reward is whether they pass."""
    return report["temperature"] is None and not report["denoising_steps"]


def _sampling(report: dict[str, Any]) -> str:
    text = f"{report['samples']} samples each" if report["samples"] > 1 else "answered"
    if report["denoising_steps"]:
        return f"{text} in {report['denoising_steps']} steps at guidance {report['guidance']:g}"
    if _is_played(report):
        return f"each played {report['samples']} times" if report["samples"] > 1 else "played once"
    text += f" at temperature {report['temperature']:g}" if report["temperature"] else " greedily"
    if report["top_k"]:
        text += f", top-p {report['top_p']:g} and top-k {report['top_k']}"
    return text


def _estimate(mean: float, low: float | None, high: float | None) -> str:
    return f"{mean:.3f}" if low is None else f"{mean:.3f} [{low:.3f}, {high:.3f}]"

"""`eval` and `export`, which work on a run's checkpoints in side jobs."""

import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from ..api import evaluate as evaluating
from ..api import export as exporting
from ..config.errors import BadInput, Fatal
from ..protocol.run.directory import Run
from .flags import with_slurm_flags
from .options import Overrides, RunDir, to_json

Wait = Annotated[bool, typer.Option("--wait", help="On Slurm too, stay until the end.")]


@with_slurm_flags
def evaluate(
    run_dir: RunDir,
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
    show: Annotated[
        str | None, typer.Option(metavar="N|last", help="Show an earlier evaluation instead.")
    ] = None,
    wait: Wait = False,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object.")] = False,
) -> None:
    """Score checkpoints on held-out prompts, with pass@k and intervals."""
    run = Run.open(run_dir)
    if show is None:
        chosen, ks = "all" if steps is None else steps, [] if k is None else _parse_ks(k)
        side = evaluating.evaluate(run, overrides or [], chosen, samples, ks, threshold)
    elif overrides or any(flag is not None for flag in (steps, samples, k, threshold)):
        raise BadInput("--show starts nothing, so it goes only with --wait and --json")
    else:
        side = evaluating.find_evaluation(run, show)
    report = evaluating.report(side)
    if report["job_id"] and show is None:
        again = f"dispatch_job eval {shlex.quote(str(run.root))} --show {side.number}"
        print(f"Submitted job {report['job_id']}. See: {again}", file=sys.stderr)
    if wait:
        with _job_outlives_ctrl_c(report["job_id"]):
            report = evaluating.report(side, wait=True)
    print(to_json(report) if as_json else _table(report))
    if report["state"] == "failed":
        failed = [result for result in report["checkpoints"] if result["error"]]
        raise Fatal("\n".join("step {step} failed: {error}".format(**r) for r in failed))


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
    drawn = f"{report['samples']} samples each at temperature {report['temperature']:g}"
    if report["top_k"]:
        drawn += f", top-p {report['top_p']:g} and top-k {report['top_k']}"
    judge = f"A `{report['pass_by'][0]}` reward" if report["pass_by"] else "A summed reward"
    lines = [
        f"Evaluation {report['number']}: {report['state']}",
        f"{report['prompts']} prompts of {report['data']}, "
        + (drawn if report["samples"] > 1 else "answered greedily"),
        f"{judge} of {report['threshold']:g} or more passes. The intervals are of 95%.",
        "",
    ]
    figures = ["reward", *(f"pass@{k}" for k in report["ks"])]
    rows = [["step", *figures, "truncated", "unscored"]]
    for result in report["checkpoints"]:
        if result["state"] == "completed":
            counts = [f"{result['truncated_share']:.0%}", str(result["unscored_samples"])]
            rows.append([str(result["step"]), *(_estimate(**result[f]) for f in figures), *counts])
        else:
            why = (result["reason"] or result["error"] or "").partition("\n")[0]
            rows.append(
                [str(result["step"]), f"{result['state']}: {why}" if why else result["state"]]
            )
    whole = [row for row in rows if len(row) == len(rows[0])]
    widths = [max(map(len, column)) for column in zip(*whole, strict=True)]
    widths[0] = max(len(row[0]) for row in rows)
    return "\n".join([*lines, *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)])


def _estimate(mean: float, low: float | None, high: float | None) -> str:
    return f"{mean:.3f}" if low is None else f"{mean:.3f} [{low:.3f}, {high:.3f}]"

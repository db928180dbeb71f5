"""The commands that work on a run's checkpoints, in jobs of their own."""

import json
import math
import os
import shlex
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from ..api import side_jobs as side_submit
from ..cluster.backends.base import JobStatus
from ..cluster.side_jobs.job import SideJob
from ..config.errors import BadInput, Fatal
from ..protocol.run.directory import Run
from ..protocol.run.side import SideFolder
from .flags import with_slurm_flags
from .options import Overrides, RunDir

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
        typer.Option(min=1, metavar="N", help="Per prompt. One is greedy. Default: the largest k."),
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
        if threshold is not None and not math.isfinite(threshold):
            raise BadInput("--threshold must be finite")
        asked = (*_sampling(samples, k), threshold)
        chosen = "all" if steps is None else steps
        side = side_submit.start_evaluation(run, overrides or [], chosen, *asked, _announce)
    elif overrides or any(each is not None for each in (steps, samples, k, threshold)):
        raise BadInput("--show starts nothing, so it goes only with --wait and --json")
    else:
        side = _find(run, show)
    job = SideJob(side.folder)
    again = f"dispatch_job eval {shlex.quote(str(run.root))} --show {side.number}"
    if job.job_id and show is None:
        _say(f"Submitted job {job.job_id}. See: {again}")
    report = _report(side, job, _follow(side, job, wait))
    print(json.dumps(report) if as_json else _table(report))
    if report["state"] == "failed":
        failed = [each for each in report["checkpoints"] if each["error"]]
        raise Fatal("\n".join(f"step {each['step']} failed: {each['error']}" for each in failed))


@with_slurm_flags
def export(
    run_dir: RunDir,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new or empty folder.")],
    overrides: Overrides = None,
    step: Annotated[str, typer.Option(metavar="N", help="The checkpoint's step.")] = "last",
    merge: Annotated[bool, typer.Option("--merge", help="Fold an adapter into the model.")] = False,
    wait: Wait = False,
) -> None:
    """Write a checkpoint as a model in Hugging Face format."""
    if "=" in str(out) and str(out).startswith(("cluster.", "name=")):
        raise BadInput(f"OUT comes before {out}: dispatch_job export RUN OUT [key=value ...]")
    run, out = Run.open(run_dir), Path(os.path.abspath(out))
    side = side_submit.start_export(run, overrides or [], step, out, merge, _announce)
    job = SideJob(side.folder)
    if job.job_id:
        print(f"Submitted job {job.job_id}. {out} is whole once it has its config.", flush=True)
    (task,) = _follow(side, job, wait)
    if task.state == "failed":
        raise Fatal(f"the export failed: {task.error}")
    if task.state == "completed":
        print(f"Step {side.steps[0]} is in {out}")


def _sampling(samples: int | None, k: str | None) -> tuple[int, list[int]]:
    if k is None:
        return samples or 1, sorted({1, samples or 1})
    if not all(word.strip().isdecimal() and int(word) for word in k.split(",")):
        raise BadInput(f"--k takes whole numbers from 1, as in 1,8, not {k!r}")
    ks = sorted(set(map(int, k.split(","))))
    if samples and samples < ks[-1]:
        raise BadInput(f"pass@{ks[-1]} needs at least {ks[-1]} samples, not --samples {samples}")
    return samples or ks[-1], ks


def _find(run: Run, number: str) -> SideFolder:
    found = {str(side.number): side for side in SideFolder.all(run, "evals")}
    if number == "last" and found:
        return [*found.values()][-1]
    if number not in found:
        listed = ", ".join(found) or "none"
        raise BadInput(f"--show: there is no evaluation {number!r}. The run has: {listed}.")
    return found[number]


def _say(text: str) -> None:
    """Beside the result, which has standard output to itself."""
    print(text, file=sys.stderr, flush=True)


def _announce(side: SideFolder) -> None:
    steps = ", ".join(map(str, side.steps))
    _say(f"Step{'s' * (len(side.steps) > 1)} {steps}. Logs: {side.job.log('*')}")


def _follow(side: SideFolder, job: SideJob, wait: bool) -> list[JobStatus]:
    def show(tasks: list[JobStatus]) -> None:
        counts = Counter(_why(t) if t.reason else t.state for t in tasks)
        _say(", ".join(f"{count} {state}" for state, count in counts.items()))

    try:
        tasks = job.wait(show=show) if wait and job.job_id else job.wait() if wait else job.tasks()
    except KeyboardInterrupt:
        _say("\nThe job goes on." + f" `scancel {job.job_id}` ends it." * bool(job.job_id))
        raise
    for index, task in enumerate(tasks):
        if not task.is_alive:
            side.job.release(index)
    return tasks


def _why(task: JobStatus) -> str:
    return f"{task.state} ({task.reason})"


def _report(side: SideFolder, job: SideJob, tasks: list[JobStatus]) -> dict[str, Any]:
    checkpoints = []
    for step, task in zip(side.steps, tasks, strict=True):
        scores = side.scores(step)  # a task that is cancelled as it exits has done its work
        state = "completed" if scores else task.state
        checkpoints.append(
            {
                "step": step,
                "state": state,
                "job_id": task.job_id,
                "reason": task.reason if state in ("pending", "running") else None,
                "error": task.error if state == "failed" else None,
                **(scores or {}),
            }
        )
    states = {each["state"] for each in checkpoints}
    if states & {"pending", "running"}:
        state = "pending" if states == {"pending"} else "running"
    else:
        state = "failed" if "failed" in states else "completed"
    order = {name: value for name, value in vars(side.order()).items() if name != "longest_prompt"}
    identity = {"number": side.number, "state": state, "job_id": job.job_id}
    return {**identity, "folder": str(side.folder), **order, "checkpoints": checkpoints}


def _table(report: dict[str, Any]) -> str:
    drawn = f"{report['samples']} samples each at temperature {report['temperature']:g}"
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
    for each in report["checkpoints"]:
        if each["state"] == "completed":
            counts = [f"{each['truncated_share']:.0%}", str(each["unscored_samples"])]
            rows.append([str(each["step"]), *(_estimate(**each[f]) for f in figures), *counts])
        else:
            why = (each["reason"] or each["error"] or "").partition("\n")[0]
            rows.append([str(each["step"]), each["state"] + f": {why}" * bool(why)])
    whole = [row for row in rows if len(row) == len(rows[0])]
    widths = [max(map(len, column)) for column in zip(*whole, strict=True)]
    widths[0] = max(len(row[0]) for row in rows)
    return "\n".join([*lines, *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)])


def _estimate(mean: float, low: float | None, high: float | None) -> str:
    return f"{mean:.3f}" if low is None else f"{mean:.3f} [{low:.3f}, {high:.3f}]"

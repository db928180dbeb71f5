"""`status`: how one run stands, or each of several."""

from collections.abc import Iterator
from datetime import datetime
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

import typer

from ..api import status as api
from ..config.durations import format_duration
from ..config.errors import BadInput, Fatal
from ..protocol.run.directory import Run, distinct
from .options import Json, to_json

_NODES_SHOWN = 16


def status(
    run_dirs: Annotated[list[Path] | None, typer.Argument(metavar="[RUN]...")] = None,
    as_json: Json = False,
) -> None:
    """Show how a run stands, or list several, or all of yours."""
    if run_dirs and len(run_dirs) == 1:
        report = api.status(Run.open(run_dirs[0]))
        print(to_json(report) if as_json else "\n".join(_lines(report)))
        return
    runs = distinct(map(Run, run_dirs or ()))
    reports = api.list_runs(runs or None, in_full=as_json)
    if as_json or reports or not runs:
        listing = "\n".join(map(_listed, reports)) or "You have no runs."
        print(to_json(reports) if as_json else listing)
    if len(reports) < len(runs):
        kind = Fatal if all(run.root.is_dir() and run.exists() for run in runs) else BadInput
        raise kind(f"{len(runs) - len(reports)} of the {len(runs)} runs could not be read")


def _listed(report: dict[str, Any]) -> str:
    job = report["job_id"] or "local"
    return "{state:<10} {step:>6}/{steps:<6} {job:<9} {run_dir}".format(**report, job=job)


def _lines(report: dict[str, Any]) -> Iterator[str]:
    """A line for each field that is set, or for each item of a list, in the report's order."""
    shown = {name.replace("seconds_left", "time_left"): value for name, value in report.items()}
    del shown["provenance"]
    steps = shown.pop("steps")
    shown["step"] = f"{shown['step']} of {steps} ({shown['step'] / steps:.0%})"
    if parent := shown["parent"]:
        step = "its last step" if parent["step"] is None else f"step {parent['step']}"
        shown["parent"] = f"{parent['run_dir']} (a {parent['relation']} from {step})"
    for name, until in (("time_left", "the last step"), ("job_time_left", "the job's limit")):
        if shown[name] is not None:
            shown[name] = f"{format_duration(shown[name])} to {until}"
    if start := shown["expected_start"]:
        shown["expected_start"] = f"{datetime.fromtimestamp(start):%Y-%m-%d %H:%M:%S}"
    idle = [shown.pop(f"{role}_idle_share") for role in ("trainer", "rollout")]
    if shown["bottleneck"]:
        shown["bottleneck"] += " (idle: trainer {:.0%}, rollout {:.0%})".format(*idle)
    if split := shown["balanced_gpus"]:
        shown["balanced_gpus"] = "{trainer} for the trainer, {rollout} for rollout".format(**split)
    shown["memory_plan"] = [": ".join(pair) for pair in (shown["memory_plan"] or {}).items()]
    shown["nodes"] = list(_node_lines(shown["nodes"]))
    shown["failures"] = [gist(failure) for failure in shown["failures"]]
    for name, value in shown.items():
        for item in value if isinstance(value, list) else [value]:
            if item is not None:
                yield f"{name:<16}{f'{item:.4g}' if isinstance(item, float) else item}"


def _node_lines(nodes: list[dict[str, Any]]) -> Iterator[str]:
    """In a large job, neighbours that are alike share a line, so that the odd one stands out."""

    def condition(node: dict[str, Any]) -> str:
        counts = {"trainer": node["ranks"], "rollout": node["workers"]}
        roles = ", ".join(f"{role} x{counts.get(role, 1)}" for role in node["roles"])
        reason = f": {gist(node['reason'])}" if node["reason"] else ""
        return f"{roles}  {node['state']}{reason}"

    width = max((len(node["host"] or "-") for node in nodes), default=0)
    for text, group in groupby(nodes, condition):
        alike = list(group)
        if len(nodes) > _NODES_SHOWN and len(alike) > 2:
            yield f"{alike[0]['name']} to {alike[-1]['name']}  {text}"
        else:
            yield from (f"{n['name']:<7} {n['host'] or '-':<{width}}  {text}" for n in alike)


def gist(message: str) -> str:
    """Keep a failure's first and last lines, which say who failed and with what error."""
    lines = message.strip().splitlines()
    return " ".join(dict.fromkeys(lines[:1] + lines[-1:]))

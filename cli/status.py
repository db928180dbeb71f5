"""`status`: how one run stands, or each of the user's runs."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from itertools import groupby, pairwise
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import typer
import yaml

from ..api.known_runs import known_runs
from ..cluster.nodes import describe_memory, describe_nodes, extra_placement, placement
from ..cluster.plan.placement import Plan, make_plan
from ..cluster.state import Queue, extra_states, job_state, last_submission
from ..config.durations import format_duration
from ..config.errors import Fatal
from ..protocol.files import Damaged
from ..protocol.run.directory import Run
from ..protocol.run.submission import Submission
from ..protocol.weights.checkpoints import saved_step
from ..tracking import history
from ..tracking.balance import balance
from ..tracking.log import Record
from .options import Json

_RECENT_STEPS = 100  # `balance` wants ten with the workers' figures, which not every step has
_NODES_SHOWN = 16


def status(
    run_dir: Annotated[Path | None, typer.Argument(metavar="[RUN]")] = None, as_json: Json = False
) -> None:
    """Show how a run stands, or list your runs."""
    if run_dir is None:
        found = list(_each_run(_summary if as_json else _listed))
        print(json.dumps(found) if as_json else "\n".join(found) or "You have no runs.")
        return
    run = Run.open(run_dir)
    summary = _summary(run, Queue(_jobs(run)))
    print(json.dumps(summary) if as_json else "\n".join(_lines(summary)))


def _each_run(describe: Callable[[Run, Queue], Any]) -> Iterator[Any]:
    runs, jobs = known_runs(), []
    for run in runs:
        with suppress(OSError, Damaged):  # told below
            jobs += _jobs(run)
    queue = Queue(jobs)
    for run in runs:
        try:
            yield describe(Run.open(run.root), queue)
        except Exception as error:  # one run's trouble must not hide the others
            print(f"warning: cannot read {run.root}: {error}", file=sys.stderr)


def _jobs(run: Run) -> list[Submission]:
    submission = last_submission(run)
    return [submission, *submission.extras().values()]


def _listed(run: Run, queue: Queue) -> str:
    submission, step = last_submission(run), 0
    state = job_state(submission, queue)
    with suppress(Damaged):
        step = max((row["step"] for row in history.newest(run, "loss", 1)), default=0)
    # Loading and checking a whole config would take most of the time.
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    steps = yaml.load(submission.config_path.read_bytes(), loader)["trainer"]["steps"]
    return f"{state.state:<10} {step:>6}/{steps:<6} {state.job_id or 'local':<9} {run.root}"


def _summary(run: Run, queue: Queue) -> dict[str, Any]:
    submission = last_submission(run)
    state, extras = job_state(submission, queue), extra_states(submission, queue)
    rows, evaluations, checkpoint_step, nodes = [], [], None, []
    with suppress(Fatal, Damaged):  # `verify` explains
        rows = history.newest(run, "loss", _RECENT_STEPS)
        evaluations = history.newest(run, "eval_reward", 4)
        checkpoint_step = saved_step(run) or None
    plan, memory, notes, failures = make_plan(submission.config), {}, [], []
    with suppress(Damaged):
        nodes = describe_nodes(run, submission, state, extras)
        plan, memory = placement(run, submission), describe_memory(run, submission)
        notes += [each.describe() for job in _jobs(run) for each in job.shortages()]
    for attempt in run.attempts():
        with suppress(Damaged):
            if (record := attempt.record()) and record.note:
                notes.append(record.note)
            if record and record.submission == submission.number and (failed := attempt.failure()):
                failures.append(f"attempt {attempt.number}: {failed.message}")
    running = [submission.extra(i) for i, job in extras.items() if job.state == "running"]
    step, steps = rows[-1]["step"] if rows else 0, submission.config.trainer.steps
    pace = rows and state.is_alive and median(row["step_seconds"] for row in rows[-9:])
    return {
        "run_dir": str(run.root),
        "state": state.state,
        "reason": state.reason,
        "expected_start": state.job.start if state.job and state.state == "pending" else None,
        "step": step,
        "steps": steps,
        "seconds_left": pace * max(0, steps - step) if pace else None,
        "job_seconds_left": state.job.seconds_left
        if state.job and state.state == "running"
        else None,
        "checkpoint_step": checkpoint_step,
        "attempt": run.highest_attempt(),
        "job_id": state.job_id,
        "extra_jobs": [e.job_id for e in extras.values() if e.state in ("pending", "running")],
        "nodes": [vars(node) for node in nodes],
        "memory_plan": memory or None,
        "reward": rows[-1].get("reward") if rows else None,
        "eval_reward": evaluations[-1]["eval_reward"] if evaluations else None,
        **_balance(plan, running, rows),
        "export": str(run.export) if state.state == "completed" else None,
        "notes": notes
        + [
            f"submission {later.number} refreshed the code"
            for earlier, later in pairwise(run.submissions())
            if earlier.origin.code != later.origin.code
        ],
        "warnings": history.warnings(run)[-5:],
        "failures": failures[-5:],
        "error": state.error,
    }


def _balance(plan: Plan, extras: list[Submission], rows: list[Record]) -> dict[str, Any]:
    workers = plan.workers + sum(extra_placement(job).workers for job in extras)
    gpus_per_worker = max((len(own) for node in plan.nodes for own in node.workers), default=0)
    can_move = plan.placement != "shared"
    return balance(rows, plan.ranks, workers, gpus_per_worker if can_move else 0)


def _lines(summary: dict[str, Any]) -> Iterator[str]:
    shown = {name.replace("seconds_left", "time_left"): value for name, value in summary.items()}
    steps = shown.pop("steps")
    shown["step"] = f"{shown['step']} of {steps} ({shown['step'] / steps:.0%})"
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
    shown["memory_plan"] = [": ".join(each) for each in (shown["memory_plan"] or {}).items()]
    shown["nodes"] = list(_node_lines(shown["nodes"]))
    shown["failures"] = [_gist(failure) for failure in shown["failures"]]
    for name, value in shown.items():
        for item in value if isinstance(value, list) else [value]:
            if item is not None:
                yield f"{name:<16}{f'{item:.4g}' if isinstance(item, float) else item}"


def _node_lines(nodes: list[Record]) -> Iterator[str]:
    """In a large job, neighbours that are alike share a line, so that the odd one stands out."""

    def condition(node: Record) -> str:
        counts = {"trainer": node["ranks"], "rollout": node["workers"], "teacher": 1}
        roles = ", ".join(f"{role} x{counts[role]}" for role in node["roles"])
        reason = f": {_gist(node['reason'])}" if node["reason"] else ""
        return f"{roles}  {node['state']}{reason}"

    width = max((len(node["host"] or "-") for node in nodes), default=0)
    for text, group in groupby(nodes, condition):
        alike = list(group)
        if len(nodes) > _NODES_SHOWN and len(alike) > 2:
            yield f"{alike[0]['name']} to {alike[-1]['name']}  {text}"
        else:
            yield from (f"{n['name']:<7} {n['host'] or '-':<{width}}  {text}" for n in alike)


def _gist(message: str) -> str:
    """Of a traceback: who, and what."""
    lines = message.strip().splitlines()
    return " ".join(dict.fromkeys(lines[:1] + lines[-1:]))

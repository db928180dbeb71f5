"""How one run stands, or each of the user's runs. docs/commands.md describes the fields."""

import sys
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from statistics import median
from typing import Any

import yaml

from ..cluster.nodes import describe_memory, describe_nodes, extra_placement, placement
from ..cluster.plan.placement import Plan, make_plan
from ..cluster.state import Queue, extra_states, job_state, last_submission
from ..config.errors import Fatal
from ..protocol import provenance
from ..protocol.files import Damaged
from ..protocol.run.attempt import AttemptRecord
from ..protocol.run.directory import Run
from ..protocol.run.parts import export_losses
from ..protocol.run.submission import Submission
from ..protocol.weights.checkpoints import saved_step
from ..tracking import history
from ..tracking.balance import balance
from ..tracking.log import Record
from .login_node import log
from .login_node.known_runs import known_runs

_RECENT_STEPS = 100  # `balance` wants ten with the workers' figures, which not every step has
_STEP_FIELDS = {"attempt", "step_seconds"}  # a line without them is damaged


def status(run: Run) -> dict[str, Any]:
    """Report a run's state, progress and nodes, as `status --json` prints them.

    The fields that a damaged file would have given are left empty, and `verify` says why.
    """
    return _report(run, Queue(_jobs(run)))


def list_runs(runs: Sequence[Run] | None = None, in_full: bool = False) -> list[dict[str, Any]]:
    """Report on these runs, or on all of the user's. An unreadable one is logged and left out.

    Each report has `run_dir`, `state`, `step`, `steps` and `job_id`. With `in_full`, which is
    slower, it has every field of `status`.
    """
    runs, jobs, reports = known_runs() if runs is None else runs, [], []
    for run in runs:
        with suppress(OSError, Damaged):  # the loop below meets it again, and logs it
            jobs += _jobs(run)
    queue, describe = Queue(jobs), _report if in_full else _brief_report
    for run in runs:
        try:
            reports.append(describe(Run.open(run.root), queue))
        except Exception as error:  # one run's trouble must not hide the others
            log.warning(f"cannot read {run.root}: {error}")
    return reports


def _jobs(run: Run) -> list[Submission]:
    """The newest submission's main job, and those of its extra rollout nodes."""
    submission = last_submission(run)
    return [submission, *submission.extras().values()]


def _brief_report(run: Run, queue: Queue) -> dict[str, Any]:
    submission, step = last_submission(run), 0
    state = job_state(submission, queue)
    with suppress(Damaged):
        step = max((row["step"] for row in history.newest(run, "loss", 1)), default=0)
    # Loading and checking a whole config would take most of the time.
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    steps = yaml.load(submission.config_path.read_bytes(), loader)["trainer"]["steps"]
    progress = {"state": state.state, "step": step, "steps": steps}
    return {"run_dir": str(run.root), **progress, "job_id": state.job_id}


def _report(run: Run, queue: Queue) -> dict[str, Any]:
    submission = last_submission(run)
    state, extras = job_state(submission, queue), extra_states(submission, queue)
    rows, evaluations, checkpoint_step, nodes = [], [], None, []
    with suppress(Fatal, Damaged):
        rows = [r for r in history.newest(run, "loss", _RECENT_STEPS) if r.keys() >= _STEP_FIELDS]
        if run.facts.rows.get("eval") and not submission.config.algorithm.is_offline:
            evaluations = history.newest(run, "eval_reward", 4)  # if none, it reads the whole log
        checkpoint_step = saved_step(run) or None
    plan, memory, notes, failures = make_plan(submission.config), {}, [], []
    with suppress(Damaged):
        nodes = describe_nodes(run, submission, state, extras)
        plan, memory = placement(run, submission), describe_memory(run, submission)
        notes += [shortage.describe() for job in _jobs(run) for shortage in job.shortages()]
    notes += _rewinds(run)
    for attempt in history.recent_attempts(run):
        with suppress(Damaged):
            record = attempt.record()
            if record and record.submission == submission.number and (failed := attempt.failure()):
                failures.append(f"attempt {attempt.number}: {failed.message}")
    for earlier, later in pairwise(run.submissions()):
        if earlier.origin.code != later.origin.code:
            notes.append(f"submission {later.number} refreshed the code")
    warnings, is_exported = history.warnings(run)[-5:], state.state == "completed"
    if is_exported and (lost := export_losses(run)):
        warnings.append(f"{lost[0]}. `resume` exports the model again.")
        is_exported = False
    running = [submission.extra(i) for i, job in extras.items() if job.state == "running"]
    step, steps = rows[-1]["step"] if rows else 0, submission.config.trainer.steps
    pace = rows and state.is_alive and median(row["step_seconds"] for row in rows[-9:])
    return {
        "run_dir": str(run.root),
        "parent": _parent(run),
        "state": state.state,
        "reason": state.reason,
        "expected_start": state.start if state.state == "pending" else None,
        "step": step,
        "steps": steps,
        "seconds_left": pace * max(0, steps - step) if pace else None,
        "job_seconds_left": state.seconds_left if state.state == "running" else None,
        "checkpoint_step": checkpoint_step,
        "attempt": run.highest_attempt(),
        "job_id": state.job_id,
        "extra_jobs": [e.job_id for e in extras.values() if e.state in ("pending", "running")],
        "nodes": [vars(node) for node in nodes],
        "memory_plan": memory or None,
        "reward": rows[-1].get("reward") if rows else None,
        "eval_reward": evaluations[-1]["eval_reward"] if evaluations else None,
        **_balance(plan, running, rows),
        "export": str(run.export) if is_exported else None,
        "notes": notes,
        "warnings": warnings,
        "failures": failures[-5:],
        "error": state.error,
        "provenance": provenance.report(run),
    }


def _parent(run: Run) -> dict[str, Any] | None:
    with suppress(Damaged, IndexError):
        return vars(run.parents()[-1])
    return None


def _rewinds(run: Run) -> list[str]:
    """The note of each rewind. One is its submission's first attempt, so bisection finds it."""

    def next_record(number: int) -> AttemptRecord:
        for attempt in map(run.attempt, range(number, numbers.stop)):
            with suppress(Damaged):
                if record := attempt.record():
                    return record
        return AttemptRecord(sys.maxsize, "", 0)

    numbers, notes, place = range(1, run.highest_attempt() + 1), [], 0
    while place < len(numbers):
        if (first := next_record(numbers[place])).note:
            notes.append(first.note)
        place = bisect_right(
            numbers, first.submission, place + 1, key=lambda n: next_record(n).submission
        )
    return notes


def _balance(plan: Plan, extras: list[Submission], rows: list[Record]) -> dict[str, Any]:
    """Which role waits for the other, and the split of the GPUs that would even them out."""
    workers = plan.workers + sum(extra_placement(job).workers for job in extras)
    gpus_per_worker = max((len(gpus) for node in plan.nodes for gpus in node.workers), default=0)
    gpus_per_worker *= plan.worker_span
    can_move = plan.placement != "shared"
    return balance(rows, plan.ranks, workers, gpus_per_worker if can_move else 0)

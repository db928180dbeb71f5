"""The commands that only read a run."""

import json
import signal
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import typer

from ..cluster.plan import make_extra_plan, make_plan
from ..cluster.state import job_state, live_extras
from ..config.errors import Fatal
from ..protocol.checkpoints import saved_step
from ..protocol.files import Damaged, list_names
from ..protocol.run import Run
from ..protocol.submission import Submission
from ..tracking import history
from ..tracking.balance import balance
from ..tracking.log import Record, Tail
from ..tracking.verify import find_problems
from .control import RunDir

Json = Annotated[bool, typer.Option("--json", help="For programs.")]


def status(
    run_dir: Annotated[Path | None, typer.Argument(metavar="[RUN]")] = None, as_json: Json = False
) -> None:
    """Show how a run stands, or list those in ./runs."""
    if run_dir is None:
        folders = [folder for folder in sorted(Path("runs").glob("*/")) if Run(folder).exists()]
        summaries = [_summary(Run.open(folder)) for folder in folders]
        lines = [
            f"{s['state']:<10} {s['step']:>6}/{s['steps']:<6} {s['run_dir']}" for s in summaries
        ]
        print(
            json.dumps(summaries) if as_json else "\n".join(lines) or "There is no run in ./runs."
        )
        return
    summary = _summary(Run.open(run_dir))
    if as_json:
        print(json.dumps(summary))
        return
    summary["step"] = f"{summary['step']} of {summary.pop('steps')}"
    idle = [summary.pop(f"{role}_idle_share") for role in ("trainer", "rollout")]
    if summary["bottleneck"]:
        summary["bottleneck"] += " (idle: trainer {:.0%}, rollout {:.0%})".format(*idle)
    if split := summary["balanced_gpus"]:
        summary["balanced_gpus"] = "{trainer} for the trainer, {rollout} for rollout".format(
            **split
        )
    for name, value in summary.items():
        for item in value if isinstance(value, list) else [value]:
            if item is not None:
                print(f"{name:<16}{f'{item:.4g}' if isinstance(item, float) else item}")


def _summary(run: Run) -> dict[str, Any]:
    submission, rows = run.submissions()[-1], []
    state, checkpoint_step = job_state(submission), None
    with suppress(Fatal, Damaged):  # `verify` explains
        rows = history.metrics(run)
        checkpoint_step = saved_step(run) or None
    records = []
    for attempt in run.attempts():
        with suppress(Damaged):
            records.append(attempt.record())
    extras = live_extras(submission)
    return {
        "run_dir": str(run.root),
        "state": state.state,
        "reason": state.reason,
        "step": rows[-1]["step"] if rows else 0,
        "steps": submission.config.trainer.steps,
        "checkpoint_step": checkpoint_step,
        "attempt": run.highest_attempt(),
        "job_id": state.job_id,
        "extra_jobs": [extra.job_id for extra in extras.values()],
        **{
            name: next((row[name] for row in reversed(rows) if name in row), None)
            for name in ("reward", "eval_reward")
        },
        **_balance(submission, [i for i, job in extras.items() if job.state == "running"], rows),
        "export": str(run.export) if state.state == "completed" else None,
        "notes": [record.note for record in records if record and record.note]
        + [
            f"submission {later.number} refreshed the code"
            for earlier, later in pairwise(run.submissions())
            if earlier.origin.code != later.origin.code
        ],
        "warnings": history.warnings(run)[-5:],
        "error": state.error,
    }


def _balance(submission: Submission, extras: list[int], rows: list[Record]) -> dict[str, Any]:
    plan = make_plan(submission.config)
    workers = plan.workers + sum(
        make_extra_plan(submission.extra(i).config).workers for i in extras
    )
    can_move = plan.gpus_per_node > 0 and plan.placement != "shared"
    return balance(rows, plan.ranks, workers, submission.config.rollout.tensor_parallel * can_move)


def logs(
    run_dir: RunDir,
    follow: Annotated[bool, typer.Option("-f", "--follow", help="Until the run ends.")] = False,
) -> None:
    """Print what the job, the ranks and the workers have logged."""
    run, tails = Run.open(run_dir), dict[Path, Tail]()
    while True:
        last = not follow or not job_state(run.submissions()[-1]).is_alive
        for _ in range(1 if last else 10):  # Slurm is asked less often than the files are read
            for path in _log_files(run):
                for line in tails.setdefault(path, Tail(path)).lines():
                    print(f"[{path.stem}] {line}", flush=follow)
            if last:
                return
            time.sleep(0.5)


def _log_files(run: Run) -> list[Path]:
    jobs = [job for each in run.submissions() for job in (each, *each.extras().values())]
    processes = [each.logs / name for each in run.attempts() for name in list_names(each.logs)]
    return [log for job in jobs for log in job.job_logs()] + processes


def metrics(run_dir: RunDir) -> None:
    """Print one JSON object per step."""
    for row in history.metrics(Run.open(run_dir)):
        print(json.dumps(row))


def samples(run_dir: RunDir, as_json: Json = False) -> None:
    """Print the training samples that were kept."""
    for sample in history.samples(Run.open(run_dir)):
        if as_json:
            print(json.dumps(sample))
            continue
        prompt = sample["prompt"]
        if not isinstance(prompt, str):
            prompt = "\n".join(f"{message['role']}: {message['content']}" for message in prompt)
        print(f"--- step {sample['step']}, row {sample['row']}, reward {sample['reward']:.3g}")
        print(_printable(f"{prompt}\n>>> {sample['completion']}\n"))


def _printable(text: str) -> str:
    """A completion may hold a terminal's escape codes."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)


def verify(run_dir: RunDir) -> None:
    """Check every pointer, manifest and hash, and that each prompt was trained on once."""
    if problems := list(dict.fromkeys(find_problems(Run.open(run_dir)))):
        raise Fatal("the run directory is damaged:\n" + "\n".join(problems))
    print("The run directory is whole.")


def dashboard(
    run_dirs: Annotated[list[Path], typer.Argument(metavar="RUN...")],
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Default: 5000, or any that is free.")
    ] = None,
) -> None:
    """Serve MLflow's UI for some runs on loopback, until Ctrl-C."""
    from ..tracking.dashboard import mlflow_server
    from ..tracking.mlflow_sync import SYNC_SECONDS, Mirror

    runs = {run.id: run for run in map(Run.open, run_dirs)}.values()
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        store = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurmrl-")))
        address = stack.enter_context(mlflow_server(store, port))
        mirrors, shown = {run: Mirror(run, address) for run in runs}, False
        while True:
            for run, mirror in mirrors.items():
                try:
                    mirror.sync(job_state(run.submissions()[-1]).state)
                except Exception as error:  # one run's trouble must not hide the others
                    print(f"warning: cannot sync {run.root}: {error}", file=sys.stderr)
            if not shown:
                print(f"MLflow is at {address}", flush=True)
                shown = True
            time.sleep(SYNC_SECONDS)

"""The commands on a run, at ten times its steps, restarts and logs, and the number of runs.

    python benchmarks/cpu/growth/runs.py [PROJECT]

The large runs are made from a real one of a tiny model: the folder `run` in PROJECT, or else one
that is trained first.
"""

import json
import os
import shutil
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[3] / "tests/support"))

import mlflow
import tiny
from harness import Project
from measure import MOST_RATIO, command, finish, growth, refusal

from slurmrl.api.login_node.known_runs import remember
from slurmrl.api.resume import resume
from slurmrl.cli.main import make_app
from slurmrl.cli.progress import Progress
from slurmrl.cluster.backends.local import LocalBackend
from slurmrl.cluster.state import last_submission
from slurmrl.protocol.run.attempt import Failure, Start
from slurmrl.protocol.run.directory import Run
from slurmrl.protocol.run.side import JobFolder, Launch
from slurmrl.protocol.run.submission import this_process
from slurmrl.protocol.weights import manifest
from slurmrl.protocol.weights.checkpoints import Checkpoints, checkpoints_by_step
from slurmrl.tracking import history
from slurmrl.tracking.ledger import Ledger
from slurmrl.tracking.log import append
from slurmrl.tracking.mlflow import sync
from slurmrl.tracking.mlflow.dashboard import keep_to_loopback, mlflow_server
from slurmrl.trainers.metrics.recorder import Recorder

HARDLY = 2  # the most that `status` may grow, at ten times the steps
KEEP_EVERY_STEPS, ATTEMPTS_PER_RESUME = 100, 5
LOG_LINE = "2026-01-01 00:00:00,000 step 1: reward 0.250 in 12.5 s, and what a library adds\n"


class Grower:
    """Writes the steps of a long run after the pattern of a short one's."""

    def __init__(self, real):
        self.real, rows = real, list(history.surviving(real, "metrics"))
        sources = {f"reward_on/source-{number}": 0.123456789 for number in range(20)}
        self.row = [row for row in rows if "loss" in row][-1] | sources
        self.evaluation = [row for row in rows if "eval_reward" in row][-1]
        self.sample = next(history.surviving(real, "samples")) | {"completion": "word " * 2000}
        self.prompts = real.submission(1).config.trainer.prompts_per_step
        self.checkpoint = real.checkpoints / [*checkpoints_by_step(real).values()][-1]

    def add_steps(self, attempt, steps):
        def rows(step):
            common = {"step": step, "attempt": attempt.number, "time": self.row["time"] + step}
            yield self.row | common | {"tickets": [(step - 1) * self.prompts, step * self.prompts]}
            if step % 10 == 0:
                yield self.evaluation | common

        for start in range(0, len(steps), 1000):
            part = steps[start : start + 1000]
            append(attempt.metrics, (row for step in part for row in rows(step)))
            append(attempt.samples, (self.sample | {"step": step} for step in part))

    def grow(self, folder, steps, attempts=1):
        run, each = Run(shutil.copytree(self.real.root, folder)), steps // attempts
        record = run.attempt(1).record()
        for replaced in (run.attempt(1).folder, *run.checkpoints.glob("*-step-*")):
            shutil.rmtree(replaced)
        for done in range(attempts):
            submission = run.submission(1 + done // ATTEMPTS_PER_RESUME)
            if not submission.folder.exists():
                shutil.copytree(self.real.submission(1).folder, submission.folder)
                run.show(submission)
            attempt = run.new_attempt(
                replace(record, submission=submission.number), run.attempt(done)
            )
            start = Start(done * each, [], [[n, n * each] for n in range(1, done + 1)])
            attempt.record_start(start)
            attempt.record_failure(Failure("a rank was killed", "killed"))
            append(attempt.warnings, [{"text": "most completions were cut off"}])
            for role in ("trainer", "rollout"):
                (attempt.logs / f"{role}-node0-0.log").write_text(LOG_LINE * each)
            for marker in ("began", "leave", "over"):
                submission.mark(marker, f"local-{attempt.number}")
            self.add_steps(attempt, range(done * each + 1, (done + 1) * each + 1))
        saved = range(steps, start.step, -KEEP_EVERY_STEPS)[::-1]
        kept = [self.add_checkpoint(run, attempt, step) for step in saved]
        attempt.checkpoint_pointer.write_text(json.dumps({"kept": kept}))
        (run.checkpoints / "LATEST").write_text(f"{kept[-1]}\n")
        return run

    def add_checkpoint(self, run, attempt, step):
        folder, end = run.checkpoints / f"{attempt.number}-step-{step:06}", step * self.prompts
        manifest.link_folder(self.checkpoint, folder)
        state = {"step": step, "optimizer_steps": step, "next_ticket": end}
        state |= {"attempt": attempt.number, "start": vars(attempt.start())}
        state |= {"ledger": vars(Ledger([[0, end]], step, step))}
        real = manifest.read_manifest(folder)
        manifest.seal(folder, replace(real, state=real.state | state))
        return folder.name


class Sink:
    """MLflow's client with a server that forgets, since a real one takes 5,000 points a second."""

    def __init__(self):
        info = SimpleNamespace(run_id="1", lifecycle_stage="active")
        self.run = SimpleNamespace(info=info, data=SimpleNamespace(params={}, tags={}))

    def get_experiment_by_name(self, _):
        return SimpleNamespace(experiment_id="1", lifecycle_stage="active")

    def get_run(self, *_):
        return self.run

    create_run = get_run

    def set_tag(self, _, key, value):
        self.run.data.tags[key] = value

    def __getattr__(self, _):
        return lambda *_, **__: []


def first_sync(run):
    mock.patch.object(sync, "connect", lambda _: Sink()).start()
    return partial(sync.Mirror(run, "").sync, "running")


def later_syncs(grower, run):
    (again := first_sync(run))()
    attempt, last = run.attempt(run.highest_attempt()), history.newest(run, "loss", 1)[0]["step"]

    def work():
        for step in range(last + 1, last + 31, 3):
            grower.add_steps(attempt, range(step, step + 3))
            again()

    return work


def polls(run):
    (progress := Progress(run, last_submission(run))).show()
    return lambda: [progress.show() for _ in range(100)]


def pruning(run):
    """What the trainer does after each save."""
    policy = replace(run.submission(1).config.checkpoint, keep_every_steps=KEEP_EVERY_STEPS)
    checkpoints = Checkpoints(run, run.attempt(run.highest_attempt()), policy)
    checkpoints.kept = list(checkpoints_by_step(run).values())
    return partial(checkpoints.prune, [])


def without_tasks(work):
    """A side job's part on the login node. Its tasks, one for each checkpoint, are left waiting."""

    def record_launch(_, __, tasks):
        launch = Launch(*this_process(), len(tasks.arguments), [], str(tasks.folder))
        JobFolder(tasks.folder).record_launch(launch)

    mock.patch.object(LocalBackend, "run_tasks", record_launch).start()
    return work


def on_a_run(grower, what, size, runs, hardly):
    """`runs` has the two runs, by size. `hardly` is the limit for what reads only a run's end."""

    def measure(name, prepare, most=MOST_RATIO):
        growth(f"{name}: {what}", size, lambda n: prepare(runs[n]), most)

    def of_command(name, *flags, most=MOST_RATIO):
        measure(" ".join([name, *flags]), lambda run: command(name, run.root, *flags), most)

    def trainer_start(run):
        return partial(Recorder, run, run.attempt(1), run.submission(1).config)

    of_command("status", most=hardly)
    for name in ("metrics", "samples", "logs", "verify", "stop"):
        of_command(name)
    of_command("samples", "--step", "2900:2999", most=hardly)
    measure("progress", lambda run: Progress(run, last_submission(run)).show)
    measure("100 polls of the progress", lambda run: quietly(polls, run))
    measure("the trainer's reading of its past", trainer_start)
    measure("pruning the checkpoints", pruning)
    measure("a first sync", first_sync)
    measure("10 syncs of 3 new steps", partial(later_syncs, grower))
    measure("eval's checks", lambda run: without_tasks(command("eval", run.root)))
    measure("export's checks", lambda r: without_tasks(command("export", r.root, f"{r.root}-out")))
    measure("resume's checks", lambda run: partial(resume, run, ["trainer.steps=99999"]))
    for run in runs.values():
        shutil.rmtree(run.root)


def quietly(function, *arguments):
    with (
        Path(os.devnull).open("w") as nowhere,
        mock.patch.multiple(sys, stdout=nowhere, stderr=nowhere),
    ):
        return function(*arguments)


def new_place(folder):
    return Path(tempfile.mkdtemp(dir=folder), "run")


def with_log(grower, folder, text, size):
    run = grower.grow(new_place(folder), 10)
    (run.attempt(1).logs / "trainer-node0-0.log").write_text(text * size)
    return command("logs", run.root)


def with_hole(grower, folder, name, megabytes):
    """A crash can leave NULs of any length in a log."""
    run = grower.grow(new_place(folder), 10)
    os.truncate(run.attempt(1).metrics, megabytes << 20)
    return command(name, run.root)


def known_runs(real, folder, count):
    os.environ["XDG_STATE_HOME"] = str(folder := new_place(folder))
    for number in range(count):
        remember(Run(shutil.copytree(real.root, folder / str(number), copy_function=os.link)))
    return command("status")


def scoring(project, folder, count):
    with (path := folder / "completions.jsonl").open("w") as file:
        for n in range(count):
            row = {"prompt": f"say {n // 4}", "answer": "7", "completion": "word " * 2000}
            print(json.dumps(row), file=file)
    return command("score", project / "config.yaml", path, "rewards=[exact]")


def main(folder, project):
    make_app(), mlflow.MlflowClient  # for their imports, which would hide the growth
    os.chdir(folder)
    grower = Grower(real := Run(shutil.copytree(project / "run", folder / "real")))
    long = {n: grower.grow(folder / f"steps-{n}", n) for n in (3000, 30_000)}
    on_a_run(grower, "steps", 3000, long, HARDLY)
    restarted = {n: grower.grow(folder / f"attempts-{n}", 3000, n) for n in (100, 1000)}
    on_a_run(grower, "attempts", 100, restarted, MOST_RATIO)
    growth("logs: lines", 50_000, partial(with_log, grower, folder, LOG_LINE))
    growth("logs: characters of a line", 10**7, partial(with_log, grower, folder, "x"))
    for name in ("status", "metrics"):
        growth(f"{name}: MiB of NULs", 100, partial(with_hole, grower, folder, name))
    growth("the list of runs", 30, partial(known_runs, real, folder))
    growth("score: completions", 1000, partial(scoring, project, folder))
    keep_to_loopback()
    with mlflow_server(Path(tempfile.mkdtemp(dir=folder)), 0) as server:

        def real_sync(steps):
            mirror = sync.Mirror(grower.grow(new_place(folder), steps), server.uri)
            return partial(mirror.sync, "completed")

        growth("a first sync to real MLflow: steps", 30, real_sync)
    many_samples = command("eval", real.root, "--samples", 10**9)
    refusal("10^9 samples", partial(without_tasks, many_samples), says="65,536")
    refusal("10^9 nodes", lambda: command("scale", real.root, "--nodes", 10**9), says="16,384")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        if sys.argv[1:]:
            given = Path(sys.argv[1]).resolve()
        else:
            given = tiny.make_project(Path(name, "project"), tiny.make_model(Path(name, "model")))
            Project(given).call("config.yaml")
        main(Path(name), given)
    finish()

"""What a user does with a run, and what must be true afterwards whatever has failed meanwhile."""

import hashlib
import json
import os
import shutil
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import tiny
from harness import model_files
from transformers.utils.logging import disable_progress_bar, set_verbosity_error

from slurmrl.api import results
from slurmrl.cluster.state import job_state
from slurmrl.data.order import row_of
from slurmrl.protocol.run.directory import Run
from slurmrl.protocol.run.parts import data_of, export_of, model_of
from slurmrl.protocol.weights import checkpoints
from slurmrl.protocol.weights.manifest import read_manifest
from slurmrl.tracking import history

from .disk import disk
from .machine import Process, machine

# Three steps meet a delta, a full copy, and checkpoints that are pruned, best and permanent.
CONFIG = """\
name: tiny
seed: 0
run_dir: run
model: {path: model}
data: {train: train.jsonl, eval: eval.jsonl}
rewards: [{fn: "own.py:reward"}]
trainer: {steps: 3, lr: 1e-5, prompts_per_step: 1, dtype: float32, full_weights_every: 2}
rollout: {group_size: 2, max_new_tokens: 2, max_staleness: 0}
eval: {every_steps: 3}
checkpoint: {every_steps: 1, keep: 1, keep_every_steps: 2, keep_best: true}
cluster: {backend: local, gpus_per_node: 0, node_timeout_seconds: 2, max_restarts: 50}
tracking: {samples: all}
"""
CODE = """\
def reward(completions):
    print("scoring")
    return [index + len(str(text)) / 100 for index, text in enumerate(completions)]

def hook(folder):
    assert (folder / "manifest.json").exists()
    (folder.parents[2] / "tmp" / f"hooked-{folder.name[-1]}").touch()
"""
# It fails on every prompt but the first step's and the evaluation's, and so stops the second step.
FAILING_CODE = """\
def reward(completions, prompts):
    assert any(f"say {{n}}" in str(prompts) for n in ({spared}, 9))
    return [index + len(str(text)) / 100 for index, text in enumerate(completions)]
"""
KINDS = {
    "grpo": ["data.system_prompt=hello"],
    "lora": ["lora.rank=2", "trainer.lr=1e-2", "data.eval=null", "checkpoint.keep_best=false"],
    "sft": ["algorithm.name=sft", "rewards=[]", "checkpoint.hook=own.py:hook"],
}
ROWS, MOST_TRIES = 5, 30


class Lost(Exception):
    """The run has not kept its promise."""


def make_project(folder):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    disable_progress_bar()
    set_verbosity_error()
    tiny.make_model(folder / "model", **sizes)
    for name, numbers in (("train", range(ROWS)), ("more", range(10, 20)), ("eval", [9])):
        rows = [{"prompt": tiny.turns(("user", f"say {n}")), "completion": f"{n}"} for n in numbers]
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    (folder / "config.yaml").write_text(CONFIG)


def digests(folder):
    contents = model_files(folder).items()
    return {name: hashlib.sha1(content).hexdigest()[:8] for name, content in contents}


class User:
    """Types commands, and after a failure does what the manual says: `resume`, or try again."""

    def __init__(self, folder, kind, on_repeat):
        self.kind, self.on_repeat = kind, on_repeat
        self.root, self.out, self.saved_step = folder / "run", folder / "out", 0
        self.found = {}

    @property
    def run(self):
        return Run(self.root)

    def start(self, *words):
        return Process([sys.executable, "-P", "-m", "slurmrl.cli.main", *words])

    def finish(self, command):
        """Returns whether the command succeeded, once all that it started has ended."""
        machine.wait(lambda: not machine.running())
        disk.recover()
        if command.traceback:
            raise Lost(f"`{command.args[4]}` ended with a traceback:\n{command.traceback[-1500:]}")
        return command.returncode == 0

    def until_done(self, act):
        for _ in range(MOST_TRIES):
            if act():
                return
            if not self.on_repeat():
                break
        last = machine.processes[
            max(p for p, each in machine.processes.items() if each.log is None)
        ]
        raise Lost(f"it cannot go on:\n{''.join(last.output)[-1500:]}")

    def clear_up(self, folder):
        """A command that fails removes its new folder itself, unless it was killed, or was told
        that the folder was somebody else's."""
        if disk.last_fault in ("crash", "misreport"):
            shutil.rmtree(folder, ignore_errors=True)

    def watch_saved_step(self):
        """A run that began again would reach the same weights, so only this can tell."""
        if self.run.exists():
            if (step := checkpoints.saved_step(self.run)) < self.saved_step:
                raise Lost(f"the saved step went back from {self.saved_step} to {step}")
            self.saved_step = step

    @property
    def state(self):
        submissions = self.run.submissions() if self.run.exists() else []
        return job_state(submissions[-1]).state if submissions else None

    def train(self, *words, meanwhile=None):
        """Run or resume, and return whether the run has completed."""
        if self.state:
            command = self.start("resume", "run", *words)
        else:
            self.clear_up(self.root)
            command = self.start("config.yaml", *KINDS[self.kind])
        if meanwhile:
            meanwhile(command)
        self.finish(command)
        return self.state == "completed"

    def complete(self):
        if self.state != "completed":
            self.until_done(self.train)

    def after_step(self, command, step):
        """Wait until the trainer has made this step. Returns False if the command ended first."""
        said = f"updated to version {step}"

        def has_stepped():
            trainers = machine.running("trainers.main")
            return any(said in text for each in trainers for text in each.output)

        machine.wait(lambda: command.returncode is not None or has_stepped())
        return command.returncode is None

    def findings(self):
        """All that must be the same as after an unbroken run."""
        run = self.run
        if problems := results.verify(run):
            raise Lost(f"verify: {problems}")
        kept = checkpoints.checkpoints_by_step(run)
        hooked = [path.name for path in self.root.parent.glob("tmp/hooked-*")]
        awaiting = checkpoints.Checkpoints(run, None, None).awaiting_hook()
        rows = history.metrics(run)
        fields = ("step", "tickets", "dropped", "loss", "reward", "eval_reward", "eval_loss")
        return self.found | {
            "state": self.state,
            "export": digests(run.export),
            "hooked or kept for it": {name[-1] for name in (*hooked, *awaiting)},
            "manifests": [
                [p.name for p in part(run).read()] for part in (model_of, data_of, export_of)
            ],
            "metrics": [{name: row[name] for name in fields if name in row} for row in rows],
            "samples": [
                (s["step"], s["row"], s["completion"]) for s in history.surviving(run, "samples")
            ],
            "checkpoints": {
                step: hash(str(read_manifest(run.checkpoints / kept[step]).shards))
                for step in (2, 3)
                if step in kept
            },
        }


def submit(user):
    """Only for the snapshot of a run whose job has not begun."""
    command = user.start("config.yaml", *KINDS[user.kind])
    machine.wait(lambda: machine.running("keeper") or command.returncode is not None)
    assert command.returncode is None, "".join(command.output)


def stop(user):
    def ask(command):
        if user.after_step(command, 1):
            user.start("stop", "run").wait()

    user.train(meanwhile=ask)


def stop_and_resume(user):
    stop(user)
    user.complete()


def kill_each_process(user):
    """So that the calls which handle a failure fail too."""

    def kill(command):
        for step, module in ((1, "rollout.main"), (2, "trainers.main"), (3, "node.agent")):
            if user.after_step(command, step):
                for process in machine.running(module):
                    process.deliver(signal.SIGKILL)

    if not user.train(meanwhile=kill):
        user.on_repeat()
        user.complete()


def mend_reward(user):
    """The reward stops the run with a batch in hand, at a step that has no checkpoint yet."""

    def has_failed():
        user.train("--refresh-code", "checkpoint.every_steps=2")
        return "the reward" in (job_state(user.run.submissions()[-1]).error or "")

    Path("own.py").write_text(FAILING_CODE.format(spared=row_of(0, ROWS, seed=0)))
    user.until_done(has_failed)
    Path("own.py").write_text(CODE)
    user.until_done(lambda: user.train("--refresh-code"))


def rewind(user):
    def is_rewound():
        user.saved_step, before = 2, user.run.highest_attempt()
        user.train("--from-step", "2")
        return user.state == "completed" and user.run.highest_attempt() > before

    user.until_done(is_rewound)


def export(user):
    def is_exported():
        if user.finish(user.start("export", "run", "out", "--step", "2")):
            return True
        if any((user.out / name).exists() for name in ("config.json", "adapter_config.json")):
            return True  # the manual says that it is whole then
        user.clear_up(user.out)
        return False

    user.until_done(is_exported)
    user.found["out"] = digests(user.out)


def evaluate(user):
    def is_evaluated():
        if succeeded := user.finish(command := user.start("eval", "run", "--steps=2", "--json")):
            line = next(text for text in command.output if text.startswith("{"))
            (result,) = json.loads(line)["checkpoints"]
            # A second try has another number, in the files' paths and in each sample.
            for key in ("samples_file", "pass_rates_file"):
                records = map(json.loads, Path(result[key]).read_text().splitlines())
                result[key] = [each | {"evaluation": None} for each in records]
            user.found["eval"] = result
        return succeeded

    user.until_done(is_evaluated)


def fork(user):
    branch = Run(user.out)

    def is_completed():
        if branch.exists():
            user.finish(user.start("resume", "out"))
        else:
            user.clear_up(user.out)
            user.finish(user.start("fork", "run", "out", "--step", "2"))
        return branch.exists() and job_state(branch.submissions()[-1]).state == "completed"

    user.until_done(is_completed)
    user.found["fork"] = digests(branch.export), results.verify(branch)


def change_data(user):
    """The new set has no weight, so the run must end as one that never had it."""
    sets = "data.train=[{path: train.jsonl, weight: 1}, {path: more.jsonl, weight: 0}]"
    user.until_done(lambda: user.state == "completed" or user.train(sets))
    user.found["data"] = user.run.facts.rows


class Story(NamedTuple):
    kind: str
    begins: Callable | None
    """What has happened before, without faults. It is restored from a snapshot."""
    tell: Callable


# A call site belongs to the first story that reaches it, so the cheaper ones come first.
STORIES = {
    "train": Story("grpo", submit, User.complete),
    "resume": Story("grpo", stop, User.complete),
    "submit": Story("grpo", None, User.complete),
    "export": Story("grpo", User.complete, export),
    "eval": Story("grpo", User.complete, evaluate),
    "rewind": Story("grpo", User.complete, rewind),
    "fork": Story("grpo", User.complete, fork),
    "data": Story("grpo", stop, change_data),
    "stop": Story("grpo", submit, stop_and_resume),
    "kills": Story("grpo", submit, kill_each_process),
    "reward": Story("grpo", submit, mend_reward),
    "sft": Story("sft", submit, User.complete),
    "lora": Story("lora", submit, User.complete),
}


class Stage:
    """A project's folder, in which one story after another is told."""

    def __init__(self, folder: Path):
        self.folder, self.snapshots = folder, {}
        make_project(folder)
        os.chdir(folder)

    def tell(self, story, trial):
        """Tell a story with the trial's faults, and return what the user finds in the end."""
        if story.begins and story[:2] not in self.snapshots:
            self.act(story.kind, None, story.begins, None)
            snapshot = self.snapshots[story[:2]] = self.folder / f"snapshot-{len(self.snapshots)}"
            (self.folder / "run").rename(snapshot)
        return self.act(story.kind, self.snapshots.get(story[:2]), story.tell, trial)

    def unbroken(self, kind, trial):
        """What the user finds after a run of this kind that nothing has interrupted."""
        return self.tell(Story(kind, submit, User.complete), trial)

    def act(self, kind, snapshot, tell, trial):
        machine.boot()
        for name in ("run", "out", "tmp"):
            shutil.rmtree(self.folder / name, ignore_errors=True)
        (self.folder / "tmp").mkdir()
        (self.folder / "own.py").write_text(CODE)
        if snapshot:
            shutil.copytree(snapshot, self.folder / "run")
        user, problems = User(self.folder, kind, trial and trial.on_repeat), []

        def on_start(process):
            if process.module == "trainers.main":
                try:
                    with machine.unobserved():
                        user.watch_saved_step()
                except Exception as error:
                    problems.append(error)
            trial.on_start(process)

        if trial:
            machine.on_start = on_start
        disk.watch([user.root, user.out], trial.choose if trial else lambda site: None)
        try:
            user.watch_saved_step()
            tell(user)
        finally:
            machine.halt()
        if problems:
            raise problems[0]
        return trial and user.findings()

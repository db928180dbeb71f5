"""The real training loop and protocol, in one process, with kills and stale reads injected.

Three things are fake. The model's "weights" are the list of tickets that it was trained on. The
workers are `World.work`. And the trainer's threads run only where it would sleep or compute, so
that the order of writes is the same each time.
"""

import itertools
import math
import os
from collections import deque
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch

from slurmrl.config.schema import Config, Data, Model, Reward, Source
from slurmrl.data.group import Failures, Group, GroupScores, Sample
from slurmrl.data.store import Summary
from slurmrl.protocol import files
from slurmrl.protocol.exchange import outcomes
from slurmrl.protocol.exchange.mailbox import Assignment
from slurmrl.protocol.run.attempt import AttemptRecord
from slurmrl.protocol.run.directory import Facts, Run
from slurmrl.protocol.run.memory import MemoryPlan, TrainerPlan, WorkerPlan
from slurmrl.protocol.run.submission import Origin
from slurmrl.protocol.weights.checkpoints import find_lineage, step_of
from slurmrl.protocol.weights.deltas import read_version
from slurmrl.protocol.weights.manifest import read_manifest
from slurmrl.protocol.weights.versions import Catalog, complete_model
from slurmrl.runtime.process import Process
from slurmrl.tracking import history
from slurmrl.tracking.verify import find_problems
from slurmrl.trainers.loop import Training
from slurmrl.trainers.metrics import recorder
from slurmrl.trainers.metrics.sums import LossSums, UpdateResult
from slurmrl.trainers.parallel import restoring, storage
from slurmrl.trainers.parallel.ranks import RankGroup
from slurmrl.trainers.sources.rollouts import RolloutSource
from slurmrl.trainers.state.writer import StateWriter, WriteQueue
from slurmrl.trainers.text.rollouts import TextRollouts

PROMPTS = 2
RESULT = UpdateResult(LossSums({"loss": 1.0}, {"logprob_gap": 0.0}, 1), grad_norm=1.0)
_SLOTS = 256
WRITES = [(os, name) for name in ("replace", "rename", "link", "mkdir", "unlink", "rmdir")]
WRITES += [(files, "sync"), (files, "create_marker"), (recorder, "append")]


class Killed(BaseException):
    pass


@contextmanager
def killed_at(point):
    """The write with this number never happens, nor does any after it: no handler tidies up."""
    state = SimpleNamespace(writes=0, was_killed=False)

    def guard(real):
        def write(*arguments, **options):
            if point is not None and state.writes >= point:
                state.was_killed = True
                raise Killed
            state.writes += 1
            return real(*arguments, **options)

        return write

    patches = [patch.object(owner, name, guard(getattr(owner, name))) for owner, name in WRITES]
    patches.append(patch.object(os, "fsync", lambda descriptor: None))
    for each in patches:
        each.start()
    try:
        with suppress(Killed):
            yield state
    finally:
        for each in patches:
            each.stop()


class Idle(Exception):
    """The trainer would sleep, and nothing is left to happen that could wake it."""


class Deferred:
    """In place of a writer's thread: work is done only when somebody waits."""

    def __init__(self):
        self.queue = deque()

    def submit(self, function, *arguments):
        self.queue.append((future := Future(), function, arguments))
        return future

    def run_one(self):
        future, function, arguments = self.queue.popleft()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)


class EventThread:
    """In place of the loop's event thread: it runs inside the update, until it is idle."""

    is_running = False

    def submit(self, function):
        self._function, future = function, Future()
        future.set_result(None)
        return future

    def run(self):
        self.is_running = True
        with suppress(Idle):
            self._function()
        self.is_running = False


class OneRank(RankGroup):
    """The first rank without a process group. When it sleeps, a file is written, or else
    `others_act` is called. Files are written during an update only if `updates_are_slow`."""

    mesh = SimpleNamespace(rank=0, size=1, data_shards=1, data_shard_of=lambda rank: 0)
    updates_are_slow, _last_call = False, math.inf

    def __init__(self):
        self.urgent, self.bulk, self.event_thread = Deferred(), Deferred(), EventThread()
        self.learner = FakeLearner(self.event_thread.run)
        queues = WriteQueue(thread=self.urgent), WriteQueue(thread=self.bulk)
        self.writer = StateWriter(self.learner.device, 1 << 40, queues=queues)
        self.writer.has_finished = SimpleNamespace(
            wait=self.sleep, set=lambda: None, clear=lambda: None
        )

    def sleep(self, seconds):
        if self.event_thread.is_running and not self.updates_are_slow:
            raise Idle
        if not self.write_a_file():
            self.others_act(seconds)

    def others_act(self, seconds):
        raise Idle

    def write_a_file(self):
        for thread in (self.urgent, self.bulk):
            if thread.queue:
                thread.run_one()
                return True
        return False

    def _call(self, calls):
        with (
            patch.multiple(
                storage, weight_files=FakeLearner.weights, state_files=FakeLearner.state
            ),
            patch.multiple(
                restoring,
                restore_weights=FakeLearner.restore,
                restore_moments=lambda learner, folder: None,
                require_initial_weights=lambda learner: None,
            ),
        ):
            return [function(self, *arguments) for function, arguments in calls]


class FakeLearner:
    device, packs, token_budget = torch.device("cpu"), True, 1 << 20

    def __init__(self, compute):
        self.trained, self.compute, self.tree_costs = [], compute, {}
        self.gradient, self.averages = [], {}

    def computing_with(self, average):
        return nullcontext()

    def accumulate(self, batches, *_):
        self.compute()
        self.gradient += [int(tree.prompt_ids[0]) for batch in batches for tree in batch]
        return True

    def warm_up(self):
        self.compute()

    def update(self, batches, *_):
        self.accumulate(batches)
        self.trained, self.gradient = self.trained + sorted(self.gradient), []
        return RESULT

    def weights(self):
        slots = torch.full([_SLOTS], -1)
        slots[: len(self.trained)] = torch.tensor(self.trained[:_SLOTS])
        return [(f"-{name}", {name: slots}) for name in "ab"]

    def state(self):
        return [(f"-{name}", {name: torch.tensor([-1, *self.trained])}) for name in "ab"]

    def restore(self, folder):
        self.trained = trained_in(folder)

    def optimizer_steps(self):
        return len(self.trained) // PROMPTS

    def tick(self):
        pass


def link_version(run, name, checkpoint, folder):
    """The export of these "weights", for which there is no model to supply other tensors."""
    shards = read_manifest(run.weights / name).shards
    for file in shards:
        files.link_or_copy(run.weights / name / file, folder / file)
    complete_model(run, folder, shards)
    return shards


def write_summary(run, rows):
    """The trainer reads no row, but draws their numbers."""
    run.data.mkdir()
    Summary([], [], [], [{"name": "x", "split": "train", "rows": rows}], []).write(run.data)


def make_training(process, ranks):
    training = Training(process, ranks, RolloutSource, TextRollouts, ranks.event_thread)
    saver = training.saver
    saver.export = patch("slurmrl.trainers.state.saver.write_version", link_version)(saver.export)
    return training


def trained_in(checkpoint):
    return dict(read_version([checkpoint]))["a"].tolist()[1:]


def served_in(run, name):
    slots = dict(read_version(Catalog(run.weights).route(name)))["a"]
    return slots[slots >= 0].tolist()


class World:
    def __init__(self, folder: Path, steps: int, keep=1, every_steps=2, early=False, **policy):
        self.folder, self.run = folder, Run(folder / "run")
        config = Config("x", "x", 0, Model("x"), Data([Source("x")]), [Reward("math")])
        values = {"trainer.steps": steps, "trainer.prompts_per_step": PROMPTS}
        values |= {"checkpoint.keep": keep, "eval.every_steps": 3, "trainer.full_weights_every": 3}
        values |= {"checkpoint.every_steps": every_steps, "cluster.backend": "local"}
        values |= {f"checkpoint.{name}": value for name, value in policy.items()}
        if early:
            values |= {"trainer.early_backward": True, "rollout.max_new_tokens": 8192}
        config = config.with_values(values)
        with killed_at(None):
            self.run.create()
            write_summary(self.run, rows=9)
            self.run.seal(Facts("x", 1, "float32", [], None, 1, {"train": 9, "eval": 1}))
            code = {file: file for file in map(str, folder.glob("*.py"))}
            self.run.next_submission().freeze(config, Origin("host", 0, 0, "", code), None)
        self.run.release_space()
        self.config = self.run.submission(1).config

    def start_trainer(self):
        attempt = self.run.new_attempt(AttemptRecord(1, "launch", 0))
        assignment = Assignment(
            name="trainer", scratch=str(self.folder), run_dir=str(self.run.root), submission=1,
            extra=None, launch="launch", attempt=attempt.number, starts=0, rendezvous=None,
            on_gpu=False, ranks=1, workers=2, worker_nodes=["node0"], poll_seconds=0,
            memory=MemoryPlan(None, TrainerPlan(), WorkerPlan()),
        )  # fmt: skip
        with patch("slurmrl.protocol.run.submission.load_saved", lambda path: self.config):
            process = Process(assignment)
        process.report = lambda **changes: None
        training = make_training(process, OneRank())
        training.start()
        return training

    def work(self, pointer, drop=False):
        """What a worker does with a pointer, however old that is. Returns the block it took."""
        attempt, claimer = self.run.attempt(pointer.attempt), outcomes.Claimer("worker", 0)
        claims = (claimer.claim(attempt, pointer, has_room=True) for _ in pointer.blocks)
        blocks = next(filter(None, claims), [])
        for block in blocks:
            try:
                trained = served_in(self.run, block.pinned or pointer.weights)
            except FileNotFoundError:
                outcomes.publish_failure(attempt, block.name, "its weights had gone")
                continue
            version = len(trained) // PROMPTS
            assert version == (block.version if block.pinned else pointer.version)
            rewards = [None, None] if drop else [0.0, 1.0]
            failures = Failures(errors={"math": "no reward"} if drop else {})
            samples = [Sample([1], [0.0], [version], "", False, reward, {}) for reward in rewards]
            encode = Group.to_outcome if block.kind == "train" else GroupScores.outcome_of
            results = [encode(Group(0, [t], samples, failures), t) for t in block.tickets]
            outcomes.publish(attempt, block, results)
        return blocks

    def try_step(self, training):
        """Make a step if its rollouts are in. Its weights are left unwritten, for `settle` or for
        the trainer's next wait."""
        with suppress(Idle):
            training.train_step()

    def settle(self, training):
        while training.ranks.write_a_file():
            pass
        training.handle_events()

    def finish(self, training):
        """Run to the end, with a worker that takes a block whenever the trainer sleeps."""
        sleeps = itertools.count()

        def worker_acts(seconds):
            assert next(sleeps) < 500, "the run is stuck"
            if not self.work(training.attempt.pointer()) and training.ranks.event_thread.is_running:
                raise Idle

        training.ranks.others_act, training.ranks.updates_are_slow = worker_acts, True
        assert training.run() == "completed"

    def check(self):
        """The invariants that must hold at every instant. Returns the step that is saved."""
        assert list(find_problems(self.run)) == []
        if (lineage := find_lineage(self.run)) is None:
            return 0
        rows = [row for row in history.metrics(self.run) if "tickets" in row]
        for name in lineage.checkpoints:
            expected = [
                ticket
                for row in rows[: step_of(name)]
                for ticket in range(*row["tickets"])
                if str(ticket) not in row["dropped"]
            ]
            assert trained_in(self.run.checkpoints / name) == expected
            assert len(expected) == PROMPTS * step_of(name)
        assert all(row["staleness_max"] <= self.config.rollout.max_staleness for row in rows)
        return step_of(lineage.checkpoints[-1])


class FrozenView:
    """One host's cache of which attempts exist: it has not yet seen the one that replaced it."""

    def __init__(self, run):
        self._folder = run.root / "attempts"
        self._names = files.list_names(self._folder)

    def __enter__(self):
        list_names, look_up = files.list_names, files._look_up
        self._patch = patch.multiple(
            files,
            list_names=lambda folder: self._names if folder == self._folder else list_names(folder),
            _look_up=lambda path: path.parent != self._folder and look_up(path),
        )
        self._patch.start()

    def __exit__(self, *error):
        self._patch.stop()

"""The real training loop and protocol, simulated under kills, stale reads and zombie trainers."""

import copy
import itertools
import random
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
from harness import ROOT
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from simulation import FrozenView, World, killed_at, served_in

from slurmrl.config.errors import Fatal
from slurmrl.config.load import load_saved
from slurmrl.protocol import files
from slurmrl.protocol.weights import checkpoints, manifest, versions
from slurmrl.tracking import history
from slurmrl.trainers.interruptions import Interrupted
from slurmrl.trainers.state import saver

KILL_POINTS = st.sampled_from([None] * 80 + list(range(40)))
REACHED = Counter()


@pytest.fixture(autouse=True)
def parse_each_config_once(monkeypatch):
    """These tests open hundreds of equal runs, and parsing would be most of their time."""
    parsed = {}

    def load(path):
        if (text := path.read_text()) not in parsed:
            parsed[text] = load_saved(path)
        return copy.deepcopy(parsed[text])

    monkeypatch.setattr("slurmrl.protocol.run.submission.load_saved", load)


class Cluster(RuleBasedStateMachine):
    """Trainers start while older ones live on. Any action may be killed at any of its writes."""

    @initialize()
    def begin(self):
        self.world = World(Path(tempfile.mkdtemp()), steps=1000, every_steps=1000)
        self.trainers, self.pointers, self.saved = [], [], 0
        self.start_trainer(None)

    def teardown(self):
        if hasattr(self, "world"):
            shutil.rmtree(self.world.folder)

    def supply(self, training):
        with killed_at(None):
            training.source.board._timeout = -1  # every claim without a result has timed out
            training.source.board.reopen_abandoned()
            for _ in range(4):
                self.world.work(training.attempt.pointer())
            training.source.board.collect()

    @rule(kill=KILL_POINTS)
    def start_trainer(self, kill):
        with killed_at(kill):
            training = self.world.start_trainer()
            assert training.step >= self.saved
            self.trainers = [*self.trainers[-2:], (training, FrozenView(self.world.run))]
            self.pointers.append(training.attempt.pointer())
        if self.trainers:
            self.supply(self.trainers[-1][0])  # so that it can still step once it is a zombie

    @rule(age=st.integers(0, 4), drop=st.booleans(), kill=st.none() | st.integers(0, 2))
    def work_from_an_old_pointer(self, age, drop, kill):
        with killed_at(kill):
            self.world.work(self.pointers[-1 - age % len(self.pointers)], drop)

    @precondition(lambda self: self.trainers)
    @rule(
        age=st.integers(0, 2),
        save=st.booleans(),
        settle=st.sampled_from([True, True, False]),
        stale=st.booleans(),
        overlap=st.booleans(),
        kill=KILL_POINTS,
    )
    def train(self, age, save, settle, stale, overlap, kill):
        entry = training, view = self.trainers[-1 - age % len(self.trainers)]
        is_zombie = self.world.run.is_superseded(training.attempt)
        self.trainers.remove(entry)  # unless it survives
        self.supply(training)
        training.ranks.updates_are_slow = overlap
        tolerated = suppress(FileNotFoundError) if is_zombie else nullcontext()
        with view if stale else nullcontext(), tolerated, killed_at(kill):
            self.world.try_step(training)
            if save:
                training.start_saving()
            if settle:
                self.world.settle(training)
            self.pointers.append(training.attempt.pointer())
            if save and settle and training.step:
                self.saved = self.saved if is_zombie else training.step
                REACHED[f"{'zombie' if is_zombie else 'trainer'} saved"] += 1
            self.trainers = sorted([*self.trainers, entry], key=lambda e: e[0].attempt.number)

    @invariant()
    def the_run_is_whole(self):
        run = self.world.run
        # The copies for people are not fenced against a zombie that cannot see its successor.
        if len(run.attempts()) > 1:
            for folder in (run.checkpoints, run.weights):
                files.remove(folder / "LATEST")
        assert self.world.check() >= self.saved
        if pointer := run.attempt(run.highest_attempt()).pointer():
            for name in {pointer.weights, *(b.pinned for b in pointer.blocks if b.pinned)}:
                if name.startswith(f"{pointer.attempt}-"):
                    assert len(served_in(run, name)) == 2 * versions.parse_name(name)[1]
                    route = versions.Catalog(run.weights).route(name)
                    REACHED["delta"] += len(route) > 1
                    REACHED["copy"] += route[0].suffix == ".full"


def explore():
    limits = settings(max_examples=40, stateful_step_count=25, phases=[Phase.generate])
    run_state_machine_as_test(Cluster, settings=settings(limits, report_multiple_bugs=False))


def test_the_invariants_hold():
    explore()
    assert min(REACHED[each] for each in ("trainer saved", "zombie saved", "delta", "copy")) > 10


def test_they_fail_if_an_old_attempt_may_delete_a_newer_ones_folders(monkeypatch):
    def unfenced(run, attempt, parent, names):
        for name in names:
            manifest.remove_sealed(parent / name)

    monkeypatch.setattr(versions, "remove_folders", unfenced)
    monkeypatch.setattr(checkpoints, "remove_folders", unfenced)
    with pytest.raises((AssertionError, Fatal)):
        explore()


def test_they_fail_if_the_pointer_moves_before_the_checkpoint_is_whole(monkeypatch):
    start = saver.Saver.start

    def point_first(self, step, state):
        start(self, step, state)
        if not self.is_idle():
            kept = [self.checkpoints.folder(step).name]
            files.write_json(self.attempt.checkpoint_pointer, {"kept": kept})

    monkeypatch.setattr(saver.Saver, "start", point_first)
    with pytest.raises((AssertionError, Fatal)):
        explore()


def test_they_fail_if_a_version_that_a_delta_builds_on_is_deleted(monkeypatch):
    def all_others(self, wanted):
        return set(files.list_names(self._parent)) - {"LATEST", *wanted}

    monkeypatch.setattr(versions.Catalog, "unneeded", all_others)
    with pytest.raises((AssertionError, FileNotFoundError)):
        explore()


def test_a_kill_at_every_write_leaves_a_run_that_resumes(tmp_path):
    for point in itertools.count():
        world = World(tmp_path / str(point), steps=5)
        with killed_at(point) as outcome:
            first = world.start_trainer()
            while first.step < 1:
                world.work(first.attempt.pointer())
                world.try_step(first)
            first.save()
            world.finish(world.start_trainer())
        if not outcome.was_killed:
            break
        saved = world.check()
        with killed_at(None):
            resumed = world.start_trainer()
            assert resumed.step == saved
            world.finish(resumed)
        assert world.check() == 5
        assert served_in(world.run, resumed.publisher.served[-1]) == list(range(10))
        assert [r["step"] for r in history.metrics(world.run) if "eval_reward" in r] == [0, 3, 5]
        shutil.rmtree(world.folder)
    assert point > 100


def test_an_error_after_the_weights_have_changed_saves_nothing(tmp_path):
    """A user's loss may fail in a step's second update. The weights then belong to no step."""
    world = World(tmp_path, steps=3)
    training = world.start_trainer()
    learner = training.ranks.learner

    def update(*arguments, real=learner.update):
        result, learner.has_changed = real(*arguments), True
        if training.step == 1:
            raise Fatal("the loss failed")
        return result

    learner.update = update
    with pytest.raises(Fatal, match="the loss failed"):
        world.finish(training)
    assert world.check() == 0
    world.finish(world.start_trainer())
    assert world.check() == 3


def test_early_backward_passes_train_on_each_prompt_once_whatever_comes_first(tmp_path):
    """Blocks arrive in any order, some are dropped, and a stop finds half a gradient in hand."""
    world, draw, stops = World(tmp_path, steps=40, early=True), random.Random(0), 0
    training = world.start_trainer()
    while training.step < 40:
        pointer = training.attempt.pointer()
        some = draw.sample(pointer.blocks, min(1, len(pointer.blocks)))
        world.work(
            replace(pointer, blocks=some), drop=some and not some[0].pinned and draw.random() < 0.2
        )
        world.try_step(training)
        world.settle(training)
        if training.ranks.learner.gradient and draw.random() < 0.1:
            with patch.object(
                training.interruptions, "check", side_effect=Interrupted("stopped", "")
            ):
                assert training.run() == "stopped"
            assert world.check() == training.step
            training, stops = world.start_trainer(), stops + 1
    world.finish(training)
    assert world.check() == 40 and stops
    rows = [row for row in history.metrics(world.run) if "tickets" in row]
    assert {row["early_share"] for row in rows} >= {0, 0.5}
    assert any(row["dropped"] and row["early_share"] for row in rows)


def test_the_load_on_the_filesystem_does_not_grow_with_the_nodes():
    command = [sys.executable, ROOT / "benchmarks/cpu/scale.py", "--nodes", "4", "16"]
    *_, small, large = subprocess.check_output(command, text=True, timeout=400).splitlines()
    small, large = (
        [float(cell.split()[0]) for cell in row.split("|")[1:-1]] for row in (small, large)
    )
    assert large[1] < 10.5  # no step waited for a block that nobody took
    assert large[2] < min(20, small[2]) and large[5] <= small[5]

"""The protocol's invariants, under kills, stale reads, zombie trainers and damage."""

import copy
import errno
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import nullcontext, suppress
from pathlib import Path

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
from simulation import FrozenView, Idle, World, killed_at, served_in, trained_in

from slurmrl.config.errors import BadInput, Fatal
from slurmrl.config.load import load_saved
from slurmrl.protocol import files
from slurmrl.protocol.exchange import outcomes
from slurmrl.protocol.exchange.board import MAX_TRIES, Board
from slurmrl.protocol.exchange.heartbeats import Heartbeat, beat
from slurmrl.protocol.run.directory import FORMAT, Run
from slurmrl.protocol.weights import checkpoints, manifest, versions
from slurmrl.tracking import history
from slurmrl.tracking.verify import find_problems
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
    def unfenced(run, attempt, parent, keep):
        for name in set(files.list_names(parent)) - {"LATEST", *keep}:
            manifest.remove_sealed(parent / name)

    monkeypatch.setattr(versions, "remove_unneeded", unfenced)
    monkeypatch.setattr(checkpoints, "remove_unneeded", unfenced)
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
    monkeypatch.setattr(versions.Catalog, "needed_by", lambda self, names: set(names))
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


@pytest.fixture
def world(tmp_path):
    """A finished run that keeps the checkpoints of steps 2 and 4."""
    world = World(tmp_path, steps=4, keep=2)
    world.finish(world.start_trainer())
    return world


def flip_bit(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["state-a", "manifest.json"])
def test_a_flipped_bit_anywhere_in_a_checkpoint_is_found(world, name):
    folder = world.run.checkpoints / "1-step-000004"
    for position in range((folder / name).stat().st_size):
        flip_bit(folder / name, position)
        assert manifest.find_damage(folder) or trained_in(folder) == list(range(8))
        flip_bit(folder / name, position)
    flip_bit(folder / name, -3)
    assert any(str(folder / name) in problem for problem in find_problems(world.run))
    assert world.start_trainer().step == 2
    assert "Continuing from step 2" in history.warnings(world.run)[0]


def test_an_empty_pointer_never_means_start_afresh(world):
    for pointer in world.run.root.rglob("LATEST*"):
        pointer.write_bytes(b"")
    assert len(list(find_problems(world.run))) >= 2
    assert world.start_trainer().step == 4
    assert "LATEST_CHECKPOINT is damaged" in history.warnings(world.run)[0]


@pytest.mark.parametrize(
    "lost", ["checkpoints/*/state-a", "checkpoints/1-*", "attempts/1/start.json", "attempts/*"]
)
def test_with_no_whole_checkpoint_the_run_stops(world, lost):
    for path in list(world.run.root.glob(lost)):
        files.remove(path)
    with pytest.raises(Fatal, match=r"no whole checkpoint|is missing"):
        world.start_trainer()


@pytest.mark.parametrize("edit", [lambda lines: lines[:-1], lambda lines: lines[:2] + lines[1:]])
def test_verify_finds_a_step_that_is_missing_or_repeated(world, edit):
    log = world.run.attempt(1).metrics
    steps = [line for line in log.read_text().splitlines(keepends=True) if "tickets" in line]
    log.write_text("".join(edit(steps)))
    assert list(find_problems(world.run))


def test_a_passing_read_error_does_not_cost_a_checkpoint(world, monkeypatch):
    def fails(path, shard):
        raise OSError(errno.EIO, "I/O error")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="I/O error"):
        patch.setattr(manifest, "read_shard", fails)
        world.start_trainer()
    assert world.start_trainer().step == 4


def test_a_newer_format_is_refused(world):
    path = world.run.root / "run.json"
    path.write_text(path.read_text().replace(f'"format": {FORMAT}', f'"format": {FORMAT + 1}'))
    with pytest.raises(BadInput, match="newer slurmrl"):
        Run.open(world.run.root)


def claim(attempt, worker, has_room=True):
    return outcomes.Claimer(worker, 0).claim(attempt, attempt.pointer(), has_room)


def test_each_worker_has_first_call_on_its_own_block_for_a_moment(world):
    attempt, now = world.run.attempt(1), 0
    board = Board(attempt, 100, timeout=10, poll_seconds=1, clock=lambda: now)
    beat(attempt, "node0", Heartbeat("host", 1, 2, ready=["a", "b"]))
    board.reopen_abandoned()
    board.serve(0, "weights", tickets=2, share=1)
    assert claim(attempt, "b", has_room=False) == []
    assert [block.first for block in claim(attempt, "b")] == [101]
    board.reopen_abandoned()
    assert claim(attempt, "b") == []
    now = 5
    board.reopen_abandoned()
    assert [block.first for block in claim(attempt, "b")] == [100]
    board.open_evaluation(0, "weights", tickets=4, share=1)
    board.collect()
    assert [block.first for block in claim(attempt, "a", has_room=False)] == [0, 2]


def test_full_copies_bound_the_chain_and_the_disk(tmp_path):
    world, longest, most = World(tmp_path, steps=99), 0, 0
    training = world.start_trainer()
    while training.step < 20:
        world.work(training.attempt.pointer())
        world.try_step(training)
        world.settle(training)
        longest = max(longest, len(training.publisher.catalog.route(training.publisher.served[-1])))
        most = max(most, len(list(world.run.weights.glob("1-*"))))
    assert (longest, most) == (3, 6)
    assert served_in(world.run, "1-v000020") == list(range(40))
    files.remove(world.run.weights / "1-v000019")
    assert "lack a version that they build on" in next(find_problems(world.run))


@pytest.fixture
def after_a_step(tmp_path):
    """Its weights are not yet written, and the next step's rollouts are in."""
    world = World(tmp_path, steps=9, every_steps=9)
    training = world.start_trainer()
    for _ in range(5):
        world.work(training.attempt.pointer())
    world.try_step(training)
    return world, training


def test_training_goes_on_while_weights_and_a_checkpoint_are_being_written(after_a_step):
    world, training = after_a_step
    assert (training.step, training.attempt.pointer().version) == (1, 0)
    training.start_saving()
    world.try_step(training)
    assert (training.step, training.attempt.pointer().version, world.check()) == (2, 1, 0)
    world.settle(training)
    assert (training.attempt.pointer().version, world.check()) == (2, 1)


def test_a_version_is_served_and_rollouts_are_collected_during_the_next_update(after_a_step):
    world, training = after_a_step
    seen = []

    def worker_acts(seconds):
        pointer = training.attempt.pointer()
        logged = [row["step"] for row in history.metrics(world.run) if "tickets" in row]
        seen.append(
            (training.step, pointer.version, logged, len(training.source.board.unconsumed()))
        )
        if not world.work(pointer):
            raise Idle

    training.ranks.others_act, training.ranks.updates_are_slow = worker_acts, True
    training.train_step()
    assert seen[0] == (1, 1, [1], 0) and seen[-1] == (1, 1, [1], 2)


def test_a_checkpoint_whose_write_hangs_ends_the_attempt(after_a_step):
    world, training = after_a_step
    training.start_saving()
    training.ranks.writer._patience = 0
    with pytest.raises(TimeoutError, match="1-step-000001 has been stuck"):
        world.try_step(training)


def test_the_load_on_the_filesystem_does_not_grow_with_the_nodes():
    command = [sys.executable, ROOT / "benchmarks/cpu/scale.py", "--nodes", "4", "16"]
    *_, small, large = subprocess.check_output(command, text=True).splitlines()
    small, large = (
        [float(cell.split()[0]) for cell in row.split("|")[1:-1]] for row in (small, large)
    )
    assert large[1] < 10.5  # no step waited for a block that nobody took
    assert large[2] < min(20, small[2]) and large[5] <= small[5]


def test_a_silent_workers_tickets_reopen_and_tries_are_capped(world):
    attempt, now = world.run.attempt(1), 0
    board = Board(attempt, 100, timeout=10, poll_seconds=0, clock=lambda: now)
    board.serve(0, "weights", tickets=1, share=1)
    (block,) = claim(attempt, "a")
    assert claim(attempt, "b") == []
    for now in range(0, 100, 5):  # slow, but vouched for
        beat(attempt, "node0", Heartbeat("host", 1, 1, [block.name], beat=now))
        board.reopen_abandoned()
    for tries in range(MAX_TRIES):
        offered = [(b.first, b.tries) for b in attempt.pointer().blocks]
        assert offered == ([(100, tries)] if tries else [])
        claim(attempt, "a")
        board.reopen_abandoned()
        now += 11
        board.reopen_abandoned()
    assert "went silent" in board.unconsumed()[0].dropped
    assert [(b.first, b.tries) for b in attempt.pointer().blocks] == [(101, 0)]


def test_a_damaged_rollout_is_generated_again(tmp_path):
    world = World(tmp_path, steps=4)
    training = world.start_trainer()
    world.work(training.attempt.pointer())
    (delivered,) = training.attempt.rollouts.iterdir()
    flip_bit(delivered, -20)
    training.source.board.collect()
    assert training.attempt.pointer().blocks[0].tries == 1


def test_nfs_habits(tmp_path, monkeypatch):
    path, replace, read_bytes = tmp_path / "file", os.replace, Path.read_bytes
    monkeypatch.setattr(os, "replace", lambda *paths: (replace(*paths), replace(*paths)))
    files.write_atomic(path, b"x")  # a rename that reports failure after succeeding
    reads = []

    def stale_once(path):
        reads.append(path.name)
        if len(reads) == 1:
            raise OSError(errno.ESTALE, "stale")
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", stale_once)
    assert (files.read_bytes(path), files.read_bytes(tmp_path / "absent")) == (b"x", None)
    assert reads == ["file", "file"]  # a name that no listing showed is never probed

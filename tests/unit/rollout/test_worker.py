"""The worker loop on a real engine, with pointers written by the test and no rewards."""

import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
from on_engine import Bench

from slurmrl.protocol.exchange import outcomes
from slurmrl.protocol.exchange.mailbox import Status
from slurmrl.protocol.exchange.tickets import Block, Pointer
from slurmrl.protocol.run.attempt import Attempt, AttemptRecord
from slurmrl.protocol.weights.manifest import remove_sealed
from slurmrl.protocol.weights.versions import evaluated_name
from slurmrl.rollout.engines.base import Request
from slurmrl.rollout.worker import Worker


class Rig:
    """Also the worker's producer, for which a block is one request and is never scored."""

    outage = None

    def __init__(self, folder):
        self.bench = Bench(folder)
        self.names = [self.bench.publish() for _ in range(3)]
        self.attempt, self.versions, self.pointer = Attempt(folder, 1), {}, None
        self.attempt.begin(AttemptRecord(1, "launch", 0))
        process = self.bench.process
        process.run.attempt, process.pointer = lambda number: self.attempt, lambda: self.pointer
        process.report, process.status = lambda **changes: None, Status()
        process.assignment = SimpleNamespace(name="a", worker_nodes=["node0"], poll_seconds=0)
        self.blocks = self.generating = []
        self.has_room, self.abort = self.bench.engine.has_room, self.bench.engine.abort
        self.worker = Worker(process, self.bench.engine, self, sleeps=False)

    def start(self, block):
        self.blocks.append(block)
        self.bench.engine.add(Request(block, [1, 5], [0], 1.0))

    def is_scored(self, block):
        return False

    def point(self, version, *blocks):
        self.pointer = Pointer(1, 0, version, self.names[version], "rollout", 1, list(blocks))

    def look_until(self, condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            self.worker.exchange()

    def step(self, count=1):
        for _ in range(count):
            self.look_until(lambda: self.generating)
            for block, (completion,) in self.bench.engine.step():
                self.versions[block] = completion.versions
                self.blocks.remove(block)
            self.worker.exchange()


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path)


def train(ticket, version):
    return Block(1, "train", ticket, 1, version)


def test_it_takes_new_weights_and_the_next_block_before_the_last_is_done(rig):
    rig.point(0, first := train(0, 0))
    rig.step(5)
    rig.point(1, second := train(1, 1))
    rig.look_until(lambda: rig.generating == [first, second])
    rig.step(7 + 12)
    assert rig.versions == {first: [0] * 5 + [1] * 7, second: [1] * 12}


def test_an_evaluation_holds_its_version_though_newer_ones_come(rig):
    evaluation = Block(1, "evaluate", 0, 1, 0, pinned=rig.names[0])
    rig.point(0, evaluation)
    rig.step(3)
    rig.point(2, later := train(0, 2))
    rig.step(9 + 12)
    assert rig.versions == {evaluation: [0] * 12, later: [2] * 12}


def test_going_back_for_an_evaluation_waits_for_tickets_that_need_newer_weights(rig):
    rig.point(2, running := train(0, 2))
    rig.step(3)
    evaluation = Block(1, "evaluate", 0, 1, 1, pinned=rig.names[1], meant_for="a")
    rig.point(2, evaluation, later := train(1, 2))
    rig.step(9 + 12 + 12)
    assert rig.versions == {running: [2] * 12, evaluation: [1] * 12, later: [2] * 12}


def test_weights_that_are_only_evaluated_never_sample_for_training(rig, caplog):
    """Nor does a delta go on top of them."""
    bench, name = rig.bench, evaluated_name(rig.names[1])
    writer, folder = bench.publisher.writer, bench.process.run.weights / name
    bench.versions[name] = {key: tensor / 2 for key, tensor in bench.weights.items()}
    writer.write_evaluated(folder, [(".safetensors", bench.versions[name])])
    rig.look_until(lambda: writer.seal_if_written(folder, "full", None, {}))
    rig.point(1, running := train(0, 1))
    rig.step(3)
    evaluation = Block(1, "evaluate", 0, 1, 1, pinned=name, meant_for="a")
    rig.point(2, evaluation, later := train(1, 1))
    turns = (running, rig.names[1], 9), (evaluation, name, 12), (later, rig.names[2], 12)
    for block, weights, steps in turns:
        for _ in range(steps):
            rig.look_until(lambda: rig.generating)
            assert rig.generating == [block]
            bench.assert_holds(weights)
            rig.step()
    assert "loading them afresh" not in caplog.text


def test_an_evaluation_whose_weights_were_deleted_is_given_back(rig):
    rig.point(2, first := train(0, 2))
    rig.step(12)
    weights = rig.bench.process.run.weights
    remove_sealed(weights / rig.names[1])
    stale = Block(1, "evaluate", 0, 1, 1, pinned=rig.names[1], meant_for="a")
    rig.point(2, stale, later := train(1, 2))
    rig.step(12)
    assert rig.versions == {first: [2] * 12, later: [2] * 12}
    with pytest.raises(outcomes.BlockFailed, match="weights were deleted"):
        outcomes.read(rig.attempt, outcomes.delivered(rig.attempt)[stale.name])


def test_an_evaluation_whose_weights_are_not_visible_yet_is_kept(rig):
    weights = rig.bench.process.run.weights
    hidden = (weights / rig.names[2]).rename(weights.parent / "hidden")
    rig.point(2, evaluation := Block(1, "evaluate", 0, 1, 2, pinned=rig.names[2]))
    rig.worker.exchange()
    hidden.rename(weights / rig.names[2])
    rig.step(12)
    assert rig.versions == {evaluation: [2] * 12}


def test_an_engine_that_loses_its_weights_in_sleep_gets_them_again(rig, monkeypatch):
    def sleep():
        for parameter in rig.bench.engine._model.parameters():
            parameter.data.zero_()
        return False

    rig.worker.sleeps = True
    monkeypatch.setattr(rig.bench.engine, "sleep", sleep)
    rig.point(1)
    rig.look_until(lambda: rig.worker.weights.held)
    rig.pointer = replace(rig.pointer, turn="trainer")
    rig.worker.exchange()
    rig.point(1, train(0, 1))
    rig.step()
    rig.bench.assert_holds(rig.names[1])


def test_weights_that_it_rejected_get_another_chance_in_the_next_attempt(rig):
    path = rig.bench.process.run.weights / rig.names[0] / "model.safetensors"
    whole = path.read_bytes()
    path.write_bytes(whole[:-1])
    rig.point(0)
    rig.look_until(lambda: outcomes.REJECTION in outcomes.delivered(rig.attempt))
    path.write_bytes(whole)
    rig.pointer = replace(rig.pointer, attempt=2)
    rig.worker.exchange()
    assert rig.worker.weights.held == rig.names[0]

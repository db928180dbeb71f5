"""The protocol under damage, silent workers and slow writes, one case at a time."""

import errno

import pytest
from simulation import RESULT, Idle, World, served_in, trained_in

from slurmrl.config.errors import BadInput, Fatal
from slurmrl.protocol import files
from slurmrl.protocol.exchange import outcomes
from slurmrl.protocol.exchange.board import MAX_TRIES, Board
from slurmrl.protocol.exchange.heartbeats import Heartbeat, beat
from slurmrl.protocol.exchange.tickets import Outcome
from slurmrl.protocol.run.directory import FORMAT, Run
from slurmrl.protocol.weights import manifest
from slurmrl.tracking import history
from slurmrl.tracking.verify import find_problems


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


@pytest.mark.parametrize("lost", ["checkpoints/*/state-a", "checkpoints/1-*", "checkpoints"])
def test_with_no_whole_checkpoint_the_run_stops(world, lost):
    for path in list(world.run.root.glob(lost)):
        files.remove(path)
    with pytest.raises(Fatal, match="no whole checkpoint"):
        world.start_trainer()


@pytest.mark.parametrize("edit", [lambda lines: lines[:-1], lambda lines: lines[:2] + lines[1:]])
def test_verify_finds_a_step_that_is_missing_or_repeated(world, edit):
    log = world.run.attempt(1).metrics
    steps = [line for line in log.read_text().splitlines(keepends=True) if "tickets" in line]
    log.write_text("".join(edit(steps)))
    assert list(find_problems(world.run))


def test_verify_finds_a_batch_that_was_saved_as_consumed_without_its_update(tmp_path):
    world = World(tmp_path, steps=9)
    training = world.start_trainer()
    for _ in range(5):
        world.work(training.attempt.pointer())
    world.try_step(training)
    training.next_ticket += 2  # the position in the data moves, and the weights do not
    training.save()
    assert "tickets 2 to 3 were taken, but never trained on" in next(find_problems(world.run))


def test_verify_finds_an_update_that_never_reached_the_optimizer(tmp_path):
    world = World(tmp_path, steps=2)
    training = world.start_trainer()
    training.ranks.learner.update = lambda *arguments: RESULT
    for _ in range(5):
        world.work(training.attempt.pointer())
    world.try_step(training)
    training.save()
    assert "the optimizer has made 0 updates" in next(find_problems(world.run))


def test_a_passing_read_error_does_not_cost_a_checkpoint(world, monkeypatch):
    def fails(*arguments, **options):
        raise OSError(errno.EIO, "I/O error")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="I/O error"):
        patch.setattr(manifest, "read_shard", fails)
        patch.setattr(files, "_RETRY_DELAYS", (0,))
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
    board = Board(attempt, 100, lambda ahead: ahead, timeout=10, poll_seconds=1, clock=lambda: now)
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


def test_a_block_names_its_rows_also_when_retried_and_a_replacement_joins_the_last_step(world):
    attempt = world.run.attempt(1)
    board = Board(attempt, 100, lambda ahead: 10 * ahead, timeout=10, poll_seconds=0)
    board.serve(0, "weights", tickets=4, share=2)
    first, second = attempt.pointer().blocks
    assert [*map(second.row_of, second.tickets)] == [20, 30]
    outcomes.publish(attempt, first, [Outcome(100, dropped="flat"), Outcome(101)])
    outcomes.publish_failure(attempt, second.name, "its worker died")
    board.collect()
    assert [(b.first, b.tries, b.rows) for b in attempt.pointer().blocks] == [
        (102, 1, [20, 30]),
        (104, 0, [30]),
    ]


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


def test_a_silent_workers_tickets_reopen_and_tries_are_capped(world):
    attempt, now = world.run.attempt(1), 0
    board = Board(attempt, 100, lambda ahead: ahead, timeout=10, poll_seconds=0, clock=lambda: now)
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

"""Which checkpoints outlast a rewind, a resume and a failing hook, in the real training loop."""

from unittest.mock import patch

import pytest
from harness import wait_for
from simulation import World

from slurmrl.api import resume
from slurmrl.api.login_node.side_jobs import choose_checkpoints
from slurmrl.config.errors import Fatal
from slurmrl.protocol import files
from slurmrl.protocol.weights.checkpoints import step_of
from slurmrl.protocol.weights.manifest import is_sealed
from slurmrl.tracking import history

UPLOAD = """\
import subprocess
from pathlib import Path
HERE = Path(__file__).parent

def upload(folder):
    assert (folder / "manifest.json").exists() and not (HERE / "down").exists()
    with (HERE / "uploaded").open("a") as file:
        print(int(folder.name[-6:]), file=file)

async def later(folder):
    upload(folder)

def command(folder):
    return subprocess.run(["false"])
"""


def on_disk(world):
    return sorted(path.name for path in world.run.checkpoints.glob("*-step-*") if is_sealed(path))


def rewind(world, step):
    found = resume._find_checkpoint(world.run, step)
    with patch.object(resume.jobs, "enqueue"):  # the test starts the next trainer itself
        resume._rewind(world.run, world.run.submission(1), *found)


def test_a_rewind_keeps_the_later_checkpoints_that_were_for_good(tmp_path):
    world = World(tmp_path, steps=5, keep_every_steps=2)
    world.finish(world.start_trainer())
    rewind(world, 2)
    world.config = world.config.with_values({"trainer.steps": 3})
    world.finish(world.start_trainer())
    assert on_disk(world) == ["1-step-000002", "1-step-000004", "3-step-000003"]
    assert world.check() == 3
    assert choose_checkpoints(world.run, "4", "--step") == {4: "1-step-000004"}
    assert list(choose_checkpoints(world.run, "all", "--steps")) == [2, 3]

    world.config = world.config.with_values({"trainer.steps": 4})
    world.finish(world.start_trainer())
    assert choose_checkpoints(world.run, "4", "--step") == {4: "4-step-000004"}
    assert choose_checkpoints(world.run, "1-step-000004", "--step") == {4: "1-step-000004"}


def test_a_rewind_can_be_undone(tmp_path):
    world = World(tmp_path, steps=4, keep_every_steps=2)
    world.finish(world.start_trainer())
    rewind(world, 2)
    world.config = world.config.with_values({"trainer.steps": 3})
    world.finish(world.start_trainer())
    rewind(world, 4)
    assert world.start_trainer().step == world.check() == 4
    assert {row["attempt"] for row in history.metrics(world.run)} == {1}


@pytest.mark.parametrize(
    "lost",
    [
        "nothing",
        "attempts/1",
        "attempts/1/attempt.json",
        "attempts/1/LATEST_CHECKPOINT",
        "submissions/1/config.yaml",
        "weights",
    ],
)
def test_a_resume_with_another_interval_takes_back_no_promise(tmp_path, lost):
    world = World(tmp_path, steps=4, keep_every_steps=2)
    world.finish(world.start_trainer())
    files.remove(world.run.root / lost)
    changes = {"checkpoint.keep_every_steps": None, "trainer.steps": 7}
    world.config = world.config.with_values(changes)
    world.run.next_submission().freeze(world.config, world.run.submission(1).origin, None)
    world.finish(world.start_trainer())
    assert sorted(map(step_of, on_disk(world))) == [2, 4, 7]


def test_a_checkpoint_that_has_lost_only_its_manifest_is_not_taken_for_half_written(tmp_path):
    world = World(tmp_path, steps=4, keep=2)
    world.finish(world.start_trainer())
    ((folder := world.run.checkpoints / "1-step-000004") / "manifest.json").unlink()
    assert world.start_trainer().step == 2 and (folder / "state-a").exists()


def hooked(folder, name="upload"):
    (folder / "hook.py").write_text(UPLOAD)
    return World(folder, steps=20, hook=f"{folder}/hook.py:{name}")


def train(world, training, steps):
    """Saves each step, and lets the hook have its try."""
    for _ in range(steps):
        goal = training.step + 1
        while training.step < goal:
            world.settle(training)
            world.work(training.attempt.pointer())
            world.try_step(training)
        training.save()
        wait_for("the hook", lambda: not training.saver.hook.advance())


def uploaded(world):
    return [int(word) for word in (world.folder / "uploaded").read_text().split()]


def test_a_checkpoint_stays_until_its_hook_succeeds_even_in_a_later_job(tmp_path):
    world = hooked(tmp_path)
    (tmp_path / "down").touch()
    train(world, world.start_trainer(), 3)
    assert on_disk(world) == ["1-step-000001", "1-step-000002", "1-step-000003"]
    assert "checkpoint.hook failed" in history.warnings(world.run)[0]
    (world.run.checkpoints / "1-step-000003/hook").unlink()  # a lost mark is no proof of success

    rewind(world, 2)
    train(world, training := world.start_trainer(), 1)
    assert {"1-step-000003", "3-step-000001", "3-step-000002"} < set(on_disk(world))
    (tmp_path / "down").unlink()
    train(world, training, 1)
    wait_for("the retries", training.saver.hook.is_idle)
    assert uploaded(world)[0] == 4 and sorted(uploaded(world)) == [1, 2, 3, 3, 4]
    train(world, training, 1)
    assert on_disk(world) == ["3-step-000005"] and world.check() == 5


def test_a_hook_that_keeps_failing_stops_the_run_before_the_disk_is_full(tmp_path):
    world = hooked(tmp_path, "command")
    train(world, training := world.start_trainer(), 5)
    assert len(on_disk(world)) == 5
    with pytest.raises(Fatal, match="on 5 checkpoints, which are all kept"):
        world.finish(training)


def test_an_async_hook_is_awaited(tmp_path):
    world = hooked(tmp_path, "later")
    train(world, world.start_trainer(), 1)
    assert uploaded(world) == [1]

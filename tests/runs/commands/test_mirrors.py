"""The copies for W&B and TensorBoard, read back by those tools. wandb is only ever offline."""

import json
import os
import shutil
import signal
import subprocess
import sys
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from harness import Project, wait_for
from simulation import World
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from slurmrl.api.dashboard import push
from slurmrl.api.new_run import submit
from slurmrl.config.errors import BadInput
from slurmrl.config.load import load_config
from slurmrl.protocol.run.attempt import AttemptRecord
from slurmrl.protocol.run.directory import Run
from slurmrl.protocol.weights.checkpoints import Checkpoints, find_lineage, saved_step, step_of
from slurmrl.tracking import history
from slurmrl.tracking.log import append
from slurmrl.tracking.mirrors.event_files import EventFiles
from slurmrl.tracking.mirrors.wandb_copy import WandbCopy

WANDB_CORE = Path(find_spec("wandb").origin).parent / "bin/wandb-core"
KEY = "a1b2" * 10


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    variables = {"WANDB_MODE": "offline", "WANDB_CACHE_DIR": str(tmp_path / "wandb-cache")}
    # A sync changes the variables of its process, so all of them are put back.
    before = dict(os.environ)
    os.environ.update(variables)
    yield
    monkeypatch.undo()
    os.environ.clear()
    os.environ.update(before)


def logged_curves(run, dtype=float, last=np.inf):
    """The numbers that `dispatch_job metrics` prints, as (step, value) by name."""
    curves = defaultdict(list)
    for row in (row for row in history.metrics(run) if row["step"] <= last):
        unsent = ("step", "time") if "loss" in row else ("step", "time", "attempt")
        for name, value in row.items():
            if name not in unsent and isinstance(value, int | float):
                curves[name].append((row["step"], float(dtype(value))))
    assert curves
    return dict(curves)


def tensorboard_of(run, purges=False):
    """The reader behind TensorBoard's page. Unless it `purges`, it shows all in the files."""
    folder = str(run.root / "tensorboard")
    return EventAccumulator(folder, {"tensors": 0}, purge_orphaned_data=purges)


def tensorboard_curves(reader):
    reader.Reload()
    return {
        tag: [(each.step, make_ndarray(each.tensor_proto).item()) for each in reader.Tensors(tag)]
        for tag in reader.Tags()["tensors"]
        if reader.Tensors(tag)
    }


def wandb_records(run, kind, live=False):
    """Some records of the directory's only main or live W&B run, from `wandb leet inspect`."""
    found = run.root.glob("wandb/offline-run-*/*.wandb")
    (path,) = (each for each in found if each.stem.endswith("-live") == live)
    command = [WANDB_CORE, "leet", "inspect", "-no-observability", "-json", "-run-file", path]
    output = subprocess.run([*command, path.parents[1]], capture_output=True, timeout=60).stdout
    return [each[kind] for each in map(json.loads, output.splitlines()) if each["type"] == kind]


def wandb_rows(run, live=False):
    rows = [record["item"] for record in wandb_records(run, "history", live)]
    return [{name: value for name, value in row.items() if name != "_runtime"} for row in rows]


def wandb_curves(run, live=False):
    curves = defaultdict(list)
    for row in wandb_rows(run, live):
        for name in row.keys() - {"step", "_step", "_timestamp"}:
            curves[name].append((row["step"], row[name]))
    return dict(curves)


def wandb_id(run):
    return wandb_records(run, "run")[0]["run_id"]


def train(world, last):
    """Start the real loop from the newest checkpoint, and lose it once it has logged `last`."""
    training = world.start_trainer()
    for _ in range(100):
        if any(row["step"] == last for row in history.metrics(world.run)):
            return
        while world.work(training.attempt.pointer()):
            pass
        world.try_step(training)
        world.settle(training)
    raise AssertionError("the run is stuck")


def rewind(world, step, by_damage=False):
    """What `resume --from-step` records, or a trainer that finds the newer checkpoints damaged."""
    run, lineage = world.run, find_lineage(world.run)
    (name,) = (each for each in lineage.checkpoints if step_of(each) == step)
    record = AttemptRecord(1, "rewind", step, note="rewound")
    attempt = run.new_attempt(AttemptRecord(1, "launch", saved_step(run)) if by_damage else record)
    Checkpoints(run, attempt, world.config.checkpoint).continue_from(lineage, name)


@pytest.fixture
def world(tmp_path):
    """It saves every second step, and evaluates every third."""
    return World(tmp_path, steps=8, keep=9)


def test_a_running_tensorboard_follows_a_requeue_and_a_rewind(world):
    run = world.run
    copy, running = EventFiles(run, world.config), tensorboard_of(run, purges=True)

    def attempts_shown():
        copy.sync("running")
        expected = logged_curves(run, np.float32)
        assert tensorboard_curves(running) == tensorboard_curves(tensorboard_of(run)) == expected
        return [value for _, value in expected["attempt"]]

    train(world, 3)
    assert attempts_shown() == [1, 1, 1]
    train(world, 5)
    assert attempts_shown() == [1, 1, 2, 2, 2]
    rewind(world, 2)
    assert attempts_shown() == [1, 1]
    world.finish(world.start_trainer())
    assert attempts_shown() == [1, 1, *[4] * 6]
    assert len(list(run.root.glob("tensorboard/*"))) == 3  # only a rollback begins a file
    world.check()


def test_tensorboard_gets_past_a_torn_file_and_a_second_writer(world):
    run = world.run
    job, running = EventFiles(run, world.config), tensorboard_of(run, purges=True)
    train(world, 3)
    list(push([run], ["tensorboard"]))
    (path,) = run.root.glob("tensorboard/*")
    os.truncate(path, path.stat().st_size - 50)  # as a sync leaves it that is killed as it writes
    assert tensorboard_curves(running) != logged_curves(run, np.float32)
    job.sync("running")
    list(push([run], ["tensorboard"]))
    append(run.attempt(1).metrics, [{"step": 4, "attempt": 1, "time": 2e9, "loss": 0.25}])
    job.sync("running")
    expected = logged_curves(run, np.float32)
    assert tensorboard_curves(running) == tensorboard_curves(tensorboard_of(run)) == expected


@pytest.mark.parametrize("by_damage", [False, True])
def test_wandb_follows_a_requeue_in_one_run_and_a_rewind_in_a_new_one(world, by_damage):
    run, job = world.run, WandbCopy(world.run, world.config, with_live=True)

    def sync_and_wait_for(attempts):
        job.sync("running")
        shown = list(enumerate(attempts, 1))
        wait_for("wandb to write", lambda: wandb_curves(run).get("attempt") == shown, 30)

    try:
        train(world, 3)
        sync_and_wait_for([1, 1])
        first_id = wandb_id(run)
        train(world, 5)
        sync_and_wait_for([1, 1, 2, 2])
        assert wandb_id(run) == first_id and wandb_curves(run) == logged_curves(run, last=4)
        rewind(world, 2, by_damage)
        job.sync("running")
        world.finish(world.start_trainer())
        job.sync("completed")
    finally:
        job.close()
    assert wandb_id(run) != first_id and wandb_curves(run) == logged_curves(run)
    assert [value for _, value in wandb_curves(run)["attempt"]] == [1, 1, *[4] * 6]
    live_steps = [step for step, _ in wandb_curves(run, live=True)["live/reward"]]
    assert live_steps == [1, 2, 3, 3, 4, 5, 3, 4, 5, 6, 7, 8]

    live_id, live_rows = wandb_id(run), wandb_rows(run)
    list(push([run], ["wandb"]))
    assert (wandb_id(run), wandb_rows(run)) == (live_id, live_rows)
    world.check()


def test_wandb_gets_the_same_rows_whenever_syncs_run(world):
    """Its server keeps a row's first value, so a later sync must only ever add to the end."""
    run = world.run
    train(world, 3)
    late = {"step": 1, "attempt": 1, "time": 2e9, "eval_reward": 0.125}  # logged after step 3
    append(run.attempt(1).metrics, [late, late | {"eval_reward": 9}])
    list(push([run], ["wandb"]))
    early_id, early = wandb_id(run), wandb_rows(run)
    assert [row["step"] for row in early] == [0, 1, 2]
    world.finish(world.start_trainer())
    list(push([run], ["wandb"]))
    assert (wandb_id(run), wandb_rows(run)[:3]) == (early_id, early)
    assert wandb_curves(run) == logged_curves(run)

    copied = Run(shutil.copytree(run.root, world.folder / "copy", symlinks=True))
    list(push([copied], ["wandb"]))
    assert wandb_id(copied) != early_id and wandb_rows(copied) == wandb_rows(run)


def test_a_resumed_wandb_run_gets_only_the_rows_that_it_lacks(world, monkeypatch):
    """Offline, wandb always says that it has none, so its answer is replaced."""
    world.finish(world.start_trainer())
    list(push([world.run], ["wandb"]))
    whole = wandb_rows(world.run)
    monkeypatch.setattr("wandb.Run.step", property(lambda _: 4))
    list(push([world.run], ["wandb"]))
    assert wandb_rows(world.run) == whole[4:] and whole[4]["_step"] == 4


KILL_HALF_WAY = """
import os, signal, time
from slurmrl.tracking.mirrors.wandb_session import WandbSession
add = WandbSession.add
def add_or_die(self, record, points):
    if record["step"] == 4:
        time.sleep(2)  # for wandb to write the rows so far
        os.kill(os.getpid(), signal.SIGKILL)
    add(self, record, points)
WandbSession.add = add_or_die
from slurmrl.cli.main import main
main()
"""


def test_a_push_mends_what_a_killed_one_has_left(world):
    run = world.run
    train(world, 5)
    rewind(world, 2)
    world.finish(world.start_trainer())
    arguments = ["dashboard", run.root, "--push", "--to", "wandb"]
    killed = subprocess.run([sys.executable, "-P", "-c", KILL_HALF_WAY, *arguments], timeout=120)
    assert killed.returncode == -signal.SIGKILL
    assert wandb_curves(run)["attempt"] == [(1, 1), (2, 1), (3, 3)]
    list(push([run], ["wandb"]))
    assert wandb_curves(run) == logged_curves(run)


def test_a_job_writes_both_copies_privately_and_tells_wandb_nothing_else(project):
    run = project.run
    (project.folder / "train.jsonl").chmod(0o600)
    (project.folder / "config-defaults.yaml").write_text("notes: {value: my own words}")
    project.env |= {"WANDB_API_KEY": KEY, "WANDB_NOTES": "my own words", "WANDB_SAVE_CODE": "true"}
    tracking = ["tracking.wandb=lab/tiny", "tracking.tensorboard=true"]
    project.call("config.yaml", "trainer.steps=2", "data.system_prompt=my own words", *tracking)

    def check_copies():
        assert wandb_curves(run) == logged_curves(run)
        assert tensorboard_curves(tensorboard_of(run)) == logged_curves(run, np.float32)
        written = [*run.root.glob("wandb/**/*"), *run.root.glob("tensorboard/*")]
        assert [path for path in written if path.stat().st_mode & 0o077] == []
        content = b"".join(path.read_bytes() for path in written if path.is_file())
        assert [text for text in (KEY, "my own words", "say ") if text.encode() in content] == []
        assert list(run.root.glob("wandb/*/files/**/*")) == []
        for kind in ("environment", "stats", "files", "output_raw", "artifact"):
            assert wandb_records(run, kind) == []

    check_copies()
    assert wandb_curves(run, live=True)["live/reward"] == logged_curves(run)["reward"]
    shown = wandb_records(run, "run")[0]
    assert (shown["entity"], shown["project"]) == ("lab", "tiny")
    assert not shown.keys() & {"host", "git"}
    assert wandb_records(run, "config")[0]["update"]["trainer.lr"] == 0.01

    shutil.rmtree(run.root / "tensorboard")
    user = Project(project.folder, env=project.env | {"COLD_TESTS": "1"})
    user.inject("import sys; sys.modules['torch'] = None")
    assert user.call("dashboard", "run", "--push").stdout.count("is up to date") == 2
    check_copies()
    project.call("verify", "run")


def test_a_copy_that_cannot_be_written_does_not_fail_the_job(project):
    """Here a file has taken the name of TensorBoard's folder."""
    block = f"open({str(project.run.root / 'tensorboard')!r}, 'a').close()"
    project.inject(f"import sys\nif sys.orig_argv[-1:] == ['tensorboard']: {block}")
    project.call("config.yaml", "trainer.steps=1", "tracking.tensorboard=true")
    assert project.status()["state"] == "completed"
    assert "TensorBoard is behind" in project.logs()
    assert "Not a directory" in project.call("dashboard", "run", "--push", expect=1).stderr


@pytest.mark.parametrize(
    ("words", "missing", "cause"),
    [
        ("tracking.wandb=p", "wandb", r"tracking.wandb: .* `pip install '.\[wandb\]'`"),
        ("tracking.tensorboard=true", "tensorboard", r"pip install '.\[tensorboard\]'"),
        ("tracking.wandb=p cluster.env.WANDB_MODE=online", None, "export WANDB_API_KEY"),
        ("tracking.wandb=p cluster.env.WANDB_MODE=disabled", None, "online or offline"),
        ("tracking.wandb=a/b/c", None, "PROJECT or ENTITY/PROJECT"),
        ("tracking.wandb=true", None, "tracking.wandb"),
    ],
)
def test_a_job_that_could_not_make_its_copy_is_refused(project, monkeypatch, words, missing, cause):
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    if missing:
        monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(BadInput, match=cause):
        submit(load_config(project.folder / "config.yaml", words.split()))
    assert not project.run.root.exists()


def test_a_push_refuses_bad_input(world, monkeypatch):
    with pytest.raises(BadInput, match="one of mlflow, tensorboard, wandb, not 'neptune'"):
        list(push([world.run], ["neptune"]))
    with pytest.raises(BadInput, match="Add `--to wandb`"):
        list(push([world.run]))
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(BadInput, match="needs the package wandb"):
        list(push([world.run], ["wandb"]))

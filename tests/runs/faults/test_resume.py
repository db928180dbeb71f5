"""Stopping and resuming real local runs."""

import resource
import shutil
import signal

import pytest
import tiny
from harness import Project, model_files

TIMES = (
    "time",
    "attempt",
    "tokens_per_second",
    "trainer_idle_share",
    "rollout_idle_share",
)


def without_times(rows):
    return [{k: v for k, v in r.items() if k not in TIMES and "seconds" not in k} for r in rows]


def test_a_run_that_was_stopped_halfway_exports_the_same_bytes(project, tmp_path, model):
    whole = Project(tiny.make_project(tmp_path / "whole", model))
    options = ["rollout.max_staleness=0", "trainer.lr_schedule=cosine", "trainer.warmup_steps=2"]
    options += ["trainer.weight_decay=0.1", "checkpoint.every_steps=99"]
    arguments = whole.add_gate(10)
    whole.allow(10, wait=False)
    project.wrapper = ("prlimit", "--nofile=256:1024")  # a login shell's, which a job inherits
    with whole.start(*arguments, *options), project.start(*project.add_gate(10), *options) as half:
        project.allow(5)
        assert project.processes("trainers")[0].rlimit(resource.RLIMIT_NOFILE) == (1024, 1024)
        assert "still running" in project.call("resume", "run", expect=2).stderr
        half.send_signal(signal.SIGINT)
    project.wrapper = ()
    status = project.status()
    assert (half.returncode, status["state"], status["checkpoint_step"]) == (0, "stopped", 5)
    project.allow(10, wait=False)
    project.call("resume", "run", "rollout.workers_per_gpu=2")
    assert (project.run.attempt(2).logs / "rollout-node0-0.2.log").exists()

    project.assert_deltas_were_served()
    exports = [model_files(each.run.export) for each in (project, whole)]
    assert exports[0] == exports[1]
    assert exports[0]["model.safetensors"] != (model / "model.safetensors").read_bytes()
    assert without_times(project.lines("metrics")) == without_times(whole.lines("metrics"))


@pytest.fixture
def moved(trained, tmp_path):
    """A copy of a finished run, with checkpoints of steps 10 and 12."""
    shutil.copytree(trained.run.root, tmp_path / "run")
    return Project(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "has completed its 12 steps"),
        ("trainer.steps=5", "the run is at step 12"),
        ("trainer.steps=20 seed=1", "seed cannot change"),
        ("trainer.steps=20 data.train=other.jsonl", "other.jsonl"),
        ("trainer.steps=20 rewards.0.fn=new.py:f", "Add --refresh-code"),
        ("trainer.steps=20 rollout.max_new_tokens=127", "exceed the model's 128 positions"),
        ("--from-step 3", "The run keeps: 10, 12."),
    ],
)
def test_what_cannot_be_resumed_is_refused_by_name(moved, arguments, message):
    assert message in moved.call("resume", "run", *arguments.split(), expect=2).stderr
    assert len(moved.run.submissions()) == 1


def test_a_truncated_checkpoint_and_empty_pointers_fall_back_loudly_on_two_ranks(moved):
    shard = moved.run.checkpoints / "1-step-000012/state.safetensors"
    shard.write_bytes(shard.read_bytes()[:-100])
    for pointer in moved.run.root.rglob("LATEST*"):
        pointer.write_bytes(b"")
    assert "state.safetensors is damaged" in moved.call("verify", "run", expect=1).stderr
    output = moved.call("resume", "run", "trainer.steps=13", "trainer.cpu_ranks=2")
    assert "Continuing from step 10" in output.stderr
    assert [row["attempt"] for row in moved.steps()] == [1] * 10 + [2] * 3
    assert moved.steps()[10]["reward"] > 0.7  # what it had learnt
    moved.assert_each_prompt_trained_once(13)


def test_a_damaged_record_fails_the_job_instead_of_restarting_it_for_ever(moved):
    (moved.run.attempt(1).folder / "attempt.json").write_bytes(b"")
    error = moved.call("resume", "run", "trainer.steps=13", expect=1).stderr
    assert "the run failed" in error
    assert "attempt.json is damaged" in error and "Traceback" not in error
    assert moved.status()["state"] == "failed"


def test_retention_and_the_hook(project):
    (project.folder / "hook.py").write_text(
        "def note(folder):\n"
        "    (folder / 'manifest.json').stat()\n"
        "    open('hooked', 'a').write(folder.name + ' ')\n"
    )
    # In evaluation, the fourth round of eight prompts scores best: that of step 6.
    (project.folder / "rewards.py").write_text(
        "seen = []\n"
        "def vowels(completions):\n"
        "    seen.extend(completions if len(completions) == 1 else [])\n"
        "    return [float(24 < len(seen) <= 32)] * len(completions)\n"
    )
    policy = [
        "keep=1",
        "keep_every_steps=5",
        "keep_best=true",
        "every_steps=99",
        "hook=hook.py:note",
    ]
    options = [f"checkpoint.{each}" for each in policy]
    project.call("config.yaml", "trainer.steps=11", "eval.every_steps=2", *options)
    kept = sorted(int(path.name[-6:]) for path in project.run.checkpoints.glob("*-step-*"))
    assert kept == [5, 6, 10, 11]
    hooked = [int(name[-6:]) for name in (project.folder / "hooked").read_text().split()]
    assert hooked == [2, 4, 5, 6, 8, 10, 11]
    assert not any("hook" in warning for warning in project.status()["warnings"])

"""Forks, and repeating a run from its frozen inputs."""

import json
import shutil

import pytest
import tiny
from harness import Project

from slurmrl.api.study import fork as forking
from slurmrl.config.errors import BadInput
from slurmrl.data.store import Rows
from slurmrl.protocol.run.directory import Run
from slurmrl.protocol.weights import checkpoints
from slurmrl.protocol.weights.manifest import read_manifest, remove_sealed
from slurmrl.tracking import history

# A critic and a reference, so that a fork has more to get right than the policy's weights.
EXACT = [
    "rollout.max_staleness=0", "algorithm.name=ppo", "algorithm.kl=0.1", "trainer.steps=4",
    "checkpoint.keep_every_steps=2", "data.eval=[]", "data.eval_fraction=0.2", "eval.every_steps=2",
]  # fmt: skip


@pytest.fixture(scope="module")
def parent(tmp_path_factory, model):
    """A copy of a finished run, whose original is gone with all that it was made from."""
    home, colleague = tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("colleague")
    original = Project(tiny.make_project(home, shutil.copytree(model, home / "model")))
    original.call("config.yaml", *EXACT)
    shutil.copytree(original.run.root, colleague / "run")
    shutil.rmtree(home)
    return Project(colleague)


def final_state(run):
    """The hash of every weight and moment."""
    shards = read_manifest(run.checkpoints / checkpoints.find_lineage(run).checkpoints[-1]).shards
    return {name: hash for shard in shards.values() for name, hash in shard["tensors"].items()}


def curves(run):
    names = ("step", "loss", "reward", "kl", "eval_reward", "tickets")
    return [[row.get(name) for name in names] for row in history.metrics(run)]


def contents(folder):
    files = filter(lambda path: path.is_file(), folder.rglob("*"))
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def test_a_fork_with_nothing_changed_equals_its_parent_and_outlives_it(parent, tmp_path):
    source = Run(shutil.copytree(parent.run.root, tmp_path / "parent"))
    before, fork = contents(source.root), Project(tmp_path, "fork")
    fork.call("fork", "parent", "fork", "--step", 2)
    assert contents(source.root) == before
    for name in ("model/model.safetensors", "data/rows.jsonl", "checkpoints/1-step-000002"):
        for file in list((source.root / name).glob("*.safetensors")) or [source.root / name]:
            assert file.samefile(fork.run.root / file.relative_to(source.root))
    shutil.rmtree(source.root)

    assert any("exp_avg_sq/critic." in name for name in final_state(fork.run))
    assert final_state(fork.run) == final_state(parent.run)
    assert curves(fork.run) == curves(parent.run)
    assert fork.lines("samples", "--json") == parent.lines("samples", "--json")
    origin = {"relation": "fork", "run_dir": str(source.root), "id": parent.run.id, "step": 2}
    assert fork.status()["parent"] == origin and fork.run.id != parent.run.id
    assert f"{source.root} (a fork from step 2)" in fork.call("status", "fork").stdout
    fork.call("verify", "fork")
    fork.call("report", "fork", parent.run.root)


def test_a_copied_run_is_repeated_from_its_frozen_inputs_alone(parent, tmp_path):
    results = shutil.ignore_patterns("checkpoints", "weights", "export")
    shutil.copytree(parent.run.root, tmp_path / "inputs", ignore=results)
    again, seeded = Project(tmp_path, "again"), Project(tmp_path, "seeded")
    again.call("fork", "inputs", "again", "--step", 0)
    assert final_state(again.run) == final_state(parent.run)
    assert curves(again.run) == curves(parent.run)

    seeded.call("fork", "inputs", "seeded", "--step", 0, "seed=2", "trainer.steps=10")
    trained = [sample["prompt"] for sample in history.samples(seeded.run)]
    assert trained[:64] != [sample["prompt"] for sample in history.samples(parent.run)]
    held_out = Rows(parent.run.data, "eval")
    held_out = {held_out[index].prompt for index in range(len(held_out))}
    assert len(held_out) == 10 and set(trained) == {f"say {n}" for n in range(50)} - held_out
    seeded.call("verify", "seeded")


def test_a_fork_takes_other_data_rewards_and_settings_and_is_a_run_like_any(
    parent, tmp_path, caplog
):
    fork = Project(tmp_path, "fork")
    (tmp_path / "more.py").write_text("def one(completions, **_): return [1] * len(completions)")
    (tmp_path / "more.jsonl").write_text("".join(f'{{"prompt": "new {n}"}}\n' for n in range(20)))
    frozen = parent.run.submission(1).config.rewards[0].fn  # its file is gone
    changes = [f"rewards=[{{fn: '{frozen}'}}, {{fn: 'more.py:one'}}]", "data.train=more.jsonl"]
    fork.call("fork", parent.run.root, "fork", "trainer.steps=5", "trainer.lr=0.5", *changes)
    samples = fork.lines("samples", "--json")
    assert {(s["step"] > 4, s["prompt"][:3]) for s in samples} == {(False, "say"), (True, "new")}
    assert [row["lr"] for row in fork.steps()] == [0.01] * 4 + [0.5]
    assert fork.steps()[-1]["reward/one"] == 1 and "reward/vowels" in fork.steps()[-1]
    compared = json.loads(fork.call("compare", "fork", parent.run.root, "--json").stdout)
    assert compared[0]["settings"]["trainer.lr (earlier)"] == [0.01]
    fork.call("resume", "fork", "trainer.steps=6", "trainer.lr=0.25")
    fork.call("verify", "fork")

    # A fork of that one has the settings that trained the next step, and not the newest.
    second, submission = forking.fork(fork.run, tmp_path / "second", step=4)
    assert (submission.config.trainer.lr, submission.config.trainer.steps) == (0.5, 5)
    assert [each.run_dir for each in second.parents()] == [str(parent.run.root), str(fork.run.root)]
    assert curves(second) == curves(parent.run)
    assert "the parent later changed trainer.lr, trainer.steps." in caplog.text


def test_another_method_brings_its_defaults_also_to_a_fork_of_a_queued_fork(trained, tmp_path):
    overrides = ["algorithm.name=dapo", "algorithm.clip_high=0.3", "trainer.steps=13"]
    queued, _ = forking.fork(trained.run, tmp_path / "dapo", overrides)
    algorithm = forking.fork(queued, tmp_path / "again")[1].config.algorithm
    assert (algorithm.replace_flat, algorithm.minibatches, algorithm.clip_high) == (True, 4, 0.3)


def test_a_checkpoint_that_is_pruned_meanwhile_gives_way_to_a_newer(parent, tmp_path, monkeypatch):
    source = Run(shutil.copytree(parent.run.root, tmp_path / "parent"))
    choose, stale = forking._choose, iter(["1-step-000002"])
    monkeypatch.setattr(forking, "_choose", lambda *given: next(stale, None) or choose(*given))
    monkeypatch.setattr(
        forking, "_check", lambda *_: remove_sealed(source.checkpoints / "1-step-000002")
    )
    run, _ = forking.fork(source, tmp_path / "fork", ["trainer.steps=5"])
    assert checkpoints.sealed_checkpoints(run) == ["1-step-000004"]


@pytest.mark.parametrize(
    ("overrides", "step", "message"),
    [
        ([], None, "nothing to train after step 4"),
        ([], 3, "no checkpoint '3'. The run keeps: 0, 2, 4"),
        (["lora.rank=4"], 2, "lora.rank cannot change in a fork"),
        (["algorithm.name=grpo"], 2, "algorithm.baseline cannot change in a fork"),
        (["rewards.0.fn=absent.py:f"], 2, "there is no file"),
        (["rollout.max_new_tokens=500"], 2, "exceed the model's 128 positions"),
    ],
)
def test_a_refused_fork_leaves_nothing(parent, tmp_path, overrides, step, message):
    with pytest.raises(BadInput, match=message):
        forking.fork(parent.run, tmp_path / "runs/fork", overrides, step)
    assert not any(tmp_path.iterdir())

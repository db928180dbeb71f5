"""Which runs a sweep takes for its own when it is run again. No job starts here."""

import json
import shutil
from datetime import datetime
from importlib.metadata import version
from pathlib import Path

import pytest
import tiny
from harness import Project

from slurmrl.api.study.sweep import dry_run_sweep, submit_sweep
from slurmrl.config import load
from slurmrl.config.errors import BadInput
from slurmrl.config.sweep import load_sweep
from slurmrl.protocol.run.submission import Ending


def configs(project, *overrides, sweep="seed=0,1"):
    return load_sweep(project.folder / "config.yaml", overrides, [], [sweep])


@pytest.fixture(scope="module")
def swept(tmp_path_factory, model):
    """A sweep whose first run has completed, and whose second has failed."""
    folder = tmp_path_factory.mktemp("swept")
    project = Project(tiny.make_project(folder, shutil.copytree(model, folder / "model")))
    file = project.folder / "config.yaml"
    text = file.read_text().replace("steps: 6", "epochs: 1").replace(", max_new_tokens: 8", "")
    file.write_text(text.replace("run_dir: run\n", ""))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project.folder)
        patch.setattr(load, "_STARTED", datetime(2020, 1, 2))
        project.members = list(submit_sweep(configs(project), file))
    for member, ending in zip(project.members, ("completed", "failed"), strict=True):
        member.submission.end(Ending(ending))
    project.sweep = project.folder / "runs/tiny-20200102-000000"
    return project


@pytest.mark.parametrize(
    "change", ["cluster.time=5:00", "checkpoint.keep=9", "trainer.lr=0.010", "algorithm.name=grpo"]
)
def test_only_what_is_new_would_start(swept, change):
    (script,) = dry_run_sweep(configs(swept, f"run_dir={swept.sweep}", change, sweep="seed=1,2,0"))
    assert str(swept.sweep / "seed-2") in script


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("trainer.lr=0.5", "it has trainer.lr=0.01, not 0.5"),
        ("trainer.epochs=2", "it has trainer.steps=13, not 25"),
        ("rollout.max_new_tokens=9", "it has rollout.max_new_tokens=64, not 9"),
        ("algorithm.name=dapo", "algorithm.name=grpo, not dapo"),
        ("rewards=[exact]", "rewards.py:vowels, not exact"),
        ("eval.every_steps=1", "eval.every_steps=4, not 1"),
    ],
)
def test_a_run_with_other_settings_is_not_taken_for_done(swept, change, message):
    with pytest.raises(BadInput, match=message):
        next(submit_sweep(configs(swept, f"run_dir={swept.sweep}", change, sweep="seed=2,0")))
    assert not (swept.sweep / "seed-2").exists()


@pytest.mark.parametrize("name", ["rewards.py", "train.jsonl", "model/model.safetensors"])
def test_nor_is_one_whose_files_have_changed(swept, name):
    before = (path := swept.folder / name).read_bytes()
    path.write_bytes(before + b"\n")
    try:
        with pytest.raises(BadInput, match=f"{name.partition('/')[0]} ha(s|ve) changed"):
            dry_run_sweep(configs(swept, f"run_dir={swept.sweep}"))
    finally:
        path.write_bytes(before)


def test_nor_is_a_stage_of_a_run_that_was_made_again(project, trained):
    parent = shutil.copytree(trained.run.root, project.folder / "parent")
    sweep = configs(project, f"model.path={parent}@10", sweep="seed=0")
    (stage,) = submit_sweep(sweep)
    assert [each.run.root for each in submit_sweep(sweep)] == [stage.run.root]
    identity = json.loads((parent / "run.json").read_text())
    (parent / "run.json").write_text(json.dumps(identity | {"id": "another"}))
    with pytest.raises(BadInput, match="it began from an earlier run"):
        dry_run_sweep(sweep)


def test_without_a_run_dir_it_goes_on_in_the_folder_that_matches(swept, monkeypatch):
    monkeypatch.chdir(swept.folder)
    (script,) = dry_run_sweep(configs(swept, sweep="seed=0,2"))
    assert str(swept.sweep / "seed-2") in script
    scripts = dry_run_sweep(configs(swept, "trainer.lr=0.5", sweep="seed=0,2"))
    assert len(scripts) == 2 and str(swept.sweep) not in "".join(scripts)


def test_a_combination_keeps_its_folder_however_many_there_are(project):
    def folders(sweep, run_dir="study"):
        found = configs(project, f"run_dir={project.folder}/{run_dir}", sweep=sweep)
        return [str(Path(config.run_dir).relative_to(project.folder)) for config in found]

    assert folders("seed=1") == folders("seed=0,1")[1:] == ["study/seed-1"]
    assert folders("seed=0", "s${seed}") == folders("seed=0,1", "s${seed}")[:1] == ["s0"]
    alike = folders("data.system_prompt=a b,a-b")
    assert len(set(alike)) == 2 and folders("data.system_prompt=c,a b,a-b")[1:] == alike


def test_the_commands_say_what_became_of_each_run(swept):
    done, failed = (str(member.run.root) for member in swept.members)
    again = swept.call("config.yaml", "--sweep", "seed=0,1", expect=1)
    assert again.stdout.splitlines()[0] == f"Skipped {done}: completed."
    assert f"Skipped {failed}: failed. Resume it" in again.stdout
    assert f"1 of 2 runs failed: {failed}" in again.stderr
    reports = json.loads(swept.call("status", done, failed, done, "--json").stdout)
    assert [report["state"] for report in reports] == ["completed", "failed"]
    listing = swept.call("status", "typo", failed, expect=2)
    assert listing.stdout.split()[::3] == ["failed", failed] and "typo" in listing.stderr
    stopped = swept.call("stop", "typo", done, expect=2)
    assert stopped.stdout == f"{done} is completed already.\n" and "typo" in stopped.stderr
    assert swept.call("--version").stdout == f"slurmrl {version('slurmrl')}\n"

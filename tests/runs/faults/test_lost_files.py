"""Runs that have lost files: what `verify` says of them, and what can still be done."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from damage.deletions import STEPS, Sweep, call_here, make_run
from harness import Project, model_files, wait_for
from safetensors.torch import load_file

from slurmrl.api.control import RunningJob
from slurmrl.api.new_run import submit
from slurmrl.config.load import load_config
from slurmrl.protocol import files

LORA = ("lora.rank=4", "algorithm.kl=0.1")


@pytest.fixture(scope="module")
def finished(tmp_path_factory, model):
    return make_run(tmp_path_factory.mktemp("finished"), model, False)


@pytest.fixture(scope="module")
def stopped(tmp_path_factory, model):
    """A LoRA run whose model's source has been overwritten since it began."""
    source = shutil.copytree(model, tmp_path_factory.mktemp("source") / "model")
    project = make_run(tmp_path_factory.mktemp("stopped"), source, True, *LORA)
    (weights := source / "model.safetensors").write_bytes(bytes(weights.stat().st_size))
    return project


@pytest.fixture
def copy(finished, tmp_path):
    """A project with a copy of the finished run, whose sources are still where they were."""
    shutil.copytree(finished.run.root, tmp_path / "run")
    return Project(tmp_path)


@pytest.mark.parametrize("kind", [pytest.param("finished", marks=pytest.mark.full), "stopped"])
def test_each_deletion_is_harmless_or_reported_by_name(request, kind):
    tally = Sweep(request.getfixturevalue(kind), runs_jobs=False).run(every=5)
    assert not tally.faults, "\n".join(tally.faults)
    assert tally.counts["harmless"] > 10 and tally.counts["reported"] > 30
    needed = ("model/model.safetensors", "data/rows.jsonl", "code/1/rewards.py", "checkpoints")
    assert set(needed) <= tally.reported.keys()


def test_overwriting_the_source_leaves_a_lora_runs_base_as_it_was(stopped, model):
    assert model_files(stopped.run.model) == model_files(model)
    assert call_here("verify", stopped.run.root) == (True, "The run directory is whole.\n")


def test_a_source_that_is_overwritten_in_the_queue_fails_the_job_by_name(
    project, model, monkeypatch
):
    source = shutil.copytree(model, project.folder / "source") / "model.safetensors"
    monkeypatch.chdir(project.folder)
    run, submission = submit(load_config(Path("config.yaml"), ["model.path=source"]))
    source.write_bytes(source.read_bytes()[:-64] + bytes(64))
    ended = wait_for("the job's end", RunningJob(run, submission).poll)
    assert ended.state == "failed" and not project.steps()
    assert f"has changed along with {source}" in ended.error and "Traceback" not in ended.error


def test_an_edited_export_is_not_taken_for_a_lost_one(copy):
    (settings := copy.run.export / "generation_config.json").write_text("{}")
    assert copy.status()["export"] == str(copy.run.export)
    assert "has completed" in call_here("resume", copy.run.root)[1]
    settings.unlink()
    assert copy.status()["export"] is None


def test_all_that_can_be_made_again_is(copy, finished):
    for name in ("weights", "export", "data", "model", "code", "submissions/1/config.yaml"):
        files.remove(copy.run.root / name)
    report = copy.call("verify", "run", "--quick", expect=1).stderr
    assert "Can still do: `resume` if the data's sources are unchanged, `export`." in report
    copy.call("resume", "run")
    assert model_files(copy.run.export) == model_files(finished.run.export)
    copy.assert_each_prompt_trained_once(STEPS)


def test_a_lost_file_whose_source_has_changed_is_refused_and_nothing_starts(copy, finished):
    rewards = finished.folder / "rewards.py"
    original = rewards.read_text()
    (lost := copy.run.root / "code/1/rewards.py").unlink()
    try:
        rewards.write_text(original.replace("aeiou", "bcdfg"))
        _, report = call_here("verify", copy.run.root)
        succeeded, error = call_here("resume trainer.steps=5", copy.run.root)
    finally:
        rewards.write_text(original)
    assert f"{lost} is missing. Can still do: `resume --refresh-code` if you have" in report
    assert not succeeded and f"{lost} is missing" in error and len(copy.run.submissions()) == 1


def test_a_flipped_bit_in_what_a_run_needs_is_named(copy):
    for name in ("model/model.safetensors", "data/rows.jsonl", "export/model.safetensors"):
        content = (path := copy.run.root / name).read_bytes()
        path.write_bytes(content[:-9] + bytes([content[-9] ^ 1]) + content[-8:])
        is_whole, report = call_here("verify", copy.run.root)
        assert not is_whole and f"{path} " in report
        path.write_bytes(content)


def test_an_export_needs_neither_room_on_the_runs_disk_nor_its_first_weights(finished, small_disk):
    project = Project(small_disk.parent, "disk/run")
    shutil.copytree(finished.run.root, project.run.root)
    (project.run.model / "model.safetensors").unlink()
    with pytest.raises(OSError, match="No space"):
        (small_disk / "filler").write_bytes(bytes(20 << 20))
    project.call("export", "disk/run", "out")
    exported = (
        folder / "model.safetensors" for folder in (project.folder / "out", finished.run.export)
    )
    torch.testing.assert_close(*map(load_file, exported), rtol=0, atol=0)
    with project.start("export", "disk/run", "disk/out", stderr=subprocess.PIPE) as refused:
        error = refused.communicate()[1]
    assert refused.returncode and str(small_disk) in error and "Traceback" not in error

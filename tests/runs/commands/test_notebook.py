"""The API as a notebook uses it: data comes back, errors are raised, and nothing is printed."""

import ctypes
import os
import signal
from pathlib import Path

import pytest
from harness import wait_for

from slurmrl.api.check import check
from slurmrl.api.control import RunningJob, stop
from slurmrl.api.export import export
from slurmrl.api.new_run import submit
from slurmrl.api.results import metrics, samples, verify
from slurmrl.api.resume import resume
from slurmrl.api.score import score
from slurmrl.api.status import status
from slurmrl.config.errors import BadInput
from slurmrl.config.load import load_config


@pytest.fixture
def load(project, monkeypatch, capfd):
    """Loads the project's config. The test fails if it forks, handles a signal or prints."""
    monkeypatch.chdir(project.folder)
    monkeypatch.setattr(os, "fork", lambda: pytest.fail("the API forked"))
    monkeypatch.setattr(signal, "signal", lambda *_: pytest.fail("the API handles a signal"))
    capfd.readouterr()
    yield lambda *overrides: load_config(Path("config.yaml"), overrides)
    assert capfd.readouterr() == ("", "")


def test_a_run_from_its_check_to_its_resume(load, project, caplog):
    config = load("trainer.steps=2", "cluster.setup=true")
    report = check(config)
    assert (report["rows"], report["steps"], report["warnings"]) == (50, 2, [])
    assert not project.run.root.exists()

    run, submission = submit(config)
    assert "a local job uses neither cluster.container nor cluster.setup" in caplog.messages
    with pytest.raises(BadInput, match="is still running"):
        resume(run)
    assert wait_for("the run's end", RunningJob(run, submission).poll).state == "completed"
    assert (status(run)["state"], status(run)["step"]) == ("completed", 2)
    assert [row["step"] for row in metrics(run) if "loss" in row] == [1, 2]
    assert {sample["step"] for sample in samples(run, steps=(2, 2))} == {2}
    assert verify(run) == [] and stop(run) == "completed"
    assert resume(run, ["trainer.steps=3"]).number == 2


def test_bad_input_is_raised_from_the_child_that_prepares_the_data(load, capfd):
    Path("t.py").write_text(
        "import os\ndef fails(row):\n    print('noise')\n    1 / 0\ndef dies(row):\n    os._exit(0)"
    )
    with pytest.raises(BadInput, match="ZeroDivisionError"):
        check(load("data.transform=t.py:fails"))
    assert capfd.readouterr() == ("", "noise\n")
    with pytest.raises(BadInput, match="a transform ended it"):
        submit(load("data.transform=t.py:dies"))


def test_scoring_leaves_torch_to_the_caller(load, monkeypatch):
    monkeypatch.setattr("slurmrl.models.files.hide_torch", lambda: pytest.fail("torch is hidden"))
    Path("saved.jsonl").write_text('{"prompt": "say 1", "completion": "aaaa"}\n')
    (scored,) = score(load(), Path("saved.jsonl"))
    assert scored["reward"] > 0 and scored["error"] is None


def test_a_local_side_job_leaves_the_callers_process_as_it_was(trained, load, tmp_path):
    export(trained.run, tmp_path / "out")
    assert (tmp_path / "out/model.safetensors").exists()
    adopts_orphans, pr_get_child_subreaper = ctypes.c_int(), 37
    ctypes.CDLL(None).prctl(pr_get_child_subreaper, ctypes.byref(adopts_orphans), 0, 0, 0)
    assert not adopts_orphans.value

"""The API as a notebook uses it: data comes back, errors are raised, and nothing is printed."""

import ctypes
import os
import signal
from pathlib import Path

import pytest
from harness import wait_for

from slurmrl.api import BadInput, RunFailed, open_run, submit
from slurmrl.api.check import check
from slurmrl.api.export import export
from slurmrl.api.score import score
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


def test_a_run_from_its_check_to_its_export(load, project):
    overrides = ["trainer.steps=2", "cluster.setup=true"]
    report = check(load(*overrides))
    assert (report["rows"], report["steps"], report["warnings"]) == (50, 2, [])
    assert not project.run.root.exists()

    run = submit("config.yaml", overrides)
    assert "a local job uses neither cluster.container nor cluster.setup" in run.warnings
    with pytest.raises(BadInput, match="is still running"):
        run.resume()
    with pytest.raises(TimeoutError):
        run.wait(timeout=0)
    wait_for("steps, though nobody waits", run.metrics)
    assert (run.wait()["state"], open_run("run").status()["step"]) == ("completed", 2)
    assert run.resume({"trainer.steps": 3}).wait()["step"] == 3
    assert run.metrics() == project.lines("metrics")
    assert run.samples((2, 3), flat=False) == project.lines(
        "samples", "--json", "--step=2:3", "--no-flat"
    )
    assert {sample["step"] for sample in run.samples(2)} == {2}
    scores = run.evaluate(steps=["last"], k=[2])
    assert [each["step"] for each in scores["checkpoints"] if "pass@2" in each] == [3]
    assert run.evaluation() == scores
    assert (run.export("out", step=2) / "model.safetensors").exists()


def test_local_runs_take_turns_and_a_failure_is_raised(load, project):
    first = submit("config.yaml", project.add_gate(2)[1:])
    stopped = submit("config.yaml", ["run_dir=stopped"])
    Path("bad.py").write_text("def loss(*arguments, **options):\n    raise KeyError('my slip')")
    failing = submit("config.yaml", ["run_dir=failing", "algorithm.advantage=bad.py:loss"])
    stopped.stop()
    assert stopped.wait()["state"] == "stopped"
    project.allow(1)
    assert [run.status()["attempt"] for run in (first, stopped, failing)] == [1, 0, 0]
    assert [run.status()["state"] for run in (first, failing)] == ["running", "pending"]
    first.stop(now=True)
    assert first.wait()["state"] == "stopped"
    project.allow(2, wait=False)
    with pytest.raises(RunFailed, match="my slip"):
        failing.wait()


def test_bad_input_is_raised_from_the_child_that_prepares_the_data(load, capfd):
    Path("t.py").write_text(
        "import os\ndef fails(row):\n    print('noise')\n    1 / 0\ndef dies(row):\n    os._exit(0)"
    )
    with pytest.raises(BadInput, match="ZeroDivisionError"):
        check(load("data.transform=t.py:fails"))
    assert capfd.readouterr() == ("", "noise\n")
    with pytest.raises(BadInput, match="a transform ended it"):
        submit("config.yaml", ["data.transform=t.py:dies"])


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

"""The back end seam, and the statuses that runs and side jobs share."""

import re
import socket
import subprocess

import pytest
from harness import ROOT

from slurmrl.cluster.side_jobs.job import SideJob
from slurmrl.protocol.run.side import Exit, JobFolder, Launch
from slurmrl.protocol.run.submission import this_process


def states_of(folder):
    return [(task.state, task.reason or task.error) for task in SideJob(folder).tasks()]


def test_only_one_module_tests_the_back_ends_name():
    sources = [path for init in ROOT.glob("*/__init__.py") for path in init.parent.rglob("*.py")]
    comparison = re.compile(r"cluster\.backend (==|!=|in |not in )")
    testing = [path for path in sources if comparison.search(path.read_text("utf-8"))]
    assert testing == [ROOT / "cluster/backends/__init__.py"]


def test_a_local_side_job_stands_as_its_records_and_its_command_do(tmp_path):
    job = JobFolder(tmp_path)
    job.record_launch(Launch(*this_process(), 4, []))
    job.record_exit(0, Exit(0, was_told=False))
    job.record_exit(1, Exit(3, was_told=False))
    job.log(1).write_text("last words\n")
    job.log(2).touch()
    ended = [("completed", None), ("failed", "it exited with status 3\nlast words")]
    assert states_of(tmp_path) == [*ended, ("running", None), ("pending", None)]

    job.record_launch(Launch("elsewhere", 1, 0.0, 4, []))
    doubt = "cannot ask its host, elsewhere"
    assert states_of(tmp_path) == [*ended, ("running", doubt), ("pending", doubt)]

    with subprocess.Popen(["true"]) as gone:
        pass
    job.record_launch(Launch(socket.gethostname(), gone.pid, 0.0, 3, []))
    assert states_of(tmp_path) == [*ended, ("failed", "the command that ran it was killed")]


@pytest.mark.parametrize("account", ["7_2", "7_[2]"])
def test_a_whole_array_costs_one_call_of_squeue_and_one_of_sacct(tmp_path, monkeypatch, account):
    answers = {
        "squeue": "7_0 RUNNING 2026-01-01T00:00:00 9:00 0 None\n7_1 PENDING N/A 9:00 0 Resources",
        "sacct": f"{account}|TIMEOUT",
    }
    for name, answer in answers.items():
        (tmp_path / name).write_text(f"#!/bin/sh\necho {name} >>{tmp_path}/calls\necho '{answer}'")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    JobFolder(tmp_path).record_launch(Launch("elsewhere", 1, 0.0, 3, ["7_0", "7_1", "7_2"]))
    running, pending, (state, error) = states_of(tmp_path)
    assert (running, pending) == (("running", None), ("pending", "Resources"))
    assert state == "failed" and "time limit" in error
    assert (tmp_path / "calls").read_text().split() == ["squeue", "sacct"]

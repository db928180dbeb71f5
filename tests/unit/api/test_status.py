"""`status` and `logs`, without a cluster."""

import json
import shutil
from pathlib import Path

import pytest
from harness import Project, wait_for

from slurmrl.api.login_node.known_runs import remember
from slurmrl.cluster.backends.base import JobStatus
from slurmrl.cluster.nodes import describe_memory, describe_nodes
from slurmrl.cluster.state import job_state
from slurmrl.config.load import load_config
from slurmrl.protocol.exchange.heartbeats import Heartbeat, beat
from slurmrl.protocol.run.attempt import AttemptRecord, Failure
from slurmrl.protocol.run.directory import Facts, Run
from slurmrl.protocol.run.memory import MemoryPlan, Shortage, WorkerPlan
from slurmrl.protocol.run.submission import Origin
from slurmrl.tracking.gpu import GpuMeter, gpu_metrics
from slurmrl.tracking.log import append, backwards


def frozen_run(project, *options, name="run"):
    """As another login node's `run` leaves it, before any job has started."""
    run = Run(project.folder / name)
    run.create()
    run.seal(Facts("tiny", 1, "float32", [], None, 1, {}))
    config = load_config(project.folder / "config.yaml", options)
    run.next_submission().freeze(config, Origin("elsewhere", 1, 0.0, "/", {}), None)
    return run


def test_the_list_has_runs_from_anywhere_and_survives_a_damaged_one(project, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (tmp_path / "home").mkdir()
    user = Project(tmp_path / "home", env={"XDG_STATE_HOME": str(tmp_path)})
    assert user.call("status").stdout == "You have no runs.\n"
    whole, damaged, deleted = (frozen_run(project, name=name) for name in ("a b", "c", "d"))
    for run in (whole, damaged, deleted):
        remember(run)
    (damaged.submission(1).folder / "origin.json").write_text("{")
    shutil.rmtree(deleted.root)
    listing = user.call("status")
    assert listing.stdout.split(maxsplit=3) == ["pending", "0/6", "local", f"{whole.root}\n"]
    assert f"cannot read {damaged.root}" in listing.stderr
    (status,) = json.loads(user.call("status", "--json").stdout)
    assert status["reason"] == "as last seen: cannot ask its host, elsewhere"


def test_a_node_that_is_not_well_stands_out(project):
    run = frozen_run(project, "rollout.nodes=24")
    run.submission(1).mark("began", "local")
    attempt = run.new_attempt(AttemptRecord(1, "local", 0))
    beats = {n: Heartbeat(f"gpu{n}", 1, workers=1, ready=["worker"]) for n in range(1, 24)}
    beats[0] = Heartbeat("gpu0", 1, is_training=True, silent=["node9"])
    beats[20] = Heartbeat("gpu20", 1, worker_failure=Failure("it failed:\n  a frame\nOSError: Xid"))
    for index, heartbeat in beats.items():
        beat(attempt, f"node{index}", heartbeat)
    lines = project.call("status", "run").stdout.splitlines()
    assert [" ".join(line.split()[1:]) for line in lines if line.startswith("nodes")] == [
        "node0 gpu0 trainer x1 ready",
        "node1 to node8 rollout x1 ready",
        "node9 gpu9 rollout x1 silent",
        "node10 to node19 rollout x1 ready",
        "node20 gpu20 rollout x1 failed: it failed: OSError: Xid",
        "node21 to node23 rollout x1 ready",
        "node24 - rollout x1 starting",
    ]
    requeued = describe_nodes(run, run.submission(1), JobStatus("pending", True), {})
    assert {(node.state, node.host) for node in requeued} == {("pending", None)}


def test_the_workers_memory_plan_shows_and_follows_a_shortage(project):
    run = frozen_run(project)
    submission, worker = run.submission(1), WorkerPlan(1 << 30, cache_tokens=1000)
    submission.record_memory_plan(MemoryPlan(80 << 30, None, worker))
    assert describe_memory(run, submission) == {"rollout": worker.describe()}
    submission.record_shortage(Shortage("rollout", "node0", 1, 1, 1, "a plan", "a leaner one"))
    assert describe_memory(run, submission) == {"rollout": "a leaner one"}


NOTE = "slurmstepd: error: *** JOB 7 ON gpu1 CANCELLED AT 2026-01-01T00:00:00 {}***\n"


@pytest.mark.parametrize(
    ("log", "state", "cause"),
    [
        (NOTE.format("DUE TO TIME LIMIT "), "failed", "time limit"),
        (NOTE.format("DUE TO JOB REQUEUE "), "stopped", "cancelled"),
        (NOTE.format("DUE TO JOB REQUEUE ") + "attempt 2 begins from step 4\n", "failed", "result"),
        ("slurmstepd: error: Detected 1 oom-kill event(s)\n", "failed", "host memory"),
    ],
)
def test_without_accounts_the_log_tells_how_a_job_ended(project, monkeypatch, log, state, cause):
    """Faults that take the sandbox minutes, or cgroups. test_slurm_status.py has the others."""
    submission = frozen_run(project).submission(1)
    submission.mark("job", "7")
    (submission.folder / "slurm-7.log").write_text(log)
    monkeypatch.setenv("PATH", str(project.folder))
    assert not job_state(submission).is_known  # no squeue is not the same as no job
    (squeue := Path(project.folder, "squeue")).write_text("#!/bin/sh\n")
    squeue.chmod(0o755)
    found = job_state(submission)
    assert found.state == state and cause in (found.error or found.reason)


def test_a_log_reads_backwards_across_blocks_and_past_a_torn_line(tmp_path):
    rows = [{"step": step, "loss" if step % 3 else "other": "x" * 999} for step in range(300)]
    append(path := tmp_path / "metrics.jsonl", rows)
    with path.open("a") as file:
        file.write('{"step": 300, "loss": 0.')
    assert list(backwards(path, "loss")) == [row for row in reversed(rows) if "loss" in row]


def test_gpu_use_is_the_mean_of_the_readings_and_absent_without_a_gpu():
    readings = [(0.25, 30), (0.75, 10)]
    meter, taken = GpuMeter(readings.pop), []  # the third reading fails

    def has_both():
        taken.append(meter.take())
        return sum(sums.get("gpu_readings", 0) for sums in taken) == 2

    wait_for("two readings", has_both)
    expected = {"rollout_gpu_utilization": 0.5, "rollout_gpu_memory_bytes": 30}
    assert gpu_metrics("rollout", taken) == expected
    assert gpu_metrics("rollout", [meter.take()]) == {}

"""`status` on real Slurm, for jobs that never get to write how they ended."""

import json
import re
from pathlib import Path

import pytest
from harness import wait_for

from slurmrl.api.new_run import submit
from slurmrl.config.load import load_config


@pytest.mark.parametrize("site", ["cluster", "accounting_slurm"])
def test_status_ends_in_the_right_state_once_slurm_has_forgotten(
    site, request, project, monkeypatch, tmp_path
):
    slurm = request.getfixturevalue(site)
    request.addfinalizer(slurm.clear)
    for name, value in {**slurm.env, "XDG_STATE_HOME": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
        project.env[name] = value
    monkeypatch.chdir(project.folder)

    def queue(name, setup, *options):
        """In this process, to import transformers once. The set-up line stands in for training."""
        own = [f"run_dir={name}", "cluster.backend=slurm", f"cluster.setup=[{json.dumps(setup)}]"]
        config = load_config(Path("config.yaml"), [*own, "rewards=[exact]", *options])
        return submit(config)[1].job_ids()[-1]

    def statuses():
        listed = json.loads(project.call("status", "--json").stdout)
        return {Path(status["run_dir"]).name: status for status in listed}

    def states():
        return {name: status["state"] for name, status in statuses().items()}

    jobs = {
        "queued": queue("queued", "true", "cluster.sbatch.begin=now+1hour"),
        "cancelled": queue("cancelled", "sleep 600", "cluster.time=1h", "cluster.exclusive=true"),
        "unplugged": queue("unplugged", "sleep 600", "cluster.exclusive=true"),
        "killed": queue("killed", "echo last words; kill -KILL $$; exit"),
    }
    expected = {"queued": "pending", "cancelled": "running", "unplugged": "running"}
    wait_for("the jobs", lambda: states() == expected | {"killed": "failed"}, 60)
    queued, running = (project.call("status", name).stdout for name in ("queued", "cancelled"))
    assert re.search(r"reason +BeginTime\nexpected_start +\d{4}-", queued)
    assert re.search(r"node0 +- +trainer x1, rollout x1 +pending", queued)
    assert re.search(r"job_time_left +\S+ to the job's limit", running)
    assert 3000 < statuses()["cancelled"]["job_seconds_left"] <= 3600

    host = slurm.call(f"squeue -h -j {jobs['unplugged']} -o %N")
    slurm.call(f"scontrol update JobId={jobs['unplugged']} Requeue=0")
    slurm.cut_power(host)
    slurm.call(f"scontrol update NodeName={host} State=RESUME")
    slurm.call(f"scancel {jobs['queued']} {jobs['cancelled']}")
    slurm.clear()
    ended = {"queued": "stopped", "cancelled": "stopped", "unplugged": "failed", "killed": "failed"}
    assert states() == ended
    assert "lost a node" in statuses()["unplugged"]["error"]

    with slurm.short_memory():
        known = f"squeue -h -t all -o %i -j {','.join(jobs.values())}"
        wait_for("Slurm to forget", lambda: not slurm.call(known), 120)
    assert states() == ended
    found = statuses()
    assert found["cancelled"]["reason"] == "the job was cancelled (CANCELLED)"
    assert "last words" in found["killed"]["error"]
    # A dead node writes nothing in the log, so only the accounts still know this.
    assert ("lost a node" in found["unplugged"]["error"]) == slurm.accounts
    listed = [line.split() for line in project.call("status").stdout.splitlines()]
    assert listed == [
        [ended[name], "0/6", jobs[name], str(project.folder / name)] for name in sorted(jobs)
    ]


def test_a_sweep_that_is_run_again_queues_only_what_is_new(slurm, project):
    held = ["config.yaml", "cluster.sbatch.hold=true", "--sweep"]
    project.call(*held, "seed=0")
    (first,) = slurm.jobs()
    assert "seed-0: pending" in project.call(*held, "seed=0,1").stdout
    assert len(slurm.jobs()) == 2 and first in slurm.jobs()
    assert project.call("stop", "run/seed-0", "run/seed-1").stdout.count("stops now") == 2
    again = project.call(*held, "seed=0,1", "--wait").stdout
    assert again.count("stopped. To go on: dispatch_job resume") == 2 and not slurm.jobs()

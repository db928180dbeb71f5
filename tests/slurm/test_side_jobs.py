"""`eval` as a job array on real Slurm."""

import json
from pathlib import Path
from statistics import fmean

import pytest
from harness import Project, wait_for


@pytest.mark.parametrize("site", ["cluster", "accounting_slurm"])
def test_each_task_of_an_array_ends_in_the_right_state(site, request, trained):
    slurm = request.getfixturevalue(site)
    request.addfinalizer(slurm.clear)
    project = Project(trained.folder, env=slurm.env)

    def show(*options, expect=0):
        shown = project.call("eval", "run", "--show", "last", "--json", *options, expect=expect)
        return json.loads(shown.stdout)

    faults = "case $SLURM_ARRAY_TASK_ID in 0) sleep 600;; 1) echo no such module; false;; esac"
    options = ["cluster.backend=slurm", f"cluster.setup=[{json.dumps(faults)}]", "--time", "10"]
    project.call("eval", "run", *options, "--steps", "0,all", "--k", "1,4", "--threshold", "0.75")
    wait_for("the first task", lambda: show()["checkpoints"][0]["state"] == "running")
    slurm.call(f"scancel {show()['checkpoints'][0]['job_id']}")
    report = show("--wait", expect=1)
    cancelled, broken, scored = report["checkpoints"]
    assert [each["state"] for each in report["checkpoints"]] == ["failed", "failed", "completed"]
    assert "cancelled" in cancelled["error"] and "no such module" in broken["error"]
    assert scored["job_id"] == f"{report['job_id']}_2" and report["state"] == "failed"

    lines = Path(report["folder"], "samples-000012.jsonl").read_text().splitlines()
    passes = [json.loads(line)["reward"] >= 0.75 for line in lines]
    assert len(passes) == 32 and scored["pass@1"]["mean"] == pytest.approx(fmean(passes))
    assert scored["pass@4"]["mean"] == fmean(any(passes[i : i + 4]) for i in range(0, 32, 4))
    assert list(trained.run.root.glob("evals/*/held-*")) == []

    wait_for("an empty queue", lambda: not slurm.jobs())
    with slurm.short_memory():
        wait_for("Slurm to forget", lambda: not slurm.call("squeue -h -t all"), 120)
    later = show(expect=1)
    assert [each["state"] for each in later["checkpoints"]] == ["failed", "failed", "completed"]
    assert ("no longer lists it" in later["checkpoints"][0]["error"]) != slurm.accounts

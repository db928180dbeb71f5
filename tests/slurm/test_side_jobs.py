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


@pytest.mark.full
def test_a_video_run_with_a_reward_node_gets_an_extra_node_and_is_evaluated(project, slurm):
    from tiny_diffusion import make_pipeline

    (project.folder / "rewards.py").write_text(
        "import numpy\ndef bright(videos): return [numpy.mean(each) / 255 for each in videos]"
    )
    config = {
        "run_dir": "run",
        "model": {"path": str(make_pipeline(project.folder / "wan", "wan"))},
        "data": {"train": "train.jsonl", "eval_fraction": 0.05},
        "rewards": [{"fn": "rewards.py:bright", "service": True}],
        "algorithm": {"name": "nft"},
        "diffusion": {"height": 16, "width": 16, "frames": 5, "steps": 2, "eval_steps": 2},
        "rollout": {"group_size": 2},
        "trainer": {"steps": 10_000, "prompts_per_step": 2, "dtype": "float32"},
        "cluster": {"gpus_per_node": 0},
    }
    (project.folder / "video.yaml").write_text(json.dumps(config))
    project.call("video.yaml")
    project.call("scale", "run", "--nodes", "1", "diffusion.sampling_batch=1")
    logs = "attempts/1/logs/rollout-extra*.log"
    project.wait_for(
        "the extra node's samples",
        lambda: any("generated 1-train" in log.read_text() for log in project.run.root.glob(logs)),
    )
    project.wait_for_steps(1)
    project.call("stop", "run")
    project.wait_for("an empty queue", lambda: not slurm.jobs())
    report = json.loads(project.call("eval", "run", "--steps=0", "--wait", "--json").stdout)
    in_the_run = project.lines("metrics")[0]["eval_reward"]
    assert report["checkpoints"][0]["reward"]["mean"] == pytest.approx(in_the_run, abs=1e-4)
    project.call("verify", "run")

"""Time limits, preemption and dead nodes, on real Slurm."""

import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from harness import DISPATCH_JOB, QUIET, wait_for
from mlflow import MlflowClient
from watching import dashboard_of, drawn_curves, missing_browser, only_run

from slurmrl.protocol.exchange.mailbox import seconds_left

# Even without grace, a tiny model is saved between TERM and KILL. A large one would not be.
SLOW_SAVES = """
import os, sys, time
if "slurmrl.trainers.main" in sys.orig_argv:
    from slurmrl.protocol.weights import manifest
    real = manifest.seal
    def seal(*arguments):
        time.sleep(600 if os.path.exists("slow") else 0)
        real(*arguments)
    manifest.seal = seal
"""
TIMEOUT = 12
# No config can make these two shorter than ten minutes. Starting must not count against them.
SHORT_WAITS = f"""
import os, sys
if "slurmrl.cluster.node.agent" in sys.orig_argv or "slurmrl.trainers.main" in sys.orig_argv:
    from slurmrl.config.schema import Cluster
    Cluster.patience_seconds = Cluster.start_timeout_seconds = property(
        lambda _: {TIMEOUT} if os.path.exists("short") else 600
    )
"""


class Gauntlet:
    """One run in the preemptible partition. Each fault strikes one step after a checkpoint."""

    def __init__(self, project, slurm, before_fault=lambda name, step: None):
        self.project, self.slurm, self.step = project, slurm, 1
        self.before_fault = before_fault

    def run(self, faults, *options):
        project, steps = self.project, 2 * len(faults) + 2
        options += ("cluster.partition=preemptible", "cluster.node_timeout_seconds=8")
        project.call(*project.add_gate(steps), "rollout.nodes=2", *options)
        project.allow(1)
        for name in faults:
            attempt = project.run.highest_attempt()
            self.before_fault(name, self.step)
            cost = getattr(self, name)()
            self.step += 2
            project.allow(self.step, after_attempt=attempt if cost != "nothing" else 0)
            redone = [r["step"] for r in project.steps() if r["attempt"] > attempt]
            expected = {"nothing": 0, "a restart": 2, "a step": 3}[cost]
            assert len(redone) == expected, f"{name} should cost {cost}\n{project.logs()}"
            print(f"{name}: cost {cost}", flush=True)
        project.allow(steps)
        project.wait_for("an empty queue", lambda: not self.slurm.jobs())
        assert project.status()["state"] == "completed"
        project.assert_each_prompt_trained_once(steps)
        assert project.processes() == []

    @property
    def job(self):
        return self.project.run.submission(1).job_ids()[-1]

    def wait_until_queued(self):
        state = f"squeue -h -j {self.job} -o %T"
        self.project.wait_for("a requeue", lambda: self.slurm.call(state) == "PENDING")

    def lose(self, index):
        hosts = self.slurm.call(f"squeue -h -j {self.job} -o %N")
        host = self.slurm.call(f"scontrol show hostnames {hosts}").split()[index]
        self.slurm.cut_power(host)
        return host

    def repair(self, host):
        self.slurm.call(f"scontrol update NodeName={host} State=RESUME")
        self.slurm.up()

    def time_limit(self):
        self.wait_until_queued()
        self.slurm.call(f"scontrol update JobId={self.job} TimeLimit=30")
        return "a restart"

    def warning_where_requeue_is_forbidden(self):
        job = self.job
        self.slurm.call(f"scontrol update JobId={job} Requeue=0")
        self.slurm.call(f"scancel -b -s USR1 {job}")
        self.project.wait_for("a new job", lambda: self.job != job)
        self.slurm.call(f"scontrol update JobId={self.job} TimeLimit=30")
        return "a restart"

    def preemption(self, grace=10):
        self.slurm.call(f"scontrol update PartitionName=preemptible GraceTime={grace}")
        self.slurm.call("sbatch -N4 --exclusive --wrap 'sleep 1'")
        self.wait_until_queued()
        self.slurm.call("scontrol update PartitionName=preemptible GraceTime=10")
        return "a restart"

    def preemption_without_grace(self):
        (self.project.folder / "slow").touch()
        self.preemption(grace=0)
        (self.project.folder / "slow").unlink()
        return "a step"

    def killed_worker(self):
        self.project.processes("rollout")[0].kill()
        return "nothing"

    def killed_rank(self):
        self.project.processes("trainers")[-1].kill()
        return "a step"

    def lost_rollout_node(self):
        self.repair(self.lose(-1))
        return "nothing"

    def lost_trainer_node(self):
        self.repair(self.lose(1))
        return "a step"

    def lost_batch_host(self):
        self.repair(self.lose(0))
        return "a step"


def test_a_run_finishes_unattended(project, slurm, require):
    """And the dashboard, open through a rollback, draws one unbroken curve."""
    require(missing_browser())

    def shown(name):
        return only_run(dashboard.address, "tiny")[1](name)

    def look(fault, step):
        nonlocal dashboard
        if fault == "lost_rollout_node":
            project.wait_for("all nodes", lambda: node_states(project) == ["ready"] * 3)
            status = project.status()
            hosts = slurm.call(f"squeue -h -j {status['job_id']} -o %N")
            hosts = slurm.call(f"scontrol show hostnames {hosts}").split()
            assert [node["host"] for node in status["nodes"]] == hosts
            assert status["seconds_left"] > 0
        elif fault == "lost_batch_host":
            project.wait_for("a silent node", lambda: node_states(project)[-1] == "silent")
            dashboard = stack.enter_context(dashboard_of(project, "run"))
            assert shown("live/reward")[-1][0] == step  # MLflow has the step that will be lost

    dashboard, faults = None, ["preemption", "warning_where_requeue_is_forbidden"]
    with ExitStack() as stack:
        Gauntlet(project, slurm, look).run([*faults, "lost_rollout_node", "lost_batch_host"])
        rewards = [[row["step"], pytest.approx(row["reward"])] for row in project.steps()]
        project.wait_for("the last sync", lambda: len(shown("reward")) >= len(rewards))
        link = dashboard.stdout.readline().split()[-1]
        curve, *others = drawn_curves(link, project.folder / "dashboard.png")
        run, _ = only_run(dashboard.address, "tiny")
        files = MlflowClient(dashboard.address).list_artifacts(run.info.run_id, "submission-1")
    assert curve["points"] == rewards and len(rewards) == 10
    assert others in ([], [curve])  # MLflow draws it once more, smoothed by 0
    (stroke,) = curve["strokes"]
    across = [float(x) for x in re.findall(r"[ML]([\d.]+),", stroke)]
    assert stroke.count("M") == 1 and len(across) > 1 and across == sorted(set(across))
    assert "submission-1/job.sbatch" in [file.path for file in files]


def node_states(project):
    return [node["state"] for node in project.status()["nodes"]]


@contextmanager
def mlflow_inside(slurm, trained):
    inside = slurm.folder / "bin/in-cluster"
    command = [inside, DISPATCH_JOB, "dashboard", trained.run.root]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | QUIET) as ui:
        try:
            yield inside, *ui.stdout.readline().split()[-1].split("/?token=")
        finally:
            ui.terminate()


@pytest.mark.full
def test_a_run_finishes_unattended_through_every_fault(project, slurm, trained, monkeypatch):
    project.inject(SLOW_SAVES)
    faults = [
        "time_limit",
        "preemption",
        "preemption_without_grace",
        "killed_worker",
        "killed_rank",
        "lost_rollout_node",
        "lost_batch_host",
        "lost_trainer_node",
        "warning_where_requeue_is_forbidden",
    ]
    with mlflow_inside(slurm, trained) as (inside, address, token):
        monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", token)
        tracking = [f"tracking.uri={address}", "tracking.experiment=faults"]
        Gauntlet(project, slurm).run(faults, "trainer.nodes=2", "cluster.time=2m", *tracking)
        program = f"""
import mlflow
client = mlflow.MlflowClient({address!r})
experiment = client.get_experiment_by_name("faults").experiment_id
(run,) = client.search_runs([experiment], run_view_type=mlflow.entities.ViewType.ALL)
points = client.get_metric_history(run.info.run_id, "reward")
print(run.info.status, sorted((point.step, point.value) for point in points))
"""
        seen = subprocess.check_output([inside, sys.executable, "-P", "-c", program], text=True)
    assert f"FINISHED {[(row['step'], row['reward']) for row in project.steps()]}" in seen
    assert "the job's time limit is near" in project.call("logs", "run").stdout


@pytest.mark.full
def test_a_job_that_meets_its_limit_without_warning_still_requeues(project, slurm):
    project.call(*project.add_gate(4), "cluster.time=1h", "cluster.sbatch.signal=null")
    project.allow(2)
    job = project.status()["job_id"]
    slurm.call(f"scontrol update JobId={job} TimeLimit=1")  # behind the trainer's back
    project.wait_for("a second attempt", lambda: project.run.highest_attempt() == 2)
    project.allow(4)
    project.wait_for("an empty queue", lambda: not slurm.jobs())
    assert "DUE TO TIME LIMIT" in project.call("logs", "run").stdout
    project.assert_each_prompt_trained_once(4)


def test_after_stop_or_scancel_nothing_requeues_but_resume_continues(project, slurm):
    def assert_stopped(saved):
        project.wait_for("an empty queue", lambda: not slurm.jobs())
        status = project.status()
        assert (status["state"], status["checkpoint_step"]) == ("stopped", saved)
        assert project.processes() == []

    project.call(*project.add_gate(6))
    project.allow(1)
    assert "still running" in project.call("resume", "run", expect=2).stderr
    project.call("stop", "run")
    assert_stopped(1)
    blocker = slurm.call("sbatch --parsable -N4 --exclusive --wrap 'sleep 600'")
    project.call("resume", "run")
    project.call("stop", "run")  # while it is in the queue
    slurm.call(f"scancel {blocker}")
    assert_stopped(1)
    project.call("resume", "run")
    project.allow(2)
    project.wait_for("a checkpoint", lambda: project.status()["checkpoint_step"] == 2)
    slurm.call(f"scancel {project.status()['job_id']}")
    assert_stopped(2)
    project.allow(6, wait=False)
    project.call("resume", "run", "--wait")
    project.assert_each_prompt_trained_once(6)


@pytest.mark.full
def test_a_job_that_is_suspended_beyond_every_timeout_goes_on_with_no_restart(project, slurm):
    """It is stopped in the middle of a reward's call, and Slurm has to move its end."""
    project.inject(SHORT_WAITS)
    timeouts = ["cluster.node_timeout_seconds", "cluster.hang_timeout_seconds"]
    options = [f"{key}={TIMEOUT}" for key in (*timeouts, "rewards.0.timeout_seconds")]
    arguments = project.add_gate(4)
    project.allow(2, wait=False)
    project.call(*arguments, *options, "rollout.nodes=1", "trainer.cpu_ranks=2", "cluster.time=1h")
    project.allow(2)
    (job,) = slurm.jobs()
    (scratch,) = {process.environ()["TMPDIR"] for process in project.processes("trainers")}
    left, began = seconds_left(Path(scratch)), time.monotonic()
    slurm.call(f"scontrol suspend {job}")
    processes = project.processes()
    project.wait_for("all to stop", lambda: all(p.status() == "stopped" for p in processes))
    (project.folder / "short").touch()
    time.sleep(TIMEOUT + 2)
    assert project.status()["reason"] == "the job is suspended"
    project.allow(3, wait=False)
    slurm.call(f"scontrol resume {job}")
    project.allow(3)
    assert all(process.is_running() for process in processes)
    used = left - seconds_left(Path(scratch))
    assert used < time.monotonic() - began - TIMEOUT

    project.allow(4)
    project.wait_for("an empty queue", lambda: not slurm.jobs())
    status = project.status()
    assert (status["state"], status["attempt"]) == ("completed", 1)
    assert all("cut off" in warning for warning in status["warnings"])  # as any tiny run's are
    assert {sample["reward"] is None for sample in project.lines("samples", "--json")} == {False}
    project.assert_each_prompt_trained_once(4)


def test_a_job_whose_agents_cannot_start_is_not_requeued_for_ever(project, slurm):
    project.inject(
        "import os\nif 'SLURM_PROCID' in os.environ: raise SystemExit('no Python on this node')\n"
    )
    project.call("config.yaml")
    project.wait_for("an empty queue", lambda: not slurm.jobs())
    status = project.status()
    assert status["state"] == "failed" and "no Python on this node" in status["error"]


@pytest.mark.full
def test_extra_nodes_supply_rollouts_through_preemption_and_the_trainers_requeue(project, slurm):
    def generated():
        logs = project.run.root.glob("attempts/*/logs/rollout-extra*")
        return sum(log.read_text().count("generated") for log in logs)

    def wait_for_extra_rollouts():
        before = generated()
        project.wait_for("rollouts from the extra node", lambda: generated() > before + 2)
        project.wait_for_steps(2)

    def restarts(job):
        return re.search(r"Restarts=(\d+)", slurm.call(f"scontrol show job {job}"))[1]

    project.call("config.yaml", "trainer.steps=9999", "cluster.cpus_per_gpu=32", "data.eval=null")
    refused = project.call("scale", "run", "--nodes", 1, "rollout.temperature=2", expect=2)
    assert "rollout.temperature must be the same" in refused.stderr
    project.call("scale", "run", "--nodes", 2, "cluster.partition=preemptible")
    project.call("scale", "run", "--nodes", 1)
    (extra,) = project.status()["extra_jobs"]
    wait_for_extra_rollouts()

    blocker = slurm.call("sbatch --parsable -N3 --exclusive --wrap 'sleep 600'")
    project.wait_for("the preemption", lambda: restarts(extra) == "1")
    project.wait_for_steps(2)
    slurm.call(f"scancel {blocker}")
    wait_for_extra_rollouts()
    assert project.status()["attempt"] == 1

    slurm.call(f"scancel -b -s USR1 {project.status()['job_id']}")
    project.wait_for_steps(2, after_attempt=1)
    wait_for_extra_rollouts()
    assert restarts(extra) == "1"

    project.call("stop", "run")
    project.wait_for("an empty queue", lambda: not slurm.jobs())
    project.assert_each_prompt_trained_once(project.status()["step"])
    assert project.processes() == []


@pytest.mark.full
def test_an_extra_node_ends_by_itself_when_the_trainer_stays_away(project, slurm):
    project.call(*project.add_gate(4))
    project.call("scale", "run", "--nodes", 1, "cluster.extra_idle_minutes=0.15")
    project.wait_for("the extra worker", lambda: len(project.processes("rollout")) == 2)
    slurm.call(f"scancel {project.status()['job_id']}")
    project.wait_for("an empty queue", lambda: not slurm.jobs())
    assert project.run.submission(1).extra(1).ending().error == "the trainer stayed away"


@pytest.fixture
def caching_mounts(project, slurm, require):
    """Each node sees the project's folder through a cache of its own, as on NFS."""
    require(None if shutil.which("bindfs") and os.path.exists("/dev/fuse") else "needs bindfs")
    options = "attr_timeout=3,entry_timeout=3,negative_timeout=3,auto_cache,ac_attr_timeout=3"
    nodes = [["nsenter", "-t", str(slurm.host_pid(f"node{n}")), "-m", "-p"] for n in (1, 2, 3, 4)]
    for node in nodes:
        subprocess.run([*node, "bindfs", "-o", options, project.folder, project.folder], check=True)
    yield
    for node in nodes:
        subprocess.run([*node, "umount", "--lazy", project.folder], check=True)


@pytest.mark.full
def test_a_run_completes_behind_caching_mounts(project, slurm, caching_mounts):
    options = ["trainer.nodes=2", "rollout.nodes=2", "trainer.steps=8"]
    project.call("config.yaml", *options)
    project.wait_for_steps(1)
    wait_for("the job", lambda: not slurm.jobs())
    assert (project.status()["state"], project.status()["attempt"]) == ("completed", 1)
    project.assert_each_prompt_trained_once(8)

"""Against a real MLflow server: the one that `dashboard` starts."""

import signal
import subprocess
from urllib.parse import urlsplit

import psutil
import pytest
from mlflow import MlflowClient

from slurmrl.protocol.run import Run
from slurmrl.tracking.log import Tail
from slurmrl.tracking.mlflow_sync import Mirror


@pytest.fixture(scope="module")
def dashboard(trained):
    with trained.start("dashboard", "run", "--port", "0", stdout=subprocess.PIPE) as command:
        try:
            command.address = command.stdout.readline().split()[-1]
            yield command
            servers = psutil.Process(command.pid).children(recursive=True)
        finally:
            command.send_signal(signal.SIGINT)
    assert command.returncode == 0
    assert all(server.status() == "zombie" for server in psutil.wait_procs(servers, 5)[1])


def only_run(address, experiment):
    client = MlflowClient(address)
    (run,) = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])

    def curve(name):
        return sorted((p.step, p.value) for p in client.get_metric_history(run.info.run_id, name))

    return run, curve


def logged(project, name):
    return [(row["step"], row[name]) for row in project.lines("metrics") if name in row]


@pytest.mark.slow
def test_the_dashboard_has_the_parameters_and_curves_once(trained, dashboard):
    Mirror(Run(trained.run.root), dashboard.address).sync("completed")  # a second sync adds nothing
    run, curve = only_run(dashboard.address, "tiny")
    assert (run.data.params["trainer.lr"], run.data.params["trainer.steps"]) == ("0.01", "12")
    assert run.info.status == "FINISHED"
    assert curve("reward") == logged(trained, "reward") and len(curve("reward")) == 12
    assert curve("eval_reward") == logged(trained, "eval_reward")


@pytest.mark.slow
def test_the_dashboard_listens_on_loopback_only(dashboard):
    servers = psutil.Process(dashboard.pid).children(recursive=True)
    listening = {c.laddr for p in servers for c in p.net_connections() if c.status == "LISTEN"}
    assert listening == {("127.0.0.1", urlsplit(dashboard.address).port)}


@pytest.mark.slow
def test_a_job_reports_to_a_server_through_a_crash_a_resume_and_a_rewind(project, dashboard):
    tracking = [f"tracking.uri={dashboard.address}", "tracking.experiment=direct"]
    options = ["trainer.steps=9999", "checkpoint.every_steps=9999", "rollout.max_staleness=0"]
    with project.start("config.yaml", *tracking, *options) as command:
        project.wait_for_steps(3)
        project.call("stop", "run", "--now")
    assert command.returncode == 0 and project.status()["checkpoint_step"] is None
    first, curve = only_run(dashboard.address, "direct")
    assert first.info.status == "KILLED"
    assert curve("reward") == [] and len(curve("live/reward")) >= 3

    project.call("resume", "run", "trainer.steps=4", "trainer.lr=0.001", "checkpoint.every_steps=2")
    run, curve = only_run(dashboard.address, "direct")
    assert (run.info.run_id, run.info.status) == (first.info.run_id, "FINISHED")
    assert (run.data.params["trainer.lr"], run.data.tags["resumed.trainer.lr"]) == ("0.01", "0.001")
    assert curve("reward") == logged(project, "reward") and len(curve("reward")) == 4

    (project.folder / "rewards.py").write_text("def vowels(completions): return [9, 8, 7, 6]")
    project.call("resume", "run", "--from-step", "2", "--refresh-code", "trainer.steps=3")
    assert project.status()["notes"] == [
        "rewound from step 4 to 2",
        "submission 3 refreshed the code",
    ]
    assert only_run(dashboard.address, "direct")[1]("reward") == [
        *logged(project, "reward")[:2],
        (3, 7.5),
    ]
    project.assert_each_prompt_trained_once(3)


def test_a_tail_waits_for_whole_lines(tmp_path):
    path = tmp_path / "log"
    tail = Tail(path)
    assert list(tail.records()) == []
    path.write_bytes(b'{"a": 1}\n\0\0\0\0: 2}\n')
    assert list(tail.records()) == [{"a": 1}]
    path.write_bytes(b'{"a": 1}\n{"a": 2}\n{"a"')
    assert list(tail.records()) == [{"a": 2}]

"""Against a real MLflow server: the one that `dashboard` starts."""

import base64
import getpass
import json
import shutil
import socket
from urllib.parse import urlsplit

import httpx
import psutil
import pytest
from harness import Project
from mlflow import MlflowClient
from watching import Gateway, dashboard_of, only_run

from slurmrl.api.submit import submit
from slurmrl.config import profiles
from slurmrl.config.load import load_config
from slurmrl.config.schema import Config
from slurmrl.config.secrets import hide_in_script, known_secrets
from slurmrl.protocol.run.directory import Run
from slurmrl.tracking.log import Tail
from slurmrl.tracking.mlflow.sync import Mirror

SECRETS = {"HF_TOKEN": "hf_" + "k" * 20, "MLFLOW_TRACKING_PASSWORD": "correct-horse"}


@pytest.fixture(scope="module")
def dashboard(trained):
    """In a shell that is set up for a site's proxy and another server, which must not matter."""
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{refusing.getsockname()[1]}"
        shell = {"http_proxy": proxy, "no_proxy": "", "MLFLOW_STATIC_PREFIX": "/site"}
        with dashboard_of(Project(trained.folder, env=shell), "run") as command:
            yield command


def artifact(address, run, name, folder):
    with open(MlflowClient(address).download_artifacts(run.info.run_id, name, folder)) as file:
        return file.read()


def logged(project, name):
    return [(row["step"], row[name]) for row in project.lines("metrics") if name in row]


def test_the_dashboard_has_the_parameters_and_curves_once(trained, dashboard):
    Mirror(Run(trained.run.root), dashboard.address).sync("completed")  # a second sync adds nothing
    run, curve = only_run(dashboard.address, "tiny")
    assert (run.data.params["trainer.lr"], run.data.params["trainer.steps"]) == ("0.01", "12")
    assert run.info.status == "FINISHED"
    assert curve("reward") == logged(trained, "reward") and len(curve("reward")) == 12
    assert curve("eval_reward") == logged(trained, "eval_reward")


def test_the_dashboard_listens_on_loopback_only(dashboard):
    servers = psutil.Process(dashboard.pid).children(recursive=True)
    listening = {c.laddr for p in servers for c in p.net_connections() if c.status == "LISTEN"}
    assert listening == {("127.0.0.1", urlsplit(dashboard.address).port)}


def test_the_dashboard_answers_only_to_its_token(dashboard):
    origin = f"http://127.0.0.1:{urlsplit(dashboard.address).port}"
    search = "/ajax-api/2.0/mlflow/experiments/search?max_results=9"
    with httpx.Client(base_url=origin, trust_env=False) as browser:
        for path in ("/", search, "/?token=wrong", "/?token=", "/?token=é", "/get-artifact"):
            assert browser.get(path).status_code == 403
        assert browser.get(search, auth=("slurmrl", "wrong")).status_code == 403
        created = browser.post("/api/2.0/mlflow/experiments/create", json={"name": "theirs"})
        assert created.status_code == 403
        first = browser.get(dashboard.page, follow_redirects=True)
        assert (first.status_code, first.url.query) == (200, b"")
        assert "tiny" in (listed := browser.get(search).text) and "theirs" not in listed
    servers = psutil.Process(dashboard.pid).children(recursive=True)
    assert len(dashboard.token) >= 32
    assert not any(dashboard.token in word for each in servers for word in each.cmdline())


def test_a_sites_server_gets_curves_but_no_text(trained, dashboard, project, tmp_path, monkeypatch):
    monkeypatch.setattr(profiles, "_SITE", tmp_path / "site.yaml")
    with Gateway(dashboard.address, None) as server:
        profiles._SITE.write_text(f"tracking: {{uri: '{server.address}', experiment: site}}")
        words = ["data.system_prompt=my own words"]
        run, _ = submit(load_config(project.folder / "config.yaml", words, [profiles._SITE]))
        shutil.copytree(trained.run.root / "attempts", run.root / "attempts", dirs_exist_ok=True)
        Mirror(run, server.address).sync("completed")
    shown, curve = only_run(dashboard.address, "site")
    assert curve("reward") == logged(trained, "reward")
    assert shown.data.params["trainer.lr"] == "0.01"
    assert MlflowClient(dashboard.address).list_artifacts(shown.info.run_id) == []
    sent = "\n".join(server.passed)
    assert "say " not in sent and "my own words" not in sent


def test_the_dashboard_has_the_config_and_a_table_of_samples(trained, dashboard, tmp_path):
    run, _ = only_run(dashboard.address, "tiny")
    config = artifact(dashboard.address, run, "submission-1/config.yaml", tmp_path)
    assert config == (trained.run.root / "config.yaml").read_text()
    table = json.loads(artifact(dashboard.address, run, "samples.json", tmp_path))
    kept = [[s[name] for name in table["columns"]] for s in trained.lines("samples", "--json")]
    assert table["data"] == [sample for index, sample in enumerate(kept) if index % 16 < 8]


def test_the_dashboard_prints_its_tunnel_and_refuses_bad_input(trained, dashboard):
    port = urlsplit(dashboard.address).port
    assert f"ssh -N -L {port}:127.0.0.1:{port} {getpass.getuser()}@" in dashboard.tunnel
    assert "is taken" in trained.call("dashboard", "run", "--port", port, expect=2).stderr
    assert "no tracking.uri" in trained.call("dashboard", "run", "--push", expect=2).stderr


@pytest.fixture
def gateway(dashboard, project):
    """A server that wants a password, and a user whose data holds both secrets."""
    project.env |= {**SECRETS, "MLFLOW_TRACKING_USERNAME": "ada"}
    rows = [json.dumps({"prompt": f"{n} {' '.join(SECRETS.values())}"}) for n in range(50)]
    (project.folder / "train.jsonl").write_text("\n".join(rows))
    login = base64.b64encode(f"ada:{SECRETS['MLFLOW_TRACKING_PASSWORD']}".encode()).decode()
    with Gateway(dashboard.address, f"Basic {login}") as server:
        yield server


def test_a_job_reports_to_a_server_through_an_outage_a_resume_and_a_rewind(
    project, dashboard, gateway
):
    tracking = [f"tracking.uri={gateway.address}", "tracking.experiment=direct"]
    options = ["trainer.steps=9999", "checkpoint.every_steps=9999", "rollout.max_staleness=0"]
    gateway.is_open.clear()
    with project.start("config.yaml", *tracking, *options) as command:
        project.wait_for("a request that hangs", lambda: gateway.held)
        project.wait_for_steps(3)
        assert gateway.passed == []
        gateway.is_open.set()
        project.call("stop", "run", "--now")
    assert command.returncode == 0 and project.status()["checkpoint_step"] is None
    assert "MLflow has caught up" in project.call("logs", "run", "--role", "job").stdout
    first, curve = only_run(dashboard.address, "direct")
    assert first.info.status == "KILLED"
    assert curve("reward") == [] and curve("live/reward") == logged(project, "reward")

    project.call("resume", "run", "trainer.steps=4", "trainer.lr=0.001", "checkpoint.every_steps=2")
    run, curve = only_run(dashboard.address, "direct")
    assert (run.info.run_id, run.info.status) == (first.info.run_id, "FINISHED")
    assert (run.data.params["trainer.lr"], run.data.tags["resumed.trainer.lr"]) == ("0.01", "0.001")
    assert curve("reward") == logged(project, "reward") and len(curve("reward")) == 4

    other = "def vowels(completions): return [9, 8, 7, 6][: len(completions)]"
    (project.folder / "rewards.py").write_text(other)
    gateway.authorization, right = "another password", gateway.authorization
    project.call("resume", "run", "--from-step", "2", "--refresh-code", "trainer.steps=3")
    assert project.status()["notes"] == [
        "rewound from step 4 to 2",
        "submission 3 refreshed the code",
    ]
    assert "401" in project.call("dashboard", "run", "--push", expect=1).stderr
    gateway.authorization = right
    assert "is up to date" in project.call("dashboard", "run", "--push").stdout
    assert only_run(dashboard.address, "direct")[1]("reward") == [
        *logged(project, "reward")[:2],
        (3, 7.5),
    ]
    project.assert_each_prompt_trained_once(3)

    sent, logs = "\n".join(gateway.passed), project.call("logs", "run").stdout
    assert "[hidden] [hidden]" in sent and "submission-3/config.yaml" in sent
    assert [name for name, secret in SECRETS.items() if secret in sent + logs] == []


def test_a_script_loses_its_secrets_on_the_way_to_mlflow(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", SECRETS["HF_TOKEN"])
    script = f"login {SECRETS['HF_TOKEN']}\nexport A=1 WANDB_API_KEY='a b'; MAX_TOKENS=5\n"
    expected = "login [hidden]\nexport A=1 WANDB_API_KEY=[hidden]; MAX_TOKENS=5\n"
    assert hide_in_script(script, known_secrets(Config())) == expected


def test_a_tail_waits_for_whole_lines(tmp_path):
    path = tmp_path / "log"
    tail = Tail(path)
    assert list(tail.records()) == []
    path.write_bytes(b'{"a": 1}\n\0\0\0\0: 2}\n')
    assert list(tail.records()) == [{"a": 1}]
    path.write_bytes(b'{"a": 1}\n{"a": 2}\n{"a"')
    assert list(tail.records()) == [{"a": 2}]

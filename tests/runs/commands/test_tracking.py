"""Against a real MLflow server: the one that `dashboard` starts."""

import base64
import getpass
import json
import shutil
import socket
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import psutil
import pytest
from harness import Project
from mlflow import MlflowClient
from watching import Gateway, dashboard_of, only_run

from slurmrl.api.dashboard import push
from slurmrl.api.new_run import submit
from slurmrl.config import profiles
from slurmrl.config.errors import Fatal
from slurmrl.config.load import dump_config, load_config
from slurmrl.config.schema import Config
from slurmrl.config.secrets import hide_in_script, known_secrets
from slurmrl.protocol.run.directory import Run
from slurmrl.tracking import log
from slurmrl.tracking.log import append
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


@pytest.fixture
def copy(trained, tmp_path):
    """Makes a copy of the finished run, whose experiment has the name of the test's folder."""

    def make(name="copy", values=None):
        run = Run(shutil.copytree(trained.run.root, tmp_path / name, symlinks=True))
        values = {"tracking.experiment": tmp_path.name, **(values or {})}
        config = dump_config(run.submission(1).config.with_values(values))
        run.submission(1).config_path.write_text(config)
        return run

    return make


def add_step(run, step, **fields):
    append(run.attempt(1).metrics, [{"step": step, "attempt": 1, "time": 2e9, "loss": 1, **fields}])


def rewards_of(mirror, address, name="reward"):
    points = MlflowClient(address).get_metric_history(mirror.ids[1], name)
    return sorted((point.step, point.value) for point in points)


def store_of(dashboard):
    return Path(psutil.Process(dashboard.pid).children()[0].cwd(), "mlflow.db")


def test_any_name_and_value_arrives(trained, dashboard, copy):
    names = ["https://hub.example/set?v=1", "a*b", "a?b", "a_b", "../up", "end/", "\ud83d", "😀"]
    names += ["x" * 300 + "1", "x" * 300 + "2"]
    scales = {"*.mlp.*": 2.0, "?.mlp.?": 3.0, **{f"layer{n}": 1.0 for n in range(250)}}
    run = copy(values={"trainer.lr_scales": scales, "data.system_prompt": "\0" + "é" * 9000})
    rows = [json.loads(line) for line in run.attempt(1).metrics.read_text().splitlines()]
    rows[3] |= {f"reward_on/{name}": 1000 + place for place, name in enumerate(names)}
    rows[3] |= {"huge": 1e308, "past": 10**400, "nan": float("nan"), "inf": float("inf")}
    run.attempt(1).metrics.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    (mirror := Mirror(run, dashboard.address)).sync("completed")
    data = MlflowClient(dashboard.address).get_run(mirror.ids[1]).data
    on_sources = {name: value for name, value in data.metrics.items() if "reward_on/" in name}
    assert sorted(on_sources.values()) == [1000 + place for place in range(len(names))]
    assert on_sources["reward_on/a_b"] == 1003 and data.metrics["huge"] == 1e308
    assert sorted(value for key, value in data.params.items() if ".mlp." in key) == ["2.0", "3.0"]
    assert sum("lr_scales" in key for key in data.params) == 252
    assert data.params["data.system_prompt"].endswith("é [cut from 9,004 characters]")
    assert rewards_of(mirror, dashboard.address) == logged(trained, "reward")


def test_what_a_server_refuses_is_named_and_blocks_nothing(dashboard, copy, monkeypatch, caplog):
    """Without `legal_name`, the real server plays one whose rules are stricter than we know."""
    monkeypatch.setattr("slurmrl.tracking.mlflow.curves.legal_name", str)
    text = (run := copy()).attempt(1).metrics.read_text()
    run.attempt(1).metrics.write_text(text.replace('"grad_norm"', '"grad*norm"'))
    (mirror := Mirror(run, dashboard.address)).sync("completed")
    assert caplog.text.count("MLflow refuses grad*norm") == 1
    assert len(rewards_of(mirror, dashboard.address, "lr")) == 12


def test_a_parameter_that_reads_differently_blocks_nothing(dashboard, copy, monkeypatch):
    run = copy(values={"data.system_prompt": SECRETS["HF_TOKEN"][:12]})
    Mirror(run, dashboard.address).sync("running")
    monkeypatch.setenv("HF_TOKEN", SECRETS["HF_TOKEN"][:12])  # which this sync would hide
    (mirror := Mirror(run, dashboard.address)).sync("completed")
    assert MlflowClient(dashboard.address).get_run(mirror.ids[1]).info.status == "FINISHED"


def test_what_is_deleted_or_lost_on_the_server_is_sent_again(trained, dashboard, copy, caplog):
    client, mirror = MlflowClient(dashboard.address), Mirror(run := copy(), dashboard.address)

    def change_store(*statements):
        with closing(sqlite3.connect(store_of(dashboard), timeout=60)) as store, store:
            for statement in statements:
                store.execute(f"{statement} run_uuid = ?", [mirror.ids[1]])

    mirror.sync("completed")
    for lose in (
        lambda: client.delete_run(mirror.ids[1]),
        lambda: change_store("DELETE FROM runs WHERE"),  # as `mlflow gc` does
        lambda: change_store(  # as an older backup has it
            "DELETE FROM metrics WHERE step > 6 AND",
            "UPDATE tags SET value = '9' WHERE key = 'slurmrl.points' AND",
        ),
        lambda: client.delete_experiment(mirror.ids[0]),
    ):
        lose()
        mirror.sync("completed")
        assert client.get_run(mirror.ids[1]).info.lifecycle_stage == "active"
        assert rewards_of(mirror, dashboard.address) == logged(trained, "reward")
    name = f"{run.root.parent.name}-2"
    assert only_run(dashboard.address, name)[0].info.status == "FINISHED" and name in caplog.text


def test_two_syncs_at_once_make_one_run(trained, dashboard, copy, monkeypatch):
    run, both, create = copy(), threading.Barrier(2, timeout=60), MlflowClient.create_run

    def create_together(*arguments):
        both.wait()
        return create(*arguments)

    monkeypatch.setattr(MlflowClient, "create_run", create_together)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: Mirror(run, dashboard.address).sync("completed"), range(2)))
    _, curve = only_run(dashboard.address, run.root.parent.name)
    assert curve("reward") == logged(trained, "reward")


def test_a_copy_gets_a_run_of_its_own_and_a_moved_run_keeps_its(dashboard, copy, tmp_path):
    original, twin = (Mirror(copy(name), dashboard.address) for name in ("original", "twin"))
    add_step(Run(tmp_path / "twin"), 13)
    original.sync("completed")
    twin.sync("completed")
    moved = Mirror(Run((tmp_path / "original").rename(tmp_path / "moved")), dashboard.address)
    moved.sync("completed")
    assert moved.ids == original.ids != twin.ids
    assert [len(rewards_of(m, dashboard.address, "live/loss")) for m in (moved, twin)] == [12, 13]


def test_a_sync_reads_each_line_once_and_gets_past_damage(dashboard, copy, monkeypatch, caplog):
    path, parsed = (run := copy()).attempt(1).metrics, []
    whole = path.read_bytes()
    start = whole.index(b'{"step": 7,')
    path.write_bytes(whole[: start + 9] + bytes(99) + whole[start + 108 :] + b'[]\n{"step": 1\n')
    shutil.rmtree(run.data)  # which only the table of samples needs
    with pytest.raises(Exception, match="data"):
        (mirror := Mirror(run, dashboard.address)).sync("running")
    assert f"{path} has a damaged line" in caplog.text
    assert len(rewards_of(mirror, dashboard.address)) == 11

    shutil.copytree(copy("spare").data, run.data)
    mirror.sync("running")
    add_step(run, 13)
    parse = log._parse
    monkeypatch.setattr(log, "_parse", lambda *line: parsed.append(line) or parse(*line))
    mirror.sync("running")
    assert len(parsed) == 1 and rewards_of(mirror, dashboard.address, "live/loss")[-1] == (13, 1)

    with path.open("r+b") as file:  # as NFS fills in what it had shown as NULs
        file.write(whole)
    mirror.sync("completed")
    assert len(rewards_of(mirror, dashboard.address)) == 12


def test_one_bad_run_does_not_hold_up_a_push(dashboard, copy):
    with Gateway(dashboard.address, None) as server:
        runs = [copy(name, {"tracking.uri": server.address}) for name in ("bad", "good")]
        runs.insert(0, copy("odd", {"tracking.uri": "unknown://scheme"}))
        shutil.rmtree(runs[1].root / "submissions")
        pushing = push(runs)
        assert next(pushing)[0] is runs[2]
        with pytest.raises(Fatal, match=r"(?s)cannot sync \S+/bad.*cannot sync \S+/odd"):
            next(pushing)


@pytest.mark.full
def test_the_dashboard_builds_a_lost_store_again(trained):
    with dashboard_of(trained, "run") as command:
        command.stdout.readline()  # the link to the chart
        store_of(command).write_bytes(b"damaged" * 9999)
        origin, _, token = command.stdout.readline().split()[-1].partition("/?token=")
        assert command.page.startswith(f"{origin}/")
        _, curve = only_run(origin.replace("//", f"//anyone:{token}@"), "tiny")
        assert curve("reward") == logged(trained, "reward")

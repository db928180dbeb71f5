"""Secrets stay out of what is saved, and away from code that the model steers."""

import json
from pathlib import Path

import pytest
from harness import abandon, wait_for

from slurmrl.api.new_run import dry_run, submit
from slurmrl.api.resume import resume
from slurmrl.config.errors import BadInput
from slurmrl.config.load import dump_config, load_config, load_saved
from slurmrl.config.schema import Reward
from slurmrl.episodes.host import EpisodeHost

SHELL = {
    "JUDGE_KEY": "made-up-judge-key-1",
    "HF_TOKEN": "made-up-hub-token-2",
    "PGPASSWORD": "postgres",
    "SEARCH_KEY": "short",
    "DATABASE": "postgresql://me:made-up@127.0.0.1/db",
    "ODD_NAME": "made-up-and-named-by-a-reward",
    "ANSWER_KEY": "solution",
    "NCCL_IB_PKEY": "0x8001",
}
AGENT = """\
import json, os, subprocess

def agent(row):
    printed = subprocess.check_output("env", text=True).splitlines()
    with open("agent.json", "w") as file:
        json.dump([line.partition("=")[0] for line in printed], file)
    raise RuntimeError(open("notes").read())
"""
SCORER = """\
import os
KEY = os.environ["JUDGE_KEY"]

def score(conversation, row):
    return float(KEY == os.environ["JUDGE_KEY"])
"""


@pytest.fixture
def load(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    return lambda *overrides: load_config(Path("config.yaml"), overrides)


@pytest.mark.parametrize(
    "override",
    [
        "cluster.env.JUDGE_KEY=abc",
        "cluster.env.HF_TOKEN=x",
        "cluster.env.SLACK_TOKEN=abc",
        "cluster.env.AWS_SECRET_ACCESS_KEY=/Made/Up",
        "cluster.env.JUDGE_KEY_2=123",
        "cluster.env.TOGETHER_KEY=9f8e7d6c5b4a",
        "cluster.env.PGPASSWORD=abc",
        "cluster.env.MYSQL_PWD=Tr0ub4dor",
        "cluster.env.GITLAB_PAT=glpat-12345678",
        "cluster.env.AZURE_CREDENTIALS=abc",
        "cluster.env.LLM=sk-" + "a1" * 12,
        "cluster.env.https_proxy=http://me:abc@127.0.0.1:1",
        "cluster.setup=export JUDGE_KEY='abc'",
        "cluster.sbatch.export=ALL,JUDGE_KEY=abc",
        "rewards.0.args.api_key=abc",
        "rewards.0.args.token=abc",
        "rewards.0.args.judge_key=9f8e7d6c5b4a",
        "rewards.0.args.clients=[{apiKey: abc}]",
        "rewards.0.args.headers={X-Api-Key: abc}",
        "rewards.0.args.url=http://me:abc@127.0.0.1",
        "environment={fn: rewards.py:A, args: {api_key: k}}",
        "environment.command=[agent, --api-key=abc]",
    ],
)
def test_a_secret_in_the_config_is_refused(load, override):
    with pytest.raises(BadInput, match="Export it in your shell"):
        dry_run(load(override))


def test_so_is_one_in_a_template_or_under_the_name_that_a_reward_gives(load, monkeypatch):
    Path("my.j2").write_text(
        '{% extends "job.sbatch.j2" %}{% block prologue %}export JUDGE_KEY=abc{% endblock %}'
    )
    with pytest.raises(BadInput, match=r"my\.j2 holds the value of JUDGE_KEY"):
        dry_run(load("cluster.backend=slurm", "cluster.template=my.j2"))
    remote = "rewards=[{fn: remote, args: {url: 'http://127.0.0.1:1', api_key_env: ODD}}]"
    with pytest.raises(BadInput, match=r"cluster\.env\.ODD looks like a secret"):
        dry_run(load(remote, "cluster.env.ODD=abc"))
    monkeypatch.setenv("JUDGE_KEY", SHELL["JUDGE_KEY"])
    with pytest.raises(BadInput, match="holds the value of JUDGE_KEY"):
        dry_run(load("cluster.env.INNOCENT=${oc.env:JUDGE_KEY}"))


def test_sound_names_are_not_refused(load, monkeypatch):
    monkeypatch.setenv("TASK_KEY", "training")
    variables = """
        NCCL_IB_PKEY=0x8001 ANSWER_KEY=solution CACHE_KEY=v2-2026-01 TASK_KEY=training
        METRIC_KEY=top1_score KEY_COLUMN=Row-Id-2 MAX_TOKENS=512 TOKEN_LIMIT=8192 EOS_TOKEN=</s>
        TOKENIZERS_PARALLELISM=false HF_HUB_DISABLE_IMPLICIT_TOKEN=1 MONKEY=Patch-2026
        JUDGE_KEY_FILE=keys/judge-1 SSH_KEY=/home/me/.ssh/id_ed25519 OPENAI_API_KEY=EMPTY
        GOOGLE_APPLICATION_CREDENTIALS=/etc/lab.json REPO=ssh://git@host/x SSH_AUTH_SOCK=/run/a
    """
    arguments = """
        eos_token=abc api_key_env=JUDGE_KEY answer_key=Final-Answer-2 key=pass@1 yes_token=Yes
        think_token=<|think|> label_key=GroundTruth first_pass=strict secret_word=apple
        judge_key=verdict metric_key=gsm8k_math500_f1score credentials=service.json
    """
    config = load(
        *(f"cluster.env.{each}" for each in variables.split()),
        *(f"rewards.0.args.{each}" for each in arguments.split()),
        'cluster.setup=export JUDGE_KEY="$(cat ~/key)" PIP_INDEX_URL=https://$U:$P@host',
        "cluster.backend=slurm",
    )
    assert "export ANSWER_KEY=solution" in dry_run(config)


def test_a_run_that_saved_a_secret_before_still_resumes(load):
    run, first = submit(load("cluster.env.OLD=abc"))
    abandon(first)
    first.config_path.write_text(first.config_path.read_text().replace("OLD:", "JUDGE_KEY:"))
    with pytest.raises(BadInput, match="looks like a secret"):
        resume(run, ["cluster.env.JUDGE_KEY=new"])
    assert resume(run, []).config.cluster.env["JUDGE_KEY"] == "abc"


def test_a_run_that_began_with_all_secrets_keeps_them(load):
    saved = dump_config(load("environment.agent=rewards.py:vowels"))
    for text, expected in ((saved, []), (saved.replace("  secrets: []\n", ""), ["*"])):
        Path("saved.yaml").write_text(text)
        assert load_saved(Path("saved.yaml")).environment.secrets == expected


def play(config):
    """How one episode ends."""
    host = EpisodeHost(config)
    try:
        host.start({"seed": 0, "row": {}, "max_turns": 1})
        return wait_for("its end", lambda: host.poll(0.1), 30)[0][1]["end"]
    finally:
        host.close()


@pytest.mark.parametrize(
    ("named", "given"),
    [([], []), (["environment.secrets=[SEARCH_KEY, PG*]"], ["SEARCH_KEY", "PGPASSWORD"])],
)
def test_an_agent_gets_only_the_secrets_that_are_named(load, monkeypatch, named, given):
    for name, value in SHELL.items():
        monkeypatch.setenv(name, value)
    Path("agent.py").write_text(AGENT)
    Path("scorer.py").write_text(SCORER)
    Path("notes").write_text(f"postgres has {SHELL['HF_TOKEN']}")
    config = load("environment={agent: agent.py:agent, scorer: scorer.py:score}", *named)
    config = config.with_values({"rewards": [Reward("remote", args={"api_key_env": "ODD_NAME"})]})
    end = play(config)
    seen = set(json.loads(Path("agent.json").read_text()))
    assert seen & SHELL.keys() == {"ANSWER_KEY", "NCCL_IB_PKEY", *given}
    assert {"PATH", "OMP_NUM_THREADS"} < seen
    assert end["error"].endswith("postgres has [hidden]")


def test_a_scorer_and_a_reward_keep_their_keys(load, monkeypatch, scorer):
    from slurmrl.episodes.fork_server import _load_scorer

    Path("scorer.py").write_text(SCORER + "def reward(completions): return [len(KEY)]")
    monkeypatch.setenv("JUDGE_KEY", "abc")
    assert scorer(Reward(f"{Path.cwd()}/scorer.py:reward"))("text").totals == [3]
    monkeypatch.delenv("JUDGE_KEY")
    assert _load_scorer(f"{Path.cwd()}/scorer.py:score", {"JUDGE_KEY": "abc"})([], {}) == 1

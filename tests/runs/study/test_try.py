"""`try`: what it shows, the debugger, and a model behind a URL."""

import json
import os
import pty
import signal
import subprocess

import psutil
import pytest
import tiny_chat
from harness import DISPATCH_JOB, wait_for
from servers import Server

from slurmrl.api.study.trial import ModelUrl, try_config
from slurmrl.config.errors import BadInput, Fatal
from slurmrl.config.load import load_config

CODE = """\
import os, subprocess, time

def locker(number: int):
    if os.environ.get("STOP_IN") == "tool":
        breakpoint()
    if os.environ.get("STOP_IN") == "sleep":
        print("asleep", flush=True)
        time.sleep(600)
    return "hat"

def scored(completions, **columns):
    points = 0.25
    if os.environ.get("STOP_IN") == "reward":
        breakpoint()
    return [points] * len(completions)

def broken(completions, **columns):
    return [1 / 0]

class Slow:
    def step(self, reply):
        child = subprocess.Popen(["sleep", "600"])
        time.sleep(0.3)
        return "", child.pid if "JUDGE_KEY" not in os.environ else 0, True

def inner_try():
    "An agent whose work is another `try`, for which the episode's chat server is the URL."
    url = ["--url", os.environ["OPENAI_BASE_URL"], "--api-key-env", "OPENAI_API_KEY"]
    command = [os.environ["COMMAND"], "try", "tools.yaml", "model.path=tokenizer", "--samples=1"]
    with open("inner.txt", "w") as out:
        return float(subprocess.run([*command, *url], stdout=out).returncode == 0)
"""
CONFIG = """\
model: {path: model}
data: {train: question.jsonl}
environment: {tools: ["code.py:locker"]}
rewards: [exact, {fn: "code.py:scored", timeout_seconds: 1}]
rollout: {max_new_tokens: 12, temperature: 0.01}
"""
PLAIN = "environment.tools=[]"


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    return tiny_chat.make_caller(tmp_path_factory.mktemp("caller"))


@pytest.fixture
def user(project, caller, monkeypatch):
    folder = project.folder
    (folder / "model").symlink_to(caller)
    (folder / "tokenizer").mkdir()
    for path in caller.iterdir():
        if path.suffix != ".safetensors":
            (folder / "tokenizer" / path.name).symlink_to(path)
    (folder / "code.py").write_text(CODE)
    (folder / "tools.yaml").write_text(CONFIG)
    row = {"prompt": tiny_chat.QUESTION, "answer": "hat"}
    (folder / "question.jsonl").write_text(json.dumps(row))
    monkeypatch.chdir(folder)
    return project


class Notes(list):
    """A watcher that keeps all that it is told."""

    def __getattr__(self, name):
        return lambda *arguments: self.append((name, *arguments))


def tried(user, *overrides, file="tools.yaml", **options):
    config = load_config(user.folder / file, overrides)
    return try_config(config, options.pop("notes", Notes()), **{"samples": 1} | options)


def replying(*messages, finish="stop"):
    """A server with replies that no tiny model would give."""
    left = list(messages)

    def answer(request):
        if request.command == "GET":
            return 200, {"data": [{"id": "served"}]}
        return 200, {"choices": [{"message": left.pop(0), "finish_reason": finish}]}

    return Server(answer)


def test_it_shows_the_samples_that_a_run_trains_on(project, trained):
    group = trained.lines("samples", "--json", "--step=1")[:4]
    (project.folder / "train.jsonl").write_text(json.dumps({"prompt": group[0]["prompt"]}))
    before = set(project.folder.iterdir())
    (result,) = tried(project, file="config.yaml", samples=4)
    assert {path.name for path in set(project.folder.iterdir()) - before} <= {"__pycache__"}
    shown, expected = (
        [(each["completion"], each["reward"]) for each in samples]
        for samples in (result["samples"], group)
    )
    assert shown == expected and len(set(shown)) == 4


def test_it_reads_only_the_rows_that_it_shows(user):
    rows = [{"prompt": "x" * 2000}, *({"prompt": f"say {n}"} for n in range(300))]
    (user.folder / "many.jsonl").write_text("\n".join([*map(json.dumps, rows), "{broken"]))
    settings = ["data.train=many.jsonl", "data.overlong=drop", "rewards=[length]", PLAIN]
    assert [result["row"] for result in tried(user, *settings, prompts=2)] == [1, 2]


def test_each_turn_and_reward_is_printed_and_an_error_has_the_users_line(user):
    rewards = "rewards=[exact, {fn: 'code.py:broken', on_failure: -2}]"
    done = user.call("try", "tools.yaml", rewards, expect=1)
    first, second = done.stdout.split("--- sample 2 reads the same prompt")
    assert tiny_chat.QUESTION in first and "Look" not in second
    for text in (first, second):
        assert f"{tiny_chat.OPENING}7{tiny_chat.CLOSING}</s>" in text
        assert "hat" in text.split("reads on")[1].split("writes")[0]
    assert "sample 2: -1 (exact 1, broken -2, turns 0)" in second
    assert 'code.py", line 18, in broken' in done.stderr and "slurmrl/" not in done.stderr
    assert done.stderr.count("ZeroDivisionError") == 1


@pytest.mark.parametrize(
    ("place", "name", "value"), [("tool", "number", 7), ("reward", "points", 0.25)]
)
def test_pdb_stops_in_the_users_code_for_longer_than_its_time_limit(user, place, name, value):
    ours, theirs = pty.openpty()
    user.env["STOP_IN"], seen = place, bytearray()

    def read_until(text, count=1):
        while seen.count(text.encode()) < count:
            seen.extend(os.read(ours, 4096))

    command = ["try", "tools.yaml", "--samples=1", "environment.step_timeout_seconds=1"]
    with user.start(*command, stdin=theirs, stdout=theirs, stderr=theirs):
        os.close(theirs)
        read_until("(Pdb) ")
        assert b"sample 1 writes" in seen
        os.write(ours, f"import time; time.sleep(1.2); print('it is', {name})\n".encode())
        read_until(f"it is {value}")
        os.write(ours, b"continue\n")
        read_until("samples have a reward")
    os.close(ours)
    assert b"sample 1: 1.25 (exact 1, scored 0.25" in seen and b"would have ended it" in seen


def test_quitting_the_debugger_ends_the_command(user):
    user.env["STOP_IN"], pipes = (
        "tool",
        dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
    )
    with user.start("try", "tools.yaml", **pipes) as command:
        out, err = command.communicate("quit\n")
    assert (command.returncode, out.count("(Pdb)")) == (130, 1) and "Traceback" not in err


def test_one_ctrl_c_ends_a_tool_that_hangs(user):
    user.env["STOP_IN"] = "sleep"
    with user.start("try", "tools.yaml", stdout=subprocess.PIPE) as command:
        assert "asleep\n" in iter(command.stdout.readline, "")
        command.send_signal(signal.SIGINT)
    assert command.returncode == 130


def test_an_episode_gets_no_secret_and_leaves_no_process(user, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "sk-" + "a1" * 12)
    (result,) = tried(user, "environment={fn: 'code.py:Slow', tools: [], timeout_seconds: 0.1}")
    (pid,) = result["samples"][0]["turn_rewards"][:1]
    assert pid > 1 and "JUDGE_KEY" in os.environ
    assert "environment.timeout_seconds=0.1" in result["warnings"][0] and not result["errors"]
    wait_for("its end", lambda: psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE)


def test_a_real_chat_server_plays_the_episode_without_local_weights(user):
    user.env["COMMAND"] = DISPATCH_JOB
    agent = "environment={agent: 'code.py:inner_try', tools: []}"
    outer = user.call("try", "tools.yaml", agent, "--samples=1").stdout
    assert "environment 1" in outer and outer.count("writes") == 2
    inner = (user.folder / "inner.txt").read_text()
    assert f"{tiny_chat.OPENING}7" in inner and "sample 1: 1.25 (exact 1" in inner


def test_a_server_gets_the_conversation_and_its_reply_is_held_to_the_limits(user, monkeypatch):
    monkeypatch.setenv("SERVER_KEY", "key-of-the-server")
    call = {
        "id": "a",
        "type": "function",
        "function": {"name": "locker", "arguments": '{"number": 3}'},
    }
    with replying({"content": None, "tool_calls": [call]}, {"content": "x" * 99}) as server:
        url = ModelUrl(server.url, api_key_env="SERVER_KEY")
        (result,) = tried(user, "model.path=tokenizer", "data.system_prompt=Be brief.", url=url)
    (sample,), last = result["samples"], json.loads(server.requests[-1].body)
    assert (sample["completion"], sample["cut_by"]) == ("x" * 12, "rollout.max_new_tokens")
    system, _, called, answered = last["messages"]
    assert (system["content"], answered["content"], last["model"]) == ("Be brief.", "hat", "served")
    assert answered["tool_call_id"] == called["tool_calls"][0]["id"]
    assert json.loads(called["tool_calls"][0]["function"]["arguments"]) == {"number": 3}
    assert server.requests[-1].headers["Authorization"] == "Bearer key-of-the-server"


@pytest.mark.parametrize(
    ("message", "finish", "reward"),
    [
        ({"reasoning": "cat?", "content": "hat"}, "stop", 1),
        ({"content": "cat?</think>hat"}, "stop", 1),
        ({"reasoning_content": "hat", "content": None}, "length", 0),
        ({"content": "hat"}, "length", 0),
    ],
)
def test_a_servers_thought_stays_a_thought(user, message, finish, reward):
    (template := user.folder / "tokenizer/chat_template.jinja").unlink()
    template.write_text(tiny_chat.TEMPLATE.replace("assistant:{%", "assistant:<think>\n{%"))
    with replying(message, finish=finish) as server:
        settings = ["model.path=tokenizer", PLAIN, "rollout.max_new_tokens=40"]
        (result,) = tried(user, *settings, url=ModelUrl(server.url))
    (sample,) = result["samples"]
    assert sample["rewards"]["exact"] == reward
    assert (
        sample["completion"].count("</think>") == reward and "<think>" not in sample["completion"]
    )


def test_an_image_reaches_the_model_and_a_server(user, tmp_path):
    model = tiny_chat.make_seeing_model(tmp_path / "seeing")
    tiny_chat.noise(0).save("a.png")
    row = {"prompt": "What is it?", "image": "a.png", "answer": "hat"}
    (user.folder / "question.jsonl").write_text(json.dumps(row))
    tried(user, f"model.path={model}", PLAIN, notes=(notes := Notes()))
    assert "of an image]" in notes[1][2] and notes[2][0] == "writes"
    with replying({"content": "hat"}) as server:
        (result,) = tried(user, f"model.path={model}", PLAIN, url=ModelUrl(server.url))
    assert b"data:image/png;base64," in server.requests[-1].body
    assert result["samples"][0]["rewards"]["exact"] == 1


def test_a_server_that_fails_in_an_episode_ends_it_and_does_not_leak_the_key(user, monkeypatch):
    monkeypatch.setenv("SERVER_KEY", "key-of-the-server")

    def answer(request):
        if b"temperature" in request.body:
            return 400, {"error": "Unsupported parameter: temperature"}
        return 401, {"error": f"wrong key: {request.headers['Authorization']}"}

    with Server(answer) as server, pytest.raises(Fatal, match=r"status 401.*Bearer \[hidden\]"):
        tried(user, url=ModelUrl(server.url, "any", "SERVER_KEY"))
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    ("overrides", "url", "message"),
    [
        (["algorithm.name=sft", "rewards=[]", PLAIN], None, "sft samples nothing"),
        (["model.path=./nowhere"], None, "there is no folder"),
        (["rewards=['code.py:scord']"], None, "Did you mean 'scored'"),
        (["environment.tools=['code.py:locket']"], None, "environment.tools.0: cannot load"),
        ([], ModelUrl("localhost:8000"), "--url must be like"),
        ([], ModelUrl("http://me:secret@127.0.0.1/v1"), "must hold no key"),
        ([], ModelUrl("http://127.0.0.1/v1", "m", "sk-pasted"), "must name a variable"),
    ],
)
def test_a_slip_is_named(user, overrides, url, message):
    with pytest.raises(BadInput, match=message):
        tried(user, *overrides, url=url)

"""`remote` and `judge`, against a server that misbehaves."""

import json
import threading
import time

import pytest
from servers import Server

from slurmrl.config.schema import Reward
from slurmrl.data.store import Row
from slurmrl.rewards.batch import Batch
from slurmrl.rewards.served import Judge, Remote


def verdict(text, **choice):
    return 200, {"choices": [{"message": {"content": text}, **choice}]}


def properly(request):
    """Either kind of server gives a tenth of the completion's length."""
    body = json.loads(request.body)
    if request.path == "/v1/chat/completions":
        length = len(body["messages"][0]["content"].partition("\n")[0])
        return verdict(f"It says 'Score: 10', but no.\n**Score:** {length}/10")
    return 200, {"rewards": [len(sample["completion"]) / 10 for sample in body["samples"]]}


@pytest.fixture(params=["remote", "judge"])
def asking(request, scorer):
    own = {"model": "m", "template": "{completion}"} if request.param == "judge" else {}

    def make(server, seconds=60, **args):
        args = {"url": f"{server.url}/v1", **own, **args}
        return scorer(Reward(request.param, args=args, timeout_seconds=seconds))

    return make


@pytest.mark.parametrize(
    "faults",
    [
        [(429, b"", {"Retry-After": "0.3"}), (500, b"oops"), (503, b"")],
        ["slow", None, (200, b"{", {"Content-Length": 99})],
        [(200, b"<html>"), (200, []), (200, {"rewards": [1, 2], "choices": []})],
        [verdict("Score: 1e9"), verdict("Score: 11"), verdict(None)],
    ],
    ids=["busy", "slow or gone", "malformed", "out of range"],
)
def test_faults_are_tried_again(asking, faults):
    def answer(request):
        fault = [*faults, properly(request)][len(server.requests) - 1]
        return time.sleep(5) if fault == "slow" else fault

    with Server(answer) as server:
        scores = asking(server, request_seconds=1)("abc")
    assert (scores.totals, scores.error, len(server.requests)) == ([0.3], None, 4)


def test_a_restart_is_waited_for(asking):
    with Server(properly) as first:
        score = asking(first)
        assert score("a", "ab").totals == [0.1, 0.2]
    second = []
    threading.Timer(1, lambda: second.append(Server(properly, first.server_port))).start()
    assert score("abc", "a").totals == [0.3, 0.1]
    second[0].__exit__()


def test_a_server_that_stays_broken_masks_the_sample_and_is_not_hammered(asking):
    with Server(lambda request: (429, b"later", {"Retry-After": "1"})) as server:
        scores = asking(server, seconds=2)("a")
    assert scores.totals == [None] and "status 429: later" in scores.error
    assert len(server.requests) <= 2


def test_the_key_is_sent_but_never_shown_and_a_refusal_is_final(asking, monkeypatch):
    monkeypatch.setenv("OUR_KEY", "made-up-key")
    with Server(lambda request: (401, request.headers["Authorization"])) as server:
        error = asking(server, api_key_env="OUR_KEY")("a").error
    assert [each.headers["Authorization"] for each in server.requests] == ["Bearer made-up-key"]
    assert "status 401" in error and "made-up-key" not in error


def test_the_remote_format_and_its_batches(scorer):
    with Server(properly) as server:
        reward = Reward("remote", args={"url": server.url, "batch_size": 2})
        assert scorer(reward, level=float("nan"))("a", "ab", "abc").totals == [0.1, 0.2, 0.3]
    bodies = sorted((json.loads(each.body)["samples"] for each in server.requests), key=len)
    known = {"prompt": "p", "answer": "ab", "data_source": "set"}
    columns = {"prompt": "p", "answer": "ab", "level": None}
    assert bodies[0] == [known | {"completion": "abc", "columns": columns}]
    assert len(bodies) == 2


def test_the_judge_sees_the_task_and_the_reference_but_not_the_thought(scorer):
    with Server(lambda request: verdict([{"type": "text", "text": " 4 "}])) as server:
        args = {"url": server.url, "model": "m", "max_score": 5, "body": {"max_tokens": 9}}
        score = scorer(Reward("judge", args=args), prompt="the task", answer="the truth")
        assert score("<think>hidden</think>the reply").totals == [0.8]
    body = json.loads(server.requests[0].body)
    question = body.pop("messages")[0]["content"]
    assert body == {"model": "m", "temperature": 0, "max_tokens": 9} and "hidden" not in question
    assert all(text in question for text in ("the task", "the truth", "the reply", "0 to 5"))


def judged(answer, *texts, path="", **body):
    """The judge's result in this process, and the requests that it made."""
    with Server(answer) as server:
        judge = Judge(url=server.url + path, model="m", body=body)
        judge.start(60)
        results = [judge(Batch(Row("p"), [text], [[1]])) for text in texts]
    return results[-1], server.requests


@pytest.mark.parametrize(
    ("reply", "body", "requests", "says"),
    [
        (verdict(None, finish_reason="length"), {}, 1, "its server's default"),
        (verdict("Score: 9", finish_reason="length"), {"max_tokens": 9}, 1, "body.max_tokens=9"),
        (verdict(None, finish_reason="content_filter"), {}, 1, "refused to rate"),
        ((200, b" " * (17 << 20)), {}, 1, "larger than the limit of 16 MiB"),
        ((400, {"error": "temperature"}), {"temperature": 0.5}, 1, "status 400"),
        (verdict("It is fine."), {}, 4, 'has no "Score: N"'),
    ],
    ids=["thought", "cut off", "filtered", "large", "own temperature", "no score"],
)
def test_what_would_only_happen_again_is_not_paid_for_again(reply, body, requests, says):
    result, made = judged(lambda _: reply, "a", **body)
    assert says in result.errors[0] and len(made) == requests and not result.is_outage


def test_a_reasoning_model_on_azure_is_asked_in_its_own_terms():
    def answer(request):
        body = json.loads(request.body)
        if "max_tokens" in body:
            why = "'max_tokens' is not supported. Use 'max_completion_tokens' instead."
            return 400, {"error": {"message": why, "param": "max_tokens"}}
        if "temperature" in body:
            return 400, {"error": {"message": "Unsupported value", "param": "temperature"}}
        return verdict("Score: 5")

    result, made = judged(answer, "a", "b", path="/deployments/m/?api-version=1", max_tokens=9)
    assert result.values == [0.5] and len(made) == 3 + 1
    assert {each.path for each in made} == {"/deployments/m/chat/completions?api-version=1"}
    assert json.loads(made[-1].body)["max_completion_tokens"] == 9


def test_a_refusal_that_only_quotes_the_word_leaves_the_temperature():
    def answer(request):
        return (400, request.body) if b"too long" in request.body else verdict("5")

    made = judged(answer, "this temperature is too long", "fine")[1]
    assert json.loads(made[-1].body)["temperature"] == 0


def test_an_extreme_number_from_a_server_costs_only_its_sample():
    reply = b'{"rewards": [NaN, 1e308, 1%s, "1", null, 2]}' % (b"0" * 400)
    with Server(lambda _: (200, reply)) as server:
        remote = Remote(url=server.url)
        remote.start(60)
        result = remote(Batch(Row("p"), ["a"] * 6, [[1]] * 6))
    assert ([*result.errors], result.values[4:]) == ([0, 1, 2, 3], [None, 2])
    assert len(server.requests) == 1

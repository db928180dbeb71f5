"""The reward service's parts: its files, its two ends, its nodes, and another Python."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from harness import wait_for

from slurmrl.api.login_node.checks import check_files
from slurmrl.cluster.plan.placement import make_plan, node_count
from slurmrl.config.errors import BadInput
from slurmrl.config.load import load_config
from slurmrl.config.schema import Cluster, Config, Reward, RewardService
from slurmrl.data.store import Row
from slurmrl.protocol.exchange.scoring import REPLY, ScoringClaims, ScoringRequests
from slurmrl.protocol.run.directory import Run
from slurmrl.rewards.batch import Batch
from slurmrl.rewards.pool import RewardPool
from slurmrl.rewards.service import client
from slurmrl.rewards.service.scorer import ServedReward

KEY, PLENTY = "rewards.0", 1 << 30
SOURCE = """
import os, sys

def crowd(completions, prompts, **columns):
    if "die" in completions:
        os._exit(3)
    columns["log_extra"]("hint", columns.get("hint", [None] * len(prompts)))
    pairs = zip(completions, map(int, prompts))
    return [None if text == "skip" else 10 * len(prompts) + row for text, row in pairs]

def which(images):
    return [{"score": image.width, "python": sys.prefix} for image in images]
"""


def ask(requests, samples=4, reward=KEY):
    return requests.ask(reward, samples, [memoryview(b"of "), memoryview(b"%d" % samples)])


def test_a_scorer_takes_its_rewards_oldest_requests_up_to_its_limits(tmp_path):
    workers = [ScoringRequests(tmp_path, name, 0) for name in "ab"]
    ask(workers[0], 1, "rewards.1")
    asked = [ask(workers[samples % 2], samples) for samples in (9, 2, 3, 4, 5)]
    one, other = (ScoringClaims(KEY, name, 60) for name in "xy")
    assert [*one.take(tmp_path, 6, PLENTY).values()] == [b"of 9"]  # a prompt is never divided
    taken = other.take(tmp_path, 6, PLENTY)
    assert [*taken.values()] == [b"of 2", b"of 3"]
    assert [*ScoringClaims(KEY, "z", 60).take(tmp_path, 99, 1).values()] == [b"of 4"]
    other.answer(tmp_path, next(iter(taken)), b"done")
    assert workers[0].states(asked[1]) == {REPLY} and workers[0].reply(asked[1]) == b"done"


def test_a_dead_scorers_claim_goes_to_its_successor_at_once_and_to_others_later(tmp_path):
    ask(ScoringRequests(tmp_path, "a", 0))
    for name in "xx":
        assert ScoringClaims(KEY, name, 60).take(tmp_path, 4, PLENTY)
    patient, impatient = ScoringClaims(KEY, "y", 60), ScoringClaims(KEY, "z", 0)
    assert not any(claims.take(tmp_path, 4, PLENTY) for claims in (patient, patient, impatient))
    assert impatient.take(tmp_path, 4, PLENTY)


def process_of(tmp_path, config, name="worker"):
    """Stands in for the node's agent, which would tell a process these things."""
    for number in (1, 2):
        Run(tmp_path).attempt(number).folder.mkdir(parents=True, exist_ok=True)
    pointer = SimpleNamespace(attempt=1)
    assignment = SimpleNamespace(name=name, poll_seconds=0.005, reward=KEY)
    shared = {"config": config, "run": Run(tmp_path), "assignment": assignment}
    return SimpleNamespace(**shared, pointer=lambda: pointer, report=lambda **_: None)


def waiting(folder):
    return sorted(folder.glob("[!.]*+request"))


@pytest.mark.parametrize("fault", ["damaged request", "damaged reply", "lost", "new attempt"])
def test_a_worker_asks_again_after_a_fault(tmp_path, fault):
    process = process_of(tmp_path, Config(cluster=Cluster(node_timeout_seconds=0.2)))
    folder, claims = process.run.attempt(1).scoring, ScoringClaims(KEY, "x", 60)
    with ThreadPoolExecutor() as threads, closing(client.ServiceClient(process)) as service:
        call = threads.submit(service.call, KEY, Batch(Row("p"), ["a"]))
        (first,) = wait_for("a request", lambda: waiting(folder))
        wait_for("a word about the wait", lambda: service.outage)
        if fault == "damaged request":
            first.write_bytes(first.read_bytes().replace(b'"a"', b'"b"'))
            assert not claims.take(folder, 1, PLENTY)
        elif fault == "damaged reply":
            first.with_name(first.name.replace("+request", "+reply")).write_text('{"values": [')
            wait_for("its withdrawal", lambda: not first.exists())
        elif fault == "lost":
            first.unlink()
        else:
            process.pointer().attempt, folder = 2, process.run.attempt(2).scoring
        (claim,) = wait_for("another request", lambda: claims.take(folder, 1, PLENTY))
        assert claim.in_state("request").name != first.name
        claims.answer(folder, claim, b'{"values": [7], "errors": {}}')
        assert call.result().values == [7] and not service.outage
    assert not list(tmp_path.glob("attempts/*/scoring/*+re*"))


def test_videos_wait_in_memory_once_a_workers_share_of_the_disk_is_full(tmp_path, monkeypatch):
    batch = Batch(Row("p"), pixels=np.zeros((2, 5, 64, 64, 3), np.uint8))
    monkeypatch.setattr(client, "MOST_WAITING_BYTES", int(2.5 * batch.pixels.nbytes))
    process, started = process_of(tmp_path, Config()), threading.Barrier(7)
    folder, claims, sizes = process.run.attempt(1).scoring, ScoringClaims(KEY, "x", 60), []
    with ThreadPoolExecutor(6) as threads, closing(client.ServiceClient(process)) as service:
        calls = [
            threads.submit(lambda: (started.wait(), service.call(KEY, batch))) for _ in "123456"
        ]
        started.wait()
        for _ in range(3):
            wait_for("two requests", lambda: len(waiting(folder)) >= 2)
            sizes.append(len(taken := claims.take(folder, 99, PLENTY)))
            for claim in taken:
                claims.answer(folder, claim, b'{"values": [1, 2], "errors": {}}')
        assert sizes == [2, 2, 2] and all(call.result()[1].values == [1, 2] for call in calls)


def test_prompts_share_a_call_and_one_that_kills_it_fails_alone(tmp_path):
    (tmp_path / "mine.py").write_text(SOURCE)
    config = Config(rewards=[Reward(f"{tmp_path}/mine.py:crowd", service=True)])
    first = Batch(Row("1", columns={"hint": "h"}), ["a", "skip"], [[1], [1]])
    second, fatal = (Batch(Row("2"), [text], [[1]]) for text in ("b", "die"))
    with ThreadPoolExecutor(1) as thread:  # the reward's process ends with it
        reward = ServedReward(process_of(tmp_path, config))
        together = thread.submit(list, reward.replies([first, second])).result()
        apart = thread.submit(list, reward.replies([first, fatal, second])).result()
    assert [reply["values"] for reply in together] == [[31, None], [32]]
    assert [reply["details"]["hint"] for reply in together] == [["h", "h"], [None]]
    assert [reply.get("values") for reply in apart] == [[21, None], None, [12]]
    assert apart[1]["failure"] == ["its process died with status 3", False, True]


@pytest.mark.parametrize(
    ("gpus", "processes", "expected"),
    [
        (4, [None, None], [(0, (0,)), (0, (1,)), (1, (2,)), (1, (3,))]),
        (4, [1], [(0, (0, 1, 2, 3))]),
        (2, [None, 2], [(0, (0,)), (1, (1,)), (1, (0,))]),
        (0, [None, None], [(0, ()), (1, ())]),
    ],
)
def test_a_reward_nodes_gpus_are_dealt_out(gpus, processes, expected):
    served = [Reward("math", service=True, processes=count) for count in processes]
    sections = {"reward_service": RewardService(nodes=2), "cluster": Cluster(gpus_per_node=gpus)}
    plan = make_plan(config := Config(rewards=[*served, Reward("exact")], **sections))
    assert [node.roles for node in plan.nodes] == [["trainer", "rollout"], ["reward"], ["reward"]]
    assert node_count(config) == 3
    dealt = [(scorer.reward, scorer.gpus) for scorer in plan.nodes[-1].scorers]
    assert dealt == [(f"rewards.{index}", own) for index, own in expected]


def test_a_reward_runs_in_a_python_that_lacks_slurmrl(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(SOURCE)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    monkeypatch.delenv("PYTHONPATH", raising=False)

    def score(*python):
        reward = Reward(f"{tmp_path}/mine.py:which", python=[*map(str, python)])
        with closing(RewardPool(Config(rewards=[reward]), 1)) as pool:
            return pool.submit(Batch.made_up(Row("p"), 1, "images")).result()

    assert "names no program" in score(tmp_path / "nowhere").error
    assert "pip install numpy pillow psutil" in score(tmp_path / "env/bin/python").error
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    installed = next(folder for folder in sys.path if folder.endswith("site-packages"))
    for name in ("numpy", "PIL", "pillow", "psutil", "regex", "xxhash", "yaml"):
        for path in Path(installed).glob(f"{name}*"):
            (packages / path.name).symlink_to(path)
    scores = score("env", tmp_path / "env/bin/python")  # as a container's command would come first
    assert scores.totals == [64] and scores.details["which/python"] == [str(tmp_path / "env")]


def test_only_a_new_run_is_refused_for_a_service_without_rewards(project):
    config = load_config(project.folder / "config.yaml", ["reward_service.nodes=2"])
    with pytest.raises(BadInput, match="reward_service does nothing"):
        check_files(config)
    assert node_count(config) == 1

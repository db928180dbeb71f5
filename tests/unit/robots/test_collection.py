"""A worker's engine, with a small policy and simulators in their processes."""

import io
import shutil
from contextlib import ExitStack, closing

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from tiny_robots import make_policy

from scripts import faulty_robot
from slurmrl.config.errors import Fatal
from slurmrl.config.schema import Config, Robot
from slurmrl.data.robots.rows import TaskStart
from slurmrl.episodes.simulators.base import STATE
from slurmrl.models.robots import read_policy
from slurmrl.models.robots.loading import load_robot_policy
from slurmrl.models.robots.new import write_small_flow
from slurmrl.rollout.robots.engine import EpisodesRequest, RobotEngine


@pytest.fixture
def start(tmp_path):
    shapes = {STATE: (2,), "action": (1,)}
    statistics = {key: {"mean": np.zeros(n), "std": np.ones(n)} for key, n in shapes.items()}
    write_small_flow(tmp_path / "policy", shapes, statistics, chunk_size=5, width=16)

    def start(simulators):
        robot = Robot(
            f"{faulty_robot.__file__}:make",
            simulator_args={"notes": str(tmp_path)},
            simulators=simulators,
            max_steps=10,
            executed_steps=4,
        )
        engine = RobotEngine(
            tmp_path / "policy", Config(robot=robot), "float32", torch.device("cpu")
        )
        return stack.enter_context(closing(engine))

    with ExitStack() as stack:
        yield start


def play(engine, *tasks, seeds=(1, 2, 3), explores=True, is_filmed=False):
    requests = [EpisodesRequest(t, TaskStart(t, 5), [*seeds], explores, is_filmed) for t in tasks]
    finished = []
    for request in requests:
        engine.add(request)
    while engine.is_busy():
        finished += engine.step()
    assert sorted(map(id, finished)) == sorted(map(id, requests))
    return requests


def path(episode):
    return [decision.observation[STATE][0] for decision in episode.decisions]


def test_decisions_hold_what_was_executed_and_can_be_scored_again(start, tmp_path):
    engine = start(4)
    engine.set_version("v", 3)
    succeeded, cut = play(engine, "sixth", "never")
    for episode in succeeded.episodes.values():
        assert [(d.steps, d.reward, d.version) for d in episode.decisions] == [(4, 0, 3), (2, 1, 3)]
        assert episode.success and not episode.truncated and episode.video is None
    for episode in cut.episodes.values():
        assert [d.steps for d in episode.decisions] == [4, 4, 2]
        assert not episode.success and episode.last_observation[STATE][1] == 10
    firsts, seconds, _ = zip(*map(path, cut.episodes.values()), strict=True)
    assert len(set(firsts)) == 1 and len(set(seconds)) == 3

    decisions = [d for episode in cut.episodes.values() for d in episode.decisions]
    policy = load_robot_policy(read_policy(tmp_path / "policy"), Config())
    inputs = policy.inputs([d.observation for d in decisions], [cut.instruction] * len(decisions))
    record = {name: np.stack([d.record[name] for d in decisions]) for name in decisions[0].record}
    sampled = np.stack([d.logprobs for d in decisions])
    np.testing.assert_allclose(policy.score(inputs, record)[0].detach(), sampled, atol=1e-4)
    assert len(set((tmp_path / "resets").read_text().split())) == 4
    assert not (tmp_path / "frames").exists()


def test_an_episode_does_not_depend_on_its_batch_nor_on_a_breakdown(start):
    (alone,) = play(start(1), "fine")
    for request in play(start(6), "fine", "die_once", "raise_once"):
        assert not request.lost
        for place, episode in request.episodes.items():
            np.testing.assert_allclose(path(episode), path(alone.episodes[place]), atol=1e-4)


def test_simulators_keep_to_the_tasks_that_they_have_built(start, tmp_path):
    engine = start(2)
    play(engine, "never", "sixth", seeds=[1])
    play(engine, "fine", "never", seeds=[1])  # in this order, the first would evict the second
    assert len((tmp_path / "builds").read_text().split()) == 3


def test_an_evaluation_keeps_no_observation_and_films_only_its_first_episode(start):
    (request,) = play(start(3), "never", explores=False, is_filmed=True)
    first, *others = (request.episodes[place] for place in range(3))
    assert Image.open(io.BytesIO(first.video.content)).n_frames == 11
    assert first.truncated and not any(episode.video for episode in others)
    assert not any(d.observation or d.record for d in first.decisions)


def test_a_task_that_always_fails_is_left_out_and_a_simulator_that_does_stops_the_run(start):
    engine = start(4)
    broken, fine = play(engine, "raise", "never")
    assert len(fine.episodes) == 3 and not broken.episodes
    assert len(broken.lost) == 3 and "on raise from state 5" in broken.lost[0]
    assert all(request.lost for request in play(engine, *["raise"] * 3))
    with pytest.raises(Fatal, match=r"(?s)in a row broke off.*faulty_robot\.py.*the arm fell off"):
        play(engine, *["raise"] * 8)


def test_tokens_that_were_chosen_from_no_finite_logits_stop_the_run(start, tmp_path):
    shapes = {"observation.images.render": (16, 16, 3), STATE: (2,), "action": (1,)}
    shutil.rmtree(tmp_path / "policy")
    file = make_policy(tmp_path / "policy", "openvla_oft", shapes) / "model.safetensors"
    save_file({name: each * torch.nan for name, each in load_file(file).items()}, file)
    with pytest.raises(Fatal, match="not finite"):
        play(start(1), "fine", explores=False)

"""Giving our policies the seeded observations, and comparing with what LeRobot makes of them."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from . import seeded
from .seeded import FRONT, INSTRUCTIONS, SEEDS, WRIST


def observations(policy):
    is_lerobots = policy.folder.type in ("smolvla", "pi05")
    return seeded.observations(seeded.SEEN if is_lerobots else {FRONT: (28, 28), WRIST: (28, 28)})


def inputs_of(policy):
    return policy.inputs(observations(policy), INSTRUCTIONS)


def imitation_losses(policy):
    return policy.imitation_loss(
        inputs_of(policy), *seeded.demonstration(policy.folder.chunk), SEEDS
    )


def assert_as_in_lerobot(policy, results):
    actions = policy.act(inputs_of(policy), SEEDS, [False] * len(SEEDS)).actions
    np.testing.assert_allclose(actions, results["actions"], atol=1e-4)
    times = iter(seeded.TIMES)
    policy._imitation_time = lambda generator: next(times)
    np.testing.assert_allclose(imitation_losses(policy).detach(), results["losses"], rtol=1e-4)


def in_lerobot(*arguments):
    if not (python := os.environ.get("LEROBOT_PYTHON")):
        pytest.skip("LEROBOT_PYTHON names no Python that has LeRobot")
    script = Path(__file__).with_name("in_lerobot.py")
    subprocess.run([python, script, *arguments], check=True, env=os.environ | {"PYTHONPATH": ""})

"""A robot policy must act alike in a worker, in the trainer, and in the stages that follow."""

import pytest
from harness import Project
from tiny_robots.steering import steer

from slurmrl.api import new_run
from slurmrl.config.load import load_config
from slurmrl.models.robots import read_policy

pytestmark = pytest.mark.full
KEEPS_FIRST_WEIGHTS = """
import copy, sys
if "slurmrl.rollout.main" in sys.orig_argv:
    from slurmrl.rollout.robots.engine import RobotEngine
    decide = RobotEngine._decide
    def with_first(self):
        held = self._model
        self._model = vars(self).setdefault("first", copy.deepcopy(held))
        decide(self)
        self._model = held
    RobotEngine._decide = with_first
"""


def test_a_worker_that_keeps_old_weights_shows_in_the_gap_and_stops_the_run(tmp_path):
    """In bfloat16 a sound worker's gap may be exactly 0, which must not be all that it can be."""
    (project := steer(Project(tmp_path))).inject(KEEPS_FIRST_WEIGHTS)
    options = "trainer.dtype=bfloat16", "trainer.lr=0.03", "trainer.steps=9"
    error = project.call("config.yaml", *options, expect=1).stderr
    first, *_, last = (step["logprob_gap"] for step in project.steps())
    assert first < 0.01 and last > 0.5
    assert "the very same weights" in error and "rollout.engine" not in error


def test_a_stage_acts_as_its_parent_does_though_that_still_waits(tmp_path, monkeypatch):
    monkeypatch.chdir(steer(Project(tmp_path)).folder)
    second = ["run_dir=b", "model.path=a", "robot.denoising_steps=7", "robot.executed_steps=1"]
    for overrides in (["run_dir=a"], second, ["run_dir=c", "model.path=b"]):
        last, _ = new_run.submit(load_config(tmp_path / "config.yaml", overrides))
    policy = read_policy(last.model)
    assert (policy.settings[policy.steps_key], policy.executed_steps) == (7, 1)

"""Whole runs in a user's own simulator, which breaks down on some of its tasks."""

import json

import pytest
from harness import Project
from tiny_robots import make_policy

from scripts import faulty_robot

pytestmark = pytest.mark.full
CONFIG = """
run_dir: run
model: {path: model}
robot: {simulator: "%s:make", simulator_args: {notes: %s}, simulators: 4, max_steps: 8}
algorithm: {name: grpo, replace_flat: true}
rollout: {group_size: 4}
trainer: {steps: 3, prompts_per_step: 3}
cluster: {backend: local, gpus_per_node: 0}
"""


@pytest.fixture
def project(tmp_path):
    make_policy(tmp_path / "model", "small_flow", {"observation.state": (2,), "action": (1,)})
    (tmp_path / "config.yaml").write_text(CONFIG % (faulty_robot.__file__, tmp_path))
    return Project(tmp_path)


def test_lost_and_flat_groups_are_replaced_and_an_evaluation_counts_what_it_lost(project):
    project.call("config.yaml", "data.train={tasks: [coin, never, die], initial_states: 4}")
    steps = project.steps()
    assert len(steps) == 3 and sum(row["failures/simulator"] for row in steps) >= 4
    assert all(row["grad_norm"] > 0 for row in steps)
    assert any(row["replaced_prompts"] and row.get("reward_on/never") == 0 for row in steps)
    assert "its process died" in project.logs()

    tasks = "data.eval={tasks: [die, sixth], initial_states: 1}"
    project.call("eval", "run", "--steps", "last", "--samples", "2", tasks)
    (file,) = project.run.root.glob("evals/1/samples*.jsonl")
    rewards = [json.loads(line)["reward"] for line in file.read_text().splitlines()]
    assert rewards == [None, None, 1, 1]


def test_a_simulator_that_always_fails_stops_the_run_with_its_cause(project):
    rows = "data.train={tasks: [raise], initial_states: 100}"
    error = project.call("config.yaml", rows, expect=1).stderr
    assert "the arm fell off" in error and "faulty_robot.py" in error
    assert not project.processes()

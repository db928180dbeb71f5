"""Whole runs whose rewards are scored on a reward node."""

import pytest

SERVED = ["rewards.0.service=true", "rewards.0.processes=1", "rollout.max_staleness=0"]


def test_a_run_outlives_its_scorer_and_gets_each_samples_own_reward(project):
    with project.start(*project.add_gate(4), *SERVED) as command:
        project.allow(1)
        project.wait_for("a claim", lambda: list(project.run.root.rglob("*+reward-node1-0")))
        (scorer,) = project.processes("rewards.service.scorer")
        rewards = {process.pid for process in project.processes("rewards.server")}
        assert rewards == {process.pid for process in scorer.children(True)}  # no worker has one
        scorer.kill()
        project.allow(4)
    assert command.returncode == 0 and project.run.highest_attempt() == 1
    project.assert_each_prompt_trained_once(4)
    for sample in project.lines("samples", "--json"):
        assert sample["reward"] == sum(letter in "aeiou" for letter in sample["completion"]) / 8
    assert "loading rewards.0" in project.call("logs", "run", "--role", "reward").stdout
    assert not list(project.run.root.rglob("scoring")) and project.processes() == []


@pytest.mark.full
def test_a_scorer_that_cannot_load_stops_the_run_and_says_why(project):
    source = "class vowels:\n    def __init__(self):\n        raise OSError('no weights here')\n"
    (project.folder / "rewards.py").write_text(source)
    project.call("config.yaml", *SERVED, expect=1)
    status = project.call("status", "run").stdout
    assert "the reward service on node1 failed" in status and "no weights here" in status

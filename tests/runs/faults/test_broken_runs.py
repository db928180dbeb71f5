"""Real runs that would go on in silence, learning nothing or the wrong thing."""

import json
import time

import pytest
import tiny
from harness import Project, call_warm
from servers import Server

REWARDS = """
import urllib.request

def count(text):
    return sum(letter in "aeiou" for letter in text) / 8

def raises(solution_str, **rest):
    if len(set(solution_str)) % 4:
        raise ValueError("cannot parse")
    return 1.0

def declines(completions):
    return [1.0, 1.0, None, None]

def raises_on_held_out(solution_str, ground_truth, **rest):
    return count(solution_str) / (int(ground_truth) < 95)

def zero(completions):
    return [0.0] * len(completions)

def accuracy(completions):
    return [1.0, 0.0, 0.0, 0.0]

def brevity(completions):
    return [-0.006] * len(completions)

def served(completions, url):
    urllib.request.urlopen(url)
    return list(map(count, completions))
"""
OTHER_MODEL = """
import sys
if "slurmrl.rollout.main" in sys.orig_argv:
    from slurmrl.rollout.completions import CompletionProducer
    answered = CompletionProducer._answered
    def shifted(self, problem, completions):
        for each in completions:
            each.logprobs[:] = [value - 1 for value in each.logprobs]
        return answered(self, problem, completions)
    CompletionProducer._answered = shifted
"""
NO_EVAL = "data.eval=null"
RUNS = {
    "raises": ["rewards=[own.py:raises]", NO_EVAL],
    "declines": ["rewards=[own.py:declines]", NO_EVAL],
    "held_out": ["rewards=[own.py:raises_on_held_out]", "checkpoint.keep_best=true"],
    "flat": ["rewards=[own.py:zero]", "trainer.steps=40", "checkpoint.every_steps=99", NO_EVAL],
    "passes": ["rewards=[own.py:brevity, own.py:accuracy]", "trainer.steps=1", NO_EVAL],
    "valued": ["rewards=[{fn: own.py:declines, on_failure: 0}]", "trainer.steps=2", NO_EVAL],
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, model):
    folder = tiny.make_project(tmp_path_factory.mktemp("broken"), model)
    (folder / "own.py").write_text(REWARDS)
    jobs = [["config.yaml", f"run_dir={name}", *own] for name, own in RUNS.items()]
    call_warm(folder, jobs)
    return {name: Project(folder, name) for name in RUNS}


def failure_of(project):
    status = project.status()
    assert status["state"] == "failed" and status["checkpoint_step"] in (None, status["step"])
    return status["error"]


def test_a_reward_that_fails_on_bad_completions_stops_the_run_before_it_is_flattered(runs):
    error = failure_of(runs["raises"])
    assert "rewards.0.on_failure" in error and ", completion '" in error
    assert 'own.py", line 9, in raises' in error and "cannot parse" in error
    assert "no reward gave a value for 50%" in failure_of(runs["declines"])
    assert runs["raises"].steps() == runs["declines"].steps() == []


def test_on_failure_says_what_a_miss_is_worth(runs):
    assert [row["reward"] for row in runs["valued"].steps()] == [0.5, 0.5]


def test_an_evaluation_with_failed_rewards_is_not_logged(runs):
    assert "in the evaluation of step 0" in failure_of(runs["held_out"])
    assert not any("eval_reward" in row for row in runs["held_out"].lines("metrics"))


def test_a_run_without_a_gradient_stops_with_a_checkpoint(runs):
    assert "25 steps in a row had no gradient" in failure_of(runs["flat"])
    assert runs["flat"].status()["checkpoint_step"] in (25, 26)


def test_a_right_answer_passes_whatever_the_other_rewards_take_off(runs):
    (row,) = runs["passes"].steps()
    assert (row["pass_at_1"], row["pass_at_4"]) == (0.25, 1)


def test_a_sampler_that_disagrees_with_the_trainer_stops_the_run(project):
    project.inject(OTHER_MODEL)
    error = project.call("config.yaml", NO_EVAL, expect=1).stderr
    assert "differ by 1.00 a token" in error and "the very same weights" in error
    assert project.status()["checkpoint_step"] in (1, 2)


def test_an_outage_is_shown_and_waited_out_and_costs_no_prompt(project):
    (project.folder / "own.py").write_text(REWARDS)
    is_up = False
    with Server(lambda _: (200 if is_up else 503, b"")) as server:
        reward = {"fn": "own.py:served", "args": {"url": server.url}, "on_failure": -9}
        with project.start("config.yaml", f"rewards=[{json.dumps(reward)}]", NO_EVAL) as command:
            warnings = project.run.attempt(1).warnings
            project.wait_for("a warning", lambda: warnings.exists() or command.poll() is not None)
            time.sleep(0.5)
            assert "waits for its service" in warnings.read_text() and project.steps() == []
            is_up = True
    assert command.returncode == 0 and min(row["reward"] for row in project.steps()) >= 0
    project.assert_each_prompt_trained_once(6)

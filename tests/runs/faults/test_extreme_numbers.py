"""Real runs whose rewards, environment or advantages give numbers that no network could take."""

import pytest
import tiny
from harness import Project, call_warm
from safetensors.torch import load_file

OWN = """
import uuid

def wild(completions):
    values = [1e15, 1e20, 10**400, 5e-324][: len(completions)]
    return [
        {"score": v, "huge": 1e308} | {uuid.uuid4().hex: 1 for _ in range(200)} for v in values
    ]

def rank(completions):
    return list(range(len(completions)))

def divided(rewards):
    return [[float("nan"), 1e39, -1.0, 1.0] for _ in rewards]

class Endless:
    def step(self, reply):
        return "on", 1.0 if len(reply) % 5 else 1e20, False
"""
SHORT = ["trainer.steps=2", "checkpoint.every_steps=2"]
RUNS = {
    "critic": [
        "rewards=[{fn: own.py:wild, on_failure: 0}]",
        "algorithm={name: ppo, scale: none}",
        "checkpoint.keep_best=true",
    ],
    "advantages": ["rewards=[own.py:rank]", "algorithm.advantage=own.py:divided", "data.eval=null"],
    "episodes": [
        "rewards=[own.py:rank]",
        "environment={fn: own.py:Endless, max_turns: 1, on_failure: 0}",
        "rollout.max_new_tokens=100",
        "data.eval=null",
        "trainer.steps=1",
    ],
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, model):
    folder = tiny.make_project(tmp_path_factory.mktemp("extreme"), model)
    (folder / "own.py").write_text(OWN)
    jobs = [["config.yaml", f"run_dir={name}", *SHORT, *own] for name, own in RUNS.items()]
    output = call_warm(folder, jobs)
    assert "== status" not in output, output
    return {name: Project(folder, name) for name in RUNS}


def warnings_of(project):
    return project.run.attempt(1).warnings.read_text()


@pytest.mark.parametrize("name", RUNS)
def test_no_step_is_lost_and_the_weights_and_adams_state_stay_small(runs, name):
    status = runs[name].status()
    assert (status["state"], status["attempt"]) == ("completed", 1)
    assert not any(row["skipped"] for row in runs[name].steps())
    files = list(runs[name].run.checkpoints.glob("*/*.safetensors"))
    assert files and all(t.abs().max() < 10 for file in files for t in load_file(file).values())
    assert "within the limit of \\u00b11e+15" in warnings_of(runs[name])


def test_new_names_in_each_batch_do_not_swell_the_metrics(runs):
    names = {name for row in runs["critic"].lines("metrics") for name in row}
    assert len({name.partition("/wild/")[2] for name in names} - {""}) == 256
    assert "the limit of 256 curves" in warnings_of(runs["critic"])


def test_only_the_samples_with_extreme_advantages_are_left_out(runs):
    rows = runs["advantages"].steps()
    assert [(row["extreme_advantages"], row["grad_norm"] > 0) for row in rows] == [(8, True)] * 2


def test_episodes_that_run_out_of_turns_are_told_so(runs):
    (row,) = runs["episodes"].steps()
    assert row["truncated_by/environment.max_turns"] > 0.5
    assert "were cut off. Raise environment.max_turns" in warnings_of(runs["episodes"])

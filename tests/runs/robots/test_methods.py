"""Whole runs of each method for robot policies, as a user starts them."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from harness import ROOT, Project
from safetensors.torch import load_file
from tiny_robots import SHAPES, seeded
from tiny_robots.steering import steer

from slurmrl.data.robots.writing import RecordedEpisode, write_data_set

SFT = ["data.train=frames", "robot.simulator=null", "robot.max_steps=null"]


@pytest.fixture
def user(tmp_path):
    return Project(tmp_path)


def demonstrate(project):
    random = np.random.default_rng(0)
    frames = {
        key: random.integers(3, size=(7, *shape), dtype=np.uint8 if len(shape) == 3 else int)
        for key, shape in SHAPES.items()
    }
    write_data_set(project.folder / "frames", [RecordedEpisode("go", frames)], 10)
    config = project.folder / "config.yaml"
    config.write_text(config.read_text().replace("rollout: {group_size: 4}", ""))


def evaluations(project):
    return [row for row in project.lines("metrics") if "eval_reward" in row]


def assert_resume_is_exact(project, *options):
    project.call("config.yaml", *options, "checkpoint.every_steps=1")
    unbroken = (path := project.run.export / "model.safetensors").read_bytes()
    project.call("resume", "run", "--from-step", "1")
    assert [row["attempt"] for row in project.steps()] == [1, 3]
    assert path.read_bytes() == unbroken
    before, after = load_file(project.folder / "policy/model.safetensors"), load_file(path)
    assert before.keys() == after.keys()
    assert any((before[name] != after[name]).any() for name in before)


@pytest.mark.full
def test_ppo_with_one_simulator_resumes_exactly_and_exports_no_value_head(user):
    assert_resume_is_exact(steer(user), "algorithm.name=ppo")
    last = user.steps()[-1]
    assert last["logprob_gap"] < 1e-5 < last["logprob_shift"] and last["value_mean"] != 0
    user.assert_each_prompt_trained_once(steps=2)


@pytest.mark.parametrize("method", ["grpo", pytest.param("ppo", marks=pytest.mark.full)])
def test_a_run_that_never_succeeds_says_so_and_stops(user, method):
    options = "data.train.0.tasks=[never]", "trainer.steps=9", "trainer.max_flat_steps=4"
    ended = steer(user).call("config.yaml", f"algorithm.name={method}", *options, expect=1)
    said = ended.stdout + ended.stderr
    assert "steps 1 to 3 taught nothing. No episode succeeded" in said
    assert "4 steps in a row had no gradient" in said and len(user.steps()) == 4


@pytest.mark.full
@pytest.mark.parametrize(
    ("policy", "method", "stage"),
    [("smolvla", "grpo", 3), ("small_flow", "ppo", 2), ("small_flow", "sft", 3)],
)
def test_two_ranks_learn_what_one_does_and_resume_exactly(user, policy, method, stage):
    options = [f"algorithm.name={method}", *["lora.rank=2"] * (policy == "smolvla")]
    steer(user, policy)
    if method == "sft":
        demonstrate(user)
        options += [*SFT, "trainer.prompts_per_step=3", "robot.micro_batch=1"]  # one rank idles
    user.call("config.yaml", *options, "run_dir=alone", "trainer.steps=1")
    ranks = "trainer.cpu_ranks=2", f"trainer.zero_stage={stage}"
    assert_resume_is_exact(user, *options, *ranks, "trainer.activation_checkpointing=0.5")
    (alone,), (first, second) = Project(user.folder, "alone").steps(), user.steps()
    assert first["grad_norm"] == pytest.approx(alone["grad_norm"], rel=1e-3) != 0
    assert method == "sft" or second["logprob_gap"] < 1e-4  # so the worker has the new weights


@pytest.mark.full
@pytest.mark.parametrize("method", ["grpo", "ppo"])
def test_stale_episodes_in_bfloat16_raise_one_tasks_success_and_lower_its_opposites(user, method):
    data = "data.train.0.tasks=[left]", "data.eval={tasks: [left, right], initial_states: 40}"
    sizes = (
        "trainer.steps=15",
        "trainer.prompts_per_step=16",
        "robot.simulators=8",
        "trainer.lr=5e-3",
    )
    rough = "trainer.dtype=bfloat16", "rollout.max_staleness=1", "robot.micro_batch=64"
    even = f"robot.simulator_args.drag={seeded.statistics()['action']['mean'][0]}"  # at the start
    steer(user).call("config.yaml", f"algorithm.name={method}", *data, *sizes, *rough, even)
    first, last = evaluations(user)
    assert last["eval_reward_low_on/left"] > first["eval_reward_high_on/left"]
    assert last["eval_reward_high_on/right"] < first["eval_reward_low_on/right"]
    assert max(row["staleness_max"] for row in user.steps()) == 1


@pytest.mark.full
@pytest.mark.parametrize("config", ["config.yaml", "ppo.yaml"])
def test_the_example_learns_to_reach_unseen_goals(user, config):
    made = shutil.ignore_patterns("runs", "model", "demonstrations")
    shutil.copytree(ROOT / "examples/robots", user.folder, ignore=made, dirs_exist_ok=True)
    subprocess.run([sys.executable, "make_data.py"], cwd=user.folder, check=True)
    user.call("warm_start.yaml")
    user.call(config, "run_dir=run")
    first, *_, last = evaluations(user)
    assert last["eval_reward"] >= first["eval_reward"] + 0.3

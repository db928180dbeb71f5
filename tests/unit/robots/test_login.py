"""A robot policy on the login node: its config, where its episodes begin, and its plan."""

import numpy as np
import pytest

from slurmrl.api.kinds import login_kind
from slurmrl.api.kinds.base import Trial
from slurmrl.api.login_node.checks import check_files
from slurmrl.cluster.needs import job_needs
from slurmrl.cluster.plan.memory import Hardware
from slurmrl.cluster.plan.placement import make_plan
from slurmrl.config.errors import BadInput
from slurmrl.config.load import dump_config, load_config, load_saved
from slurmrl.data.robots.rows import TaskStart
from slurmrl.data.store import Rows
from slurmrl.models.files import load_tokenizer_and_config
from slurmrl.models.robots.new import write_small_flow

CONFIG = """
model: {path: policy}
robot: {simulator: gymnasium}
data: {train: {tasks: [Pendulum-v1], initial_states: 4}}
cluster: {backend: local}
"""


def write_policy(folder, shapes):
    ones = {k: {"mean": np.zeros(s), "std": np.ones(s)} for k, s in shapes.items() if len(s) == 1}
    write_small_flow(folder, shapes, ones, width=8, depth=1)


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_policy(tmp_path / "policy", {"observation.state": (3,), "action": (1,)})
    (tmp_path / "config.yaml").write_text(CONFIG)
    return lambda *overrides: load_config(tmp_path / "config.yaml", overrides)


def prepare(config, folder, trial=Trial.NONE):
    check_files(config)
    return login_kind(config).prepare(config, folder, None, trial, None)


def starts(folder, split):
    rows = Rows(folder, split)
    return [TaskStart.of(rows[index]) for index in range(len(rows))]


def test_a_folder_tells_the_kind_and_for_a_name_on_the_hub_the_other_keys_do(load, tmp_path):
    assert load().model.kind == load("model.path=lab/arm").model.kind == "robot"
    (tmp_path / "frames/meta").mkdir(parents=True)
    (tmp_path / "frames/meta/info.json").touch()
    by_data = "robot.simulator=null", "data.train=frames", "algorithm.name=sft"
    assert load("model.path=lab/arm", *by_data).model.kind == "robot"
    assert load("model.path=lab/arm", *by_data, "data.train=lerobot/libero").model.kind == "robot"
    with pytest.raises(BadInput, match=r"Add model\.kind=robot"):
        load_tokenizer_and_config(tmp_path / "policy")
    (tmp_path / "policy/config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(BadInput, match=r"robot\.simulator does nothing here.* a language model"):
        load()
    with pytest.raises(BadInput, match=r"data\.train\.0\.tasks does nothing here"):
        load("robot.simulator=null", "rewards=[math]")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("robot.simulator=null", "robot.simulator is required"),
        ("robot.simulator=mine.py:make", "robot.simulator: there is no file /.*/mine.py"),
        ("algorithm.name=dapo", "must be one of sft, grpo, ppo"),
        ("algorithm.name=sft", "sft learns from the LeRobot data set at a path"),
        ("rewards=[math]", "rewards does nothing here"),
        ("algorithm.kl=0.1", "algorithm.kl does nothing here"),
        ("data.train.prompt_key=task", "data.train.0.prompt_key does nothing here"),
        ("rollout.temperature=0.5", "explores by robot.noise_level"),
        ("robot.executed_steps=9", "the policy's chunk of 8"),
        ("data.train.initial_states=null", "initial_states is required"),
        ("data.train.tasks=[a, a]", "names a twice"),
        ("data.train.path=starts.csv", "a file lists its own initial states"),
        ("data.train={name: mine}", "path or tasks is required"),
    ],
)
def test_a_slip_is_refused_before_any_work(load, override, message):
    with pytest.raises(BadInput, match=message):
        check_files(load(override))


def test_evaluation_has_unseen_states_of_trained_tasks_and_any_of_the_others(load, tmp_path):
    held = "data.eval=[{tasks: [b], initial_states: 2}, {tasks: [c], initial_states: 1}]"
    config = load("data.train.tasks=[a, b]", held)
    rows = prepare(config, tmp_path).rows
    assert starts(rows, "train") == [TaskStart(task, n) for n in range(4) for task in "ab"]
    assert starts(rows, "eval") == [TaskStart("b", 4), TaskStart("b", 5), TaskStart("c", 0)]
    assert (stored := Rows(rows, "train")).curves(1, stored[1]) == ["b"]
    # A resume that trains on more states keeps those of the evaluation, and leaves them out.
    (tmp_path / "saved.yaml").write_text(dump_config(config))
    prepare(load_saved(tmp_path / "saved.yaml", ["data.train.initial_states=7"]), tmp_path)
    assert [each.initial_state for each in starts(rows, "train") if each.task == "b"][3:] == [3, 6]


def test_a_file_lists_starts_and_their_instructions(load, tmp_path):
    text = "Task;Initial_State;Instruction\r\nreach ;7;\r\npush;2.0;Push it, gently\r\n"
    (tmp_path / "starts.csv").write_text(text, "utf-8-sig")
    rows = prepare(config := load("data.train=starts.csv"), tmp_path).rows
    assert starts(rows, "train") == [TaskStart("reach", 7), TaskStart("push", 2, "Push it, gently")]
    for line, message in (("push;-1;", "line 4: initial_state must be"), (";1;", "no 'task'")):
        (tmp_path / "starts.csv").write_text(text + line)
        with pytest.raises(BadInput, match=message):
            check_files(config)


def test_each_task_is_tried_in_the_simulator(load, tmp_path):
    assert prepare(load(), tmp_path, Trial.ROWS).facts.episode_steps == 200
    other = "data.eval={tasks: [MountainCarContinuous-v0], initial_states: 1}"
    with pytest.raises(BadInput, match=r"observation\.state has 3 numbers, but Mountain"):
        prepare(load(other), tmp_path, Trial.ROWS)


def test_what_only_the_nodes_may_have_is_a_warning_on_a_cluster(load, tmp_path):
    elsewhere = "robot.simulator_python=/on/the/nodes/python", "robot.simulators=17"
    with pytest.raises(BadInput, match="there is no program /on/the/nodes/python"):
        prepare(load(*elsewhere), tmp_path, Trial.ROWS)
    crowded, lacking = prepare(
        load(*elsewhere, "cluster.backend=slurm"), tmp_path, Trial.ROWS
    ).warnings
    assert "17 simulators would share 8 CPUs" in crowded and "the same on the nodes" in lacking
    with pytest.raises(BadInput, match="has no package libero"):
        prepare(load("robot.simulator=libero", "cluster.backend=slurm"), tmp_path, Trial.ROWS)


def test_an_initial_state_beyond_a_simulators_list_is_refused(load, tmp_path):
    (tmp_path / "few.py").write_text(
        "import gymnasium\n"
        "from slurmrl_simulators.gymnasium_env import GymnasiumSimulator\n"
        "GymnasiumSimulator.initial_states = 5\n"
        "def make(task): return gymnasium.make(task)"
    )
    held = "data.eval={tasks: [Pendulum-v1], initial_states: 2}"
    with pytest.raises(BadInput, match=r"data\.eval: Pendulum-v1 has the initial states 0 to 4"):
        prepare(load("robot.simulator=few.py:make", held), tmp_path, Trial.ROWS)


def test_the_plan_counts_the_frames_that_a_step_stores_and_the_simulators(load, tmp_path):
    cameras = {f"observation.images.{name}": (256, 256, 3) for name in ("front", "wrist")}
    write_policy(tmp_path / "policy", cameras | {"action": (7,)})
    batch = "trainer.prompts_per_step=64", "rollout.max_staleness=0", "cluster.gpus_per_node=8"
    facts = prepare(load(*batch), tmp_path).facts

    def needs(*overrides):
        config = load(*batch, "robot.max_steps=320", *overrides)
        return job_needs(config, facts, make_plan(config), tmp_path / "policy")

    frames = 64 * 8 * (320 // 8 + 1) * 2 * 256 * 256 * 3
    assert frames < needs().disk_bytes(0)[1] < 1.1 * frames
    assert needs("robot.executed_steps=4").disk_bytes(0)[1] > 1.9 * frames
    node = Hardware(80 << 30, host_bytes=48 << 30, can_grow=True)
    assert needs().judge(node).fits
    assert "robot.simulators=37" in needs("robot.simulators=128").judge(node).refusal

"""The commands around a robot policy's run, from its demonstrations to its report."""

import json
import shutil

import numpy as np
import pytest
from harness import SUPPORT, Project
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from tiny_robots import make_policy
from watching import assert_moves, dashboard_of, missing_browser, only_run

from slurmrl import api
from slurmrl.data.robots.lerobot import LeRobotSet
from slurmrl.data.robots.writing import RecordedEpisode, write_data_set

SFT = """
run_dir: sft
model: {path: policy}
data: {train: frames, eval_fraction: 0.2}
algorithm: {name: sft}
trainer: {steps: 2, prompts_per_step: 4, dtype: float32}
cluster: {backend: local, gpus_per_node: 0}
"""
RL = """
name: slider
run_dir: run
model: {path: sft}
robot: {simulator: 'slider.py:make', simulators: 2, max_steps: 8}
data:
  train: {tasks: [left, right], initial_states: 8}
  eval: [{tasks: [left], initial_states: 3}, {tasks: [unseen], initial_states: 2}]
rollout: {group_size: 4}
trainer: {steps: 2, prompts_per_step: 4, lr: 1e-3, dtype: float32}
eval: {every_steps: 1}
checkpoint: {every_steps: 1}
cluster: {backend: local, gpus_per_node: 0}
"""
SLIDER = """
import gymnasium, numpy as np

class Slider(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-9, 9, (1,))
    render_mode = "rgb_array"

    def __init__(self, task):
        self.side = -1 if task == "left" else 1

    def reset(self, seed=None, options=None):
        self.place, self.steps = np.float32([seed % 5 / 10]), 0
        return self.place, {}

    def step(self, action):
        self.place, self.steps = self.place + action, self.steps + 1
        has_arrived = self.steps == 6 and self.side * np.sin(9 * self.place[0]) > 0
        return self.place, 0, False, False, {"is_success": has_arrived}

    def render(self):
        return np.full((16, 16, 3), 25 * self.steps, np.uint8)

def make(task):
    if task not in ("left", "right", "unseen"):
        raise ValueError(f"there is no task {task}")
    return Slider(task)
"""


def losses(project):
    return [step["loss"] for step in project.steps()]


def test_sft_keeps_its_frames_whatever_becomes_of_their_source(tmp_path):
    source = shutil.copytree(SUPPORT / "lerobot_data/av1", tmp_path / "frames")
    make_policy(tmp_path / "policy", "small_flow", LeRobotSet(source).shapes)
    (tmp_path / "sft.yaml").write_text(SFT)
    (project := Project(tmp_path, "sft")).call("sft.yaml")
    for video in source.rglob("*.mp4"):
        video.write_bytes(bytes(video.stat().st_size))  # in place, which a hard link would share
    shutil.rmtree(source)
    project.call("verify", "sft")
    more = f"data.train=[{source}, {SUPPORT / 'lerobot_data/h264'}]"  # so it makes new rows
    project.call("resume", "sft", "trainer.steps=4", more)
    assert len(losses(project)) == 4 and np.isfinite(losses(project)).all()
    video = next((tmp_path / "sft/data").glob("*.mp4"))
    assert video.samefile(tmp_path / "sft/data-2" / video.name)
    video.write_bytes(b"")
    assert video.name in project.call("verify", "sft", expect=1).stderr


@pytest.fixture(scope="module")
def slider(tmp_path_factory):
    """A warm start and a stage of GRPO, whose simulator's file is gone afterwards."""
    folder = tmp_path_factory.mktemp("slider")
    random, keys = np.random.default_rng(0), ("observation.state", "action")
    episodes = ({key: random.normal(size=(6, 1)) for key in keys} for _ in range(5))
    write_data_set(folder / "frames", (RecordedEpisode("slide", each) for each in episodes), 10)
    make_policy(folder / "policy", "small_flow", dict.fromkeys(keys, (1,)))
    for name, text in {"sft.yaml": SFT, "config.yaml": RL, "slider.py": SLIDER}.items():
        (folder / name).write_text(text)
    (project := Project(folder)).call("sft.yaml")
    project.call("config.yaml")
    (folder / "slider.py").rename(folder / "moved.py")
    return project


@pytest.mark.full
def test_a_run_is_read_evaluated_forked_and_compared(slider):
    assert slider.status()["state"] == "completed"
    assert any(step["grad_norm"] for step in slider.steps())
    slider.call("verify", "run")
    during = [row for row in slider.lines("metrics") if "eval_reward" in row]
    assert len(during) == 3 and {"eval_reward_on/left", "eval_reward_on/unseen"} <= during[0].keys()
    assert {each["task"] for each in slider.lines("samples", "--json")} <= {"left", "right"}
    shown = slider.lines("samples", "--json", "--split=eval")
    assert [each["initial_state"] for each in shown[:5]] == [8, 9, 10, 0, 1]
    assert Image.open(shown[0]["images"][0]).n_frames > 1

    report = json.loads(slider.call("eval", "run", "--steps", "last", "--json").stdout)
    (last,) = report["checkpoints"]
    assert 0 < last["reward"]["mean"] == during[-1]["eval_reward"] < 1
    assert last["pass_on"]["unseen"]["high"] == during[-1]["eval_reward_high_on/unseen"]
    shorter = "eval", "run", "--steps", "last", "robot.max_steps=4", "--samples", "2"
    assert "  0.000 [0.000, 0.710]  unseen" in slider.call(*shorter).stdout
    unknown = "data.eval={tasks: [up], initial_states: 1}"
    assert "there is no task up" in slider.call("eval", "run", unknown, expect=2).stderr
    too_long = "eval", "run", "robot.executed_steps=5"
    assert "chunk of 4" in slider.call(*too_long, expect=2).stderr
    unlike_export = "resume", "run", "trainer.steps=3", "robot.executed_steps=2"
    assert "robot.executed_steps" in slider.call(*unlike_export, expect=2).stderr

    slider.call("fork", "run", "branch", "--step", "1", "robot.noise_level=0.3")
    assert "robot.noise_level" in slider.call("compare", "run", "branch").stdout
    slider.call("export", "run", "first", "--step", "1")
    card = (slider.folder / "first/README.md").read_text()
    assert "library_name: lerobot" in card and "sft and then grpo" in card and "`success`" in card
    assert (
        api.open_run(slider.run.root).evaluate(steps="0")["checkpoints"][0]["state"] == "completed"
    )


@pytest.mark.full
def test_a_warm_start_and_a_bare_policy_are_played_and_tried(slider):
    own = "robot.simulator=moved.py:make", "robot.max_steps=8"
    assert "robot.simulator=" in slider.call("eval", "sft", expect=2).stderr
    rows = "data.eval={tasks: [left], initial_states: 3, first_state: 8}"
    played = json.loads(slider.call("eval", "sft", *own, rows, "--json").stdout)["checkpoints"]
    before = next(row for row in slider.lines("metrics") if "eval_reward" in row)
    assert played[0]["reward"]["mean"] == before["eval_reward_on/left"]
    assert "5 prompts of left, unseen" in slider.call("eval", "policy", "config.yaml", *own).stdout
    tried = slider.call("try", "config.yaml", "model.path=policy", *own, "--prompts", "2").stdout
    assert "right, from initial state 0" in tried
    assert Image.open(slider.folder / "try-samples/row-1-1.webp").n_frames > 1
    refusal = slider.call("score", "config.yaml", played[0]["samples_file"], *own, expect=2)
    assert "only its simulator" in refusal.stderr


@pytest.mark.full
def test_episodes_play_in_the_report_and_in_mlflow(slider, require):
    require(missing_browser())
    slider.call("report", "run")
    with sync_playwright() as playwright, dashboard_of(slider, "run") as dashboard:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        (tab := browser.new_page()).goto((slider.folder / "report.html").as_uri())
        expect(tab.locator("#gallery img")).to_have_count(15)
        assert_moves(tab.locator("#gallery img").last)
        dashboard.stdout.readline()  # the link to the chart comes after the first sync
        run, _ = only_run(dashboard.address, "slider")
        place = f"experiments/{run.info.experiment_id}/runs/{run.info.run_id}/artifacts"
        tab = browser.new_page(viewport={"width": 2000, "height": 1800})  # for all of its rows
        tab.goto(f"{dashboard.page}#/{place}/evaluations.json")
        expect(videos := tab.locator("[role=cell] img")).to_have_count(15, timeout=60_000)
        assert_moves(videos.first)


LISTING_IMPORTS = """
import sys

class Listing:
    def find_spec(name, *details):
        with open({path!r}, "a") as file:
            print(name, file=file)

sys.meta_path.insert(0, Listing)
"""


def test_a_text_run_imports_nothing_of_robots(project):
    """Its config is still read against every key, among them the robots'."""
    project.inject(LISTING_IMPORTS.format(path=str(listing := project.folder / "imports")))
    project.call("config.yaml", "trainer.steps=1")
    names = set(listing.read_text().split())
    assert {"slurmrl.api.kinds.text", "slurmrl.trainers.loop", "slurmrl.rollout.worker"} <= names
    ours = {name for name in names if name.startswith("slurmrl.") and ".config." not in name}
    assert not {name for name in ours if "robot" in name or "simulators" in name}
    assert not names & {"gymnasium", "metaworld", "mujoco", "lerobot"}

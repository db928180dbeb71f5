"""Each vision-language-action model through SFT and RL, and out again as a policy's folder."""

import json

import numpy as np
import pytest
import torch
from harness import Project
from safetensors.torch import load_file, save_file
from tiny_robots import make_policy, seeded
from tiny_robots.comparing import assert_as_in_lerobot, in_lerobot, inputs_of
from tiny_robots.seeded import ACTION, FRONT, SEEDS, STATE, WRIST

from slurmrl.config.schema import Config
from slurmrl.data.robots.writing import RecordedEpisode, write_data_set
from slurmrl.models.export import read_masters
from slurmrl.models.robots import read_policy
from slurmrl.models.robots.export import trained_at
from slurmrl.models.robots.loading import load_robot_policy
from slurmrl.protocol.weights.checkpoints import sealed_checkpoints

SFT = """
run_dir: sft
model: {path: policy}
data: {train: frames}
algorithm: {name: sft}
trainer: {steps: 2, prompts_per_step: 4, lr: 1e-2, dtype: float32}
cluster: {backend: local, gpus_per_node: 0}
"""
RL = """
run_dir: run
model: {path: policy}
robot: {simulator: 'arm.py:make', simulators: 2, max_steps: 8, micro_batch: 3}
data: {train: {tasks: [lift it], initial_states: 8}}
algorithm: {name: ppo, minibatches: 1}
trainer: {steps: 3, prompts_per_step: 5, lr: 1e-3, dtype: float32}
cluster: {backend: local, gpus_per_node: 0}
"""
ARM = """
import gymnasium, numpy as np

class Arm(gymnasium.Env):
    action_space = gymnasium.spaces.Box(-9, 9, (7,))

    def reset(self, seed=None, options=None):
        self.random, self.succeeds = np.random.default_rng(seed), seed % 2 == 0
        return self.step(None)[0], {}

    def step(self, action):
        pixels = self.random.integers(256, size=(3, 24, 24, 3), dtype=np.uint8)
        seen = {"pixels": dict(zip(["top", "front", "wrist"], pixels))}
        seen["agent_pos"] = self.random.standard_normal(8, np.float32)
        return seen, 0, False, False, {"is_success": self.succeeds}

def make(task):
    return Arm()
"""
LORA, SHARDED = ["lora.rank=2"], ["trainer.cpu_ranks=2", "trainer.zero_stage=3"]
full = pytest.mark.full


@pytest.fixture
def folder(tmp_path):
    for name, text in {"sft.yaml": SFT, "rl.yaml": RL, "arm.py": ARM}.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def write_frames(folder, cameras):
    random = seeded.generator("frames")
    frames = {key: 3 + 2 * random.standard_normal((20, n)) for key, n in seeded.SIZES.items()}
    frames |= {key: random.integers(256, size=(20, 24, 24, 3), dtype="u1") for key in cameras}
    write_data_set(folder / "frames", [RecordedEpisode("lift it", frames)], 10)
    return frames


def assert_export_is_what_trained(run, source):
    """It acts as the trainer's policy did, and all else in it is as it came."""
    config, checkpoint = run.first_config(), run.checkpoints / sealed_checkpoints(run)[-1]
    trained = load_robot_policy(read_policy(run.model), config)
    first = trained.act(inputs_of(trained), SEEDS, [True] * 3)
    masters = {n: each for n, each in read_masters(checkpoint) if not n.startswith("critic.")}
    assert not trained.load_state_dict(masters, strict=False).unexpected_keys
    exported = load_robot_policy(read_policy(run.export), config.with_values({"lora.rank": None}))
    wanted, found = (p.score(inputs_of(p), first.record)[0].detach() for p in (trained, exported))
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=1e-4)
    assert np.abs(found.numpy() - first.log_probs).max() > 0.02
    before, after = (load_file(each / "model.safetensors") for each in (source, run.export))
    assert before.keys() == after.keys()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    adapted = {name.replace("lora_B.default.", "") for name in masters if "lora_A" not in name}
    assert changed <= {trained.folder.tensors[name].name for name in adapted}
    is_frozen = not config.lora.is_on and not config.robot.train_backbone
    assert any(name.startswith(trained.folder.backbone) for name in changed) != is_frozen


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("smolvla", LORA),
        pytest.param("pi05", [], marks=full),
        pytest.param("smolvla", [*SHARDED, *LORA], marks=full),
        pytest.param("pi05", [*SHARDED, "robot.train_backbone=true"], marks=full),
        pytest.param("openvla_oft", [*SHARDED, *LORA, "rollout.temperature=1.6"], marks=full),
        pytest.param(
            "openvla_oft", ["trainer.cpu_ranks=2", "robot.train_backbone=true"], marks=full
        ),
    ],
)
def test_workers_follow_what_trains_and_the_export_has_it(folder, name, overrides):
    make_policy(folder / "policy", name)
    (project := Project(folder)).call("rl.yaml", *overrides)
    assert [step["logprob_gap"] < 1e-4 for step in project.steps()] == [True] * 3
    assert_export_is_what_trained(project.run, folder / "policy")
    project.call("verify", "run")


@full
@pytest.mark.parametrize("name", ["smolvla", "pi05"])
def test_a_base_model_that_learnt_from_a_data_set_loads_in_lerobot(folder, name):
    """With its adapter merged, the data's statistics, and the run's number of steps."""
    for file in make_policy(folder / "policy", name).glob("policy_*.safetensors"):
        save_file({}, file)
    frames = write_frames(folder, seeded.SEEN)
    (project := Project(folder, "sft")).call("sft.yaml", *LORA, "robot.denoising_steps=2")
    assert_export_is_what_trained(project.run, folder / "policy")
    exported = read_policy(project.run.export)
    assert [*exported.cameras] == [FRONT, WRIST] and exported.settings[exported.steps_key] == 2
    for key in (STATE, ACTION):
        assert np.abs(exported.scalings[key].normalize(frames[key]).mean(0)).max() < 0.5
    in_lerobot("act", project.run.export, results := folder / "results.json")
    policy = load_robot_policy(exported, Config())
    assert_as_in_lerobot(policy, json.loads(results.read_text()))


@full
@pytest.mark.parametrize("trained", [[], ["robot.train_backbone=true"]])
@pytest.mark.parametrize("name", ["smolvla", "pi05", "openvla_oft"])
def test_sharded_and_recomputed_layers_get_the_gradient_of_one_rank(folder, name, trained):
    make_policy(folder / "policy", name)
    write_frames(folder, [FRONT, WRIST])
    norms = []
    for run, layout in (("one", []), ("two", [*SHARDED, "trainer.activation_checkpointing=true"])):
        (project := Project(folder, run)).call("sft.yaml", f"run_dir={run}", *trained, *layout)
        norms.append([step["grad_norm"] for step in project.steps()])
    assert len(norms[0]) == 2 and norms[1] == pytest.approx(norms[0], rel=1e-3)


@full
def test_a_young_adapter_survives_bfloat16_and_its_run_stands_for_a_whole_policy(folder):
    file = make_policy(folder / "policy", "smolvla") / "model.safetensors"
    save_file({name: each.bfloat16() for name, each in load_file(file).items()}, file)
    write_frames(folder, [FRONT])
    head = "trainer.freeze=[lm_expert, 'action_*_proj', 'action_time_*']"
    (project := Project(folder, "sft")).call("sft.yaml", *LORA, head, "trainer.lr=1e-4")
    run, exported = project.run, read_policy(project.run.export).tensors
    checkpoint = run.checkpoints / sealed_checkpoints(run)[-1]
    first, last = (dict(trained_at(run, each)) for each in (None, checkpoint))
    assert all(torch.equal(last[name], exported[name].read()) for name in first)
    masters = dict(read_masters(checkpoint))

    def change(name):
        down, up = (masters[name.replace("weight", f"lora_{p}.default.weight")] for p in "AB")
        return 2 * up @ down

    def share_kept(merged):
        kept = sum(((merged(n).float() - first[n].float()) * change(n)).sum() for n in first)
        return kept / sum(change(name).square().sum() for name in first)

    assert share_kept(last.get) == pytest.approx(1, abs=0.15)
    assert share_kept(lambda name: (first[name] + change(name)).bfloat16()) < 0.7
    project.call(
        "eval",
        "sft",
        "--steps",
        "0,last",
        "robot.simulator=arm.py:make",
        "robot.max_steps=4",
        "data.eval={tasks: [a], initial_states: 2}",
    )
    project.call("try", "rl.yaml", "model.path=sft", "--prompts", "1")

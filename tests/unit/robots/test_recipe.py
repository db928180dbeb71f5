"""The recipe of examples/libero, on a π0.5 of the real shapes."""

import json

import pytest
from harness import ROOT, Project
from published.real_sizes import write_headers
from tiny_robots import WRITTEN, make_policy

SHAPES = {f"observation.images.{name}": (256, 256, 3) for name in ("image", "image2")}
SHAPES |= {"observation.state": (8,), "action": (7,)}
LIKE_LIBERO = """
import gymnasium, numpy

class Arm(gymnasium.Env):
    cameras = dict.fromkeys(["image", "image2"], gymnasium.spaces.Box(0, 255, (256, 256, 3), "u1"))
    observation_space = gymnasium.spaces.Dict(
        agent_pos=gymnasium.spaces.Box(-1, 1, (8,)), pixels=gymnasium.spaces.Dict(cameras)
    )
    action_space = gymnasium.spaces.Box(-1, 1, (7,))

    def reset(self, seed=None, options=None):
        return self.observation_space.sample(), {}

def make(task):
    return Arm()
"""


def make_hollow_pi05(folder):
    """Its files of weights are holes, and so take no room."""
    make_policy(folder, "pi05", SHAPES, chunk_size=50, max_state_dim=32, max_action_dim=32)
    (folder / "model.safetensors").unlink()
    tensors = {
        name.replace("#", str(layer)): ("BF16", shape)
        for name, shape, layers in json.loads((WRITTEN / "pi05-3b.json").read_text())
        for layer in range(layers)
    }
    write_headers(folder, tensors)
    return folder


@pytest.mark.parametrize("trained", [[], pytest.param(["lora.rank=32"], marks=pytest.mark.full)])
def test_the_recipe_for_pi05_passes_check(tmp_path, trained):
    """An environment with LIBERO's shapes stands in for it, since it needs a Python of its own."""
    (tmp_path / "arm.py").write_text(LIKE_LIBERO)
    own = [f"model.path={make_hollow_pi05(tmp_path / 'model')}", "cluster.gpu_type=h100", "--json"]
    own += ["robot.simulator=arm.py:make", "robot.max_steps=520", *trained]
    project = Project(tmp_path, env={"PATH": "/nonexistent"})
    report = json.loads(project.call("check", ROOT / "examples/libero/pi05.yaml", *own).stdout)
    assert report["fits"] and (report["rows"], report["eval_rows"]) == (400, 100)
    assert round(report["parameters"] / 1e9, 1) == 3.2

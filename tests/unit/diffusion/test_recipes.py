"""The recipes of examples/generators, on pipelines of the real shapes."""

import json

import pytest
from harness import ROOT, Project
from PIL import Image
from tiny_diffusion.real_sizes import make_hollow_pipeline

REWARDS = "def flat(**columns): return [0.0] * len(columns['prompts'])"


@pytest.mark.parametrize(
    ("recipe", "name", "billions"),
    [
        ("sd35_medium", "stable-diffusion-3.5-medium", 2.47),
        pytest.param("wan_1.3b", "Wan2.1-T2V-1.3B", 1.42, marks=pytest.mark.full),
        ("wan_14b_sft", "Wan2.1-T2V-14B", 14.29),
    ],
)
def test_each_recipe_passes_check(tmp_path, recipe, name, billions):
    """A function stands in for PickScore, which would be a download of gigabytes."""
    model, is_sft = make_hollow_pipeline(tmp_path / "model", name), recipe.endswith("sft")
    Image.new("RGB", (8, 8)).save(tmp_path / "frame.png")
    rows = [{"prompt": f"say {number}", "video": ["frame.png"] * 81} for number in range(100)]
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "rewards.py").write_text(REWARDS)
    own = [f"model.path={model}", "data.train=train.jsonl", "cluster.gpu_type=h100", "--json"]
    own += [] if is_sft else ["rewards=[{fn: 'rewards.py:flat'}]"]
    project = Project(tmp_path, env={"PATH": "/nonexistent"})
    report = json.loads(
        project.call("check", ROOT / f"examples/generators/{recipe}.yaml", *own).stdout
    )
    assert report["fits"] and round(report["parameters"] / 1e9, 2) == billions

"""Whole runs of DiffusionNFT and DDRL, and of the averages that a run keeps of its weights."""

import json

import pytest
import torch
from harness import Project
from PIL import Image
from safetensors.torch import load_file
from tiny_diffusion import make_pipeline

from slurmrl.protocol.run.directory import Run
from slurmrl.tracking import history

CONFIG = """
run_dir: run
model: {path: %s}
data: {train: train.jsonl, eval: eval.jsonl}
rewards: [{fn: 'rewards.py:red'}]
diffusion: {height: 8, width: 8, steps: 3, eval_steps: 2, micro_batch: 4, ema: 0.2}
rollout: {group_size: 3}
trainer: {steps: 3, prompts_per_step: 2, lr: 1e-3, dtype: float32}
eval: {every_steps: 2}
checkpoint: {every_steps: 1, keep: 3}
tracking: {samples: all}
cluster: {backend: local, gpus_per_node: 0}
"""
REWARDS = """
import numpy as np

def red(images):
    return [np.asarray(image)[..., 0].mean() / 255 for image in images]
"""
NFT = ["algorithm.name=nft", "diffusion.lag=0.6", "diffusion.lag_steps=2"]
WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
LAYOUTS = {
    "zero 1": ["trainer.zero_stage=1", "trainer.dtype=bfloat16"],
    "zero 2, lora": ["trainer.zero_stage=2", "lora.rank=3"],
    "zero 2, offloaded": ["trainer.zero_stage=2", "trainer.offload_optimizer=true"],
    "zero 3": ["trainer.zero_stage=3"],
    "zero 3, lora": ["trainer.zero_stage=3", "lora.rank=3", "trainer.dtype=bfloat16"],
    "zero 3, offloaded": ["trainer.zero_stage=3", "trainer.offload_optimizer=true"],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_pipeline(tmp_path_factory.mktemp("pipeline"))


@pytest.fixture
def painter(tmp_path, model):
    rows = [{"prompt": f"say {number}", "image": f"{number}.png"} for number in range(6)]
    for number in range(6):
        Image.new("RGB", (12, 10), (40 * number, 0, 99)).save(tmp_path / f"{number}.png")
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "eval.jsonl").write_text('{"prompt": "say"}')
    (tmp_path / "config.yaml").write_text(CONFIG % model)
    (tmp_path / "rewards.py").write_text(REWARDS)
    return Project(tmp_path)


def saved(project, step):
    """The newest checkpoint of a step, by part and then by parameter."""
    folder, parts = max(project.run.checkpoints.glob(f"*-step-{step:06}")), {}
    for key, tensor in load_file(folder / "state.safetensors").items():
        part, _, name = key.partition("/")
        parts.setdefault(part, {})[name] = tensor
    return parts


def scores(project):
    return {r["step"]: r["eval_reward"] for r in project.lines("metrics") if "eval_reward" in r}


def assert_averages_follow(project, **decays):
    before, after = saved(project, 2), saved(project, 3)
    for part, decay in decays.items():
        old, new = before[part], after["weight"]
        wanted = {name: decay * old[name] + (1 - decay) * new[name] for name in new}
        torch.testing.assert_close(after[part], wanted, atol=1e-7, rtol=1e-6)
        assert max((wanted[name] - new[name]).abs().max() for name in new) > 1e-5


def assert_resume_is_exact(project):
    unbroken, curve = saved(project, 3), scores(project)
    exported = {path: path.read_bytes() for path in project.run.export.rglob("*.safetensors")}
    project.call("resume", "run", "--from-step", "1")
    assert [row["attempt"] for row in project.steps()] == [1, 3, 3]
    torch.testing.assert_close(saved(project, 3), unbroken, atol=0, rtol=0)
    assert exported and all(path.read_bytes() == content for path, content in exported.items())
    assert scores(project) == curve
    project.call("verify", "run")


def test_nft_samples_from_its_lagging_copy_exports_its_ema_and_resumes_exactly(painter):
    painter.call("config.yaml", *NFT, "algorithm.minibatches=1")
    assert_averages_follow(painter, lagging=0.6, ema=0.2)
    last = saved(painter, 3)
    published = load_file(painter.run.weights / "1-v000003/model.safetensors")
    for found, part in ((published, "lagging"), (load_file(painter.run.export / WEIGHTS), "ema")):
        assert all(torch.equal(found[name], tensor) for name, tensor in last[part].items())
    first, *later = (row["lag_gap"] for row in painter.steps())
    assert first == 0 < min(later)
    assert_resume_is_exact(painter)


def test_ddrl_adds_its_sft_term_to_an_adapters_loss(painter):
    options = ["algorithm.name=ddrl", "lora.rank=2", "diffusion.sft_weight=0.5", "trainer.steps=2"]
    painter.call("config.yaml", *options, "algorithm.minibatches=1")
    for row in painter.steps():
        # With a ratio of 1, the clipped loss is the mean advantage, which is 0.
        assert row["loss"] == pytest.approx(0.5 * row["sft_loss"], abs=1e-5)
        assert row["logprob_gap"] < 1e-5 and row["sft_loss"] > 0.1
    assert list(scores(painter)) == [0, 2]
    painter.assert_each_prompt_trained_once(steps=2, prompts=2, group=3)


@pytest.mark.full
@pytest.mark.parametrize("method", [NFT, ["algorithm.name=sft", "rewards=[]"]], ids=["nft", "sft"])
def test_an_evaluation_scores_what_is_exported(painter, method):
    config = painter.folder / "config.yaml"
    if "rewards=[]" in method:
        config.write_text(config.read_text().replace("steps: 3, eval_steps: 2, ", ""))
        method = [*method, "data.eval=train.jsonl"]
    painter.call("config.yaml", *method, "trainer.lr=0.01")
    painter.call(
        "config.yaml", *method, "model.path=run/export", "run_dir=again", "trainer.steps=1"
    )
    name = "eval_loss" if "rewards=[]" in method else "eval_reward"
    ours, theirs = (
        [row[name] for row in history.metrics(Run(painter.folder / run)) if name in row]
        for run in ("run", "again")
    )
    assert ours[0] != ours[-1] == theirs[0]


@pytest.mark.full
def test_a_fork_to_nft_begins_its_averages_at_the_checkpoint(painter):
    painter.call("config.yaml", "algorithm.name=flow_grpo", "diffusion.ema=null", "run_dir=parent")
    refusal = painter.call("fork", "parent", "run", "algorithm.name=ddrl", expect=2).stderr
    assert "cannot go from flow_grpo to ddrl" in refusal
    painter.call("fork", "parent", "run", "--step", "2", *NFT, "diffusion.ema=0.2")
    start, last = saved(painter, 2)["weight"], saved(painter, 3)
    for part, decay in (("lagging", 0.6), ("ema", 0.2)):
        wanted = {name: new.lerp(start[name], decay) for name, new in last["weight"].items()}
        torch.testing.assert_close(last[part], wanted, atol=1e-7, rtol=1e-6)


@pytest.mark.full
@pytest.mark.parametrize("method", ["nft", "ddrl"])
def test_a_video_model_trains_from_first_frames(painter, method):
    row = {"prompt": "say", "video": [f"{number}.png" for number in range(5)]}
    (painter.folder / "clips.jsonl").write_text(json.dumps(row))
    (painter.folder / "rewards.py").write_text(REWARDS.replace("images", "videos"))
    wan = make_pipeline(painter.folder / "wan", "wan_from_frame")
    options = [f"model.path={wan}", "data={train: clips.jsonl}", "data.eval=null", "lora.rank=2"]
    options += ["diffusion.frames=5", "diffusion.height=16", "diffusion.width=16"]
    painter.call("config.yaml", f"algorithm.name={method}", *options)
    assert [row["grad_norm"] > 0 for row in painter.steps()] == [True] * 3


@pytest.mark.full
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("method", ["flow_grpo", "nft", "ddrl diffusion.sft_weight=1e-4"])
def test_a_reward_raises_the_score_and_its_negation_lowers_it(painter, method, sign):
    sizes = ["trainer.steps=16", "rollout.group_size=16", "diffusion.micro_batch=48"]
    sizes += ["diffusion.guidance=1", "eval.samples=16", "eval.every_steps=16"]
    rewards = [f"rewards.0.weight={sign}", "eval.rewards=[{fn: 'rewards.py:red'}]"]
    painter.call(
        "config.yaml", *f"algorithm.name={method}".split(), "trainer.lr=0.01", *sizes, *rewards
    )
    before, after = scores(painter).values()
    assert sign * (after - before) > 0.02


@pytest.mark.full
@pytest.mark.parametrize("layout", LAYOUTS)
def test_sharded_averages_resume_exactly(painter, layout):
    """Nine items an update leave one of the two ranks an empty micro-batch."""
    sizes = ["trainer.cpu_ranks=2", "diffusion.micro_batch=1"]
    painter.call("config.yaml", *NFT, *sizes, *LAYOUTS[layout])
    assert_averages_follow(painter, lagging=0.6, ema=0.2)
    assert_resume_is_exact(painter)


@pytest.mark.full
@pytest.mark.parametrize("method", [NFT, ["algorithm.name=ddrl"]], ids=["nft", "ddrl"])
def test_a_checkpoint_goes_on_alike_under_another_layout(painter, method):
    painter.call("config.yaml", *method, "diffusion.micro_batch=1")
    alone = painter.steps()
    painter.call("resume", "run", "--from-step", "1", "trainer.cpu_ranks=2", "trainer.zero_stage=3")
    for ours, theirs in zip(painter.steps()[1:], alone[1:], strict=True):
        names = {"reward", "grad_norm", "lag_gap", "sft_loss", "kl"} & ours.keys()
        assert {n: ours[n] for n in names} == pytest.approx({n: theirs[n] for n in names}, rel=0.01)
    assert_averages_follow(painter, ema=0.2)

"""Whole runs of a tiny diffusers pipeline, as a user starts them."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline
from harness import Project
from PIL import Image
from safetensors.torch import load_file, save_file
from tiny_diffusion import make_pipeline

CONFIG = """
run_dir: run
model: {path: %s}
data: {train: train.jsonl, eval: eval.jsonl}
algorithm: {name: sft}
diffusion: {height: 8, width: 8, micro_batch: 3}
trainer: {steps: 2, prompts_per_step: 4, lr: 1e-3, dtype: float32}
cluster: {backend: local, gpus_per_node: 0}
"""
REWARDS = """
import numpy as np

def red(images):
    return [np.asarray(image)[..., 0].mean() / 255 for image in images]

def motion(videos):
    return [np.abs(np.diff(np.array(frames, float), axis=0)).mean() / 255 for frames in videos]
"""
FLOW_GRPO = [
    "algorithm.name=flow_grpo", "rewards=[{fn: 'rewards.py:red'}]", "rollout.group_size=2",
    "diffusion.steps=4", "diffusion.eval_steps=2", "diffusion.window=2",
    "diffusion.sampling_batch=3", "tracking.samples=all",
]  # fmt: skip
WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_pipeline(tmp_path_factory.mktemp("pipeline"))


@pytest.fixture
def painter(tmp_path, model):
    for split, numbers in (("train", range(8)), ("eval", range(8, 10))):
        rows = [{"prompt": f"say {number}", "image": f"{number}.png"} for number in numbers]
        (tmp_path / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        for number in numbers:
            Image.new("RGB", (12, 10), (25 * number, 0, 99)).save(tmp_path / f"{number}.png")
    (tmp_path / "config.yaml").write_text(CONFIG % model)
    (tmp_path / "rewards.py").write_text(REWARDS)
    return Project(tmp_path)


def load(folder):
    pipeline = DiffusionPipeline.from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def paint(pipeline):
    size, noise = {"height": 8, "width": 8}, torch.Generator().manual_seed(0)
    return pipeline("say", num_inference_steps=2, generator=noise, output_type="np", **size).images


def assert_resume_is_exact(painter, *options):
    painter.call("config.yaml", *options, "checkpoint.every_steps=1")
    unbroken = {path: path.read_bytes() for path in painter.run.export.rglob("*.safetensors")}
    painter.call("resume", "run", "--from-step", "1")
    assert [row["attempt"] for row in painter.steps()] == [1, 3]
    assert unbroken and all(path.read_bytes() == content for path, content in unbroken.items())
    painter.call("verify", "run")


def test_sft_resumes_exactly_and_its_export_loads_in_diffusers(painter, model):
    assert_resume_is_exact(painter)
    first, last = (row["eval_loss"] for row in painter.lines("metrics") if "eval_loss" in row)
    assert last < first
    trained = load(painter.run.export).transformer.state_dict()
    assert not torch.equal(
        trained["proj_out.weight"], load_file(model / WEIGHTS)["proj_out.weight"]
    )
    assert "library_name: diffusers" in (painter.run.export / "README.md").read_text()


def test_flow_grpo_trains_an_adapter_that_diffusers_loads(painter, model):
    painter.call("config.yaml", *FLOW_GRPO, "lora.rank=2", "trainer.lr=0.01")
    first, second = painter.steps()
    # The second step's samples are the trained adapter's, so the worker has followed it.
    assert max(first["logprob_gap"], second["logprob_gap"]) < 1e-5 < second["kl"]
    assert [row["step"] for row in painter.lines("metrics") if "eval_reward" in row] == [0, 2]
    painter.assert_each_prompt_trained_once(steps=2, group=2)
    sample = painter.lines("samples", "--json")[0]
    assert Image.open(*sample["images"]).size == (8, 8)

    painter.call("export", "run", "merged", "--merge")
    before = paint(adapted := load(model))
    adapted.load_lora_weights(painter.run.export, weight_name="pytorch_lora_weights.safetensors")
    after = paint(adapted)
    assert np.abs(paint(load(painter.folder / "merged")) - after).max() < 1e-4
    assert np.abs(before - after).max() > 1e-3

    (evaluated,) = json.loads(painter.call("eval", "run", "--json").stdout)["checkpoints"]
    start, end = painter.lines("samples", "--json", "--split", "eval", "--row", "1")
    after_the_run = json.loads(Path(evaluated["samples_file"]).read_text().splitlines()[1])
    assert after_the_run["reward"] == pytest.approx(end["reward"], abs=3e-4)
    assert end["reward"] != pytest.approx(start["reward"], abs=1e-3)
    assert Image.open(*after_the_run["images"]).size == Image.open(*end["images"]).size == (8, 8)


@pytest.mark.full
def test_flow_grpo_on_all_weights_and_two_sharded_ranks_resumes_exactly(painter):
    ranks = ["trainer.cpu_ranks=2", "trainer.zero_stage=3", "trainer.activation_checkpointing=0.5"]
    assert_resume_is_exact(painter, *FLOW_GRPO, *ranks, "diffusion.noise=cps")
    last = painter.steps()[-1]
    assert last["logprob_gap"] < 1e-6 and last["kl"] > 0


@pytest.mark.full
def test_a_video_model_is_scored_on_its_frames_in_bfloat16(painter):
    wan = make_pipeline(painter.folder / "wan", "wan")
    video = ["diffusion.frames=5", "diffusion.height=16", "diffusion.width=16", f"model.path={wan}"]
    options = ["rewards=[{fn: 'rewards.py:motion'}]", "trainer.dtype=bfloat16", "algorithm.kl=0"]
    painter.call("config.yaml", *FLOW_GRPO, *video, *options)
    assert all(row["reward"] > 0 and row["grad_norm"] > 0 for row in painter.steps())
    video = Image.open(*painter.lines("samples", "--json")[0]["images"])
    assert (video.size, video.n_frames) == ((16, 16), 5)


@pytest.mark.full
def test_a_pretrained_scorer_on_a_reward_node_agrees_with_one_beside_the_worker(painter):
    clip = {"fn": "clip", "args": {"path": "google/siglip-base-patch16-224"}}
    rewards = [clip | {"name": "served", "service": True}, clip | {"name": "local"}]
    painter.call("config.yaml", *FLOW_GRPO, f"rewards={json.dumps(rewards)}")
    scores = [sample["rewards"] for sample in painter.lines("samples", "--json")]
    served, local = ([each[name] for each in scores] for name in ("served", "local"))
    assert served == pytest.approx(local, abs=1e-5) and np.std(served) > 1e-3
    assert all(row["grad_norm"] > 0 for row in painter.steps())


@pytest.mark.full
@pytest.mark.parametrize("family", ["flux", "wan"])
def test_worker_and_sharded_ranks_agree_on_an_adapter(painter, family):
    """Three moves an update leave one of the two ranks an empty micro-batch."""
    model = [f"model.path={make_pipeline(painter.folder / 'other', family)}", "lora.rank=2"]
    sizes = ["diffusion.height=16", "diffusion.width=16", "diffusion.window=1"]
    sizes += ["diffusion.micro_batch=1", "rollout.group_size=3", "trainer.prompts_per_step=2"]
    ranks = ["trainer.cpu_ranks=2", "trainer.zero_stage=3"]
    painter.call("config.yaml", *FLOW_GRPO, *model, *sizes, *ranks)
    last = painter.steps()[-1]
    assert last["logprob_gap"] < 1e-5 and last["kl"] > 0


@pytest.mark.full
def test_eval_samples_from_an_sft_run_and_from_a_bare_model(painter):
    def reward(*arguments):
        given = ["rewards=[rewards.py:red]", "diffusion.eval_steps=2", "diffusion.guidance=2"]
        report = json.loads(painter.call("eval", *arguments, *given, "--json").stdout)
        assert (report["denoising_steps"], report["guidance"]) == (2, 2)
        return report["checkpoints"][-1]["reward"]["mean"]

    painter.call("config.yaml")
    assert "'rewards=[ocr]'" in painter.call("eval", "run", expect=2).stderr
    error = painter.call("eval", "run", "rewards=[rewards.py:motion]", expect=2).stderr
    assert "the policy makes images" in error
    exported = reward("run/export", "config.yaml", "algorithm.name=nft", "diffusion.nft_beta=0.5")
    assert reward("run", "--steps=last") == exported != reward("run", "--steps=0")


def test_a_model_that_no_step_could_train_ends_the_run_at_once(painter, tmp_path):
    broken = make_pipeline(tmp_path / "broken")
    weights = load_file(broken / WEIGHTS)
    weights["proj_out.weight"][0, 0] = torch.nan
    save_file(weights, broken / WEIGHTS)
    failed = painter.call("config.yaml", f"model.path={broken}", expect=1)
    assert "gradient is not finite even where the loss is 0" in failed.stderr
    assert not painter.run.attempt(2).folder.exists()

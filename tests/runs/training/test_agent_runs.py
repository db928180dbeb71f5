"""Whole runs with tools, an agent, images and experts; and each again from halfway."""

import json
import shutil

import pytest
import tiny
import tiny_chat
import torch
from harness import DELTAS, Project, call_warm
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

from slurmrl.models.images import Picture
from slurmrl.protocol.weights.manifest import read_manifest

CODE = """
import openai, random

def locker(number: int):
    return "hat"

def by_place(completions, **columns):
    return list(range(len(completions)))

def agent(row):
    client, messages = openai.OpenAI(), row["prompt"]
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    for _ in range(2):
        reply = client.chat.completions.create(model="m", messages=messages).choices[0].message
        messages = [*messages, reply, {"role": "user", "content": "and?"}]
    return random.random()
"""
IMAGES = ["model.path=seeing", "data.train=images.jsonl", "data.eval=images.jsonl"]
RUNS = {
    "tools": [
        "model.path=caller",
        "data={train: lockers.jsonl, eval: lockers.jsonl}",
        "environment={tools: [own.py:locker], discount: 0.9}",
        "trainer.lr=1e-4",
        "algorithm={baseline: none, scale: none}",  # or equal episodes would cancel out
    ],
    "agent": [
        *IMAGES,
        "environment.agent=own.py:agent",
        "trainer.freeze=[vision_model]",
        "rewards=[]",
    ],
    "images": [*IMAGES, "lora.rank=4", "algorithm.kl=0.1"],
    "sft": [*IMAGES, "algorithm.name=sft", "rewards=[]"],
    "experts": [
        "model.path=moe",
        "trainer={cpu_ranks: 2, zero_stage: 3, router_balance: 0.01}",
        "trainer.freeze=[embed_tokens, self_attn, '*norm']",
        *DELTAS,
    ],
}
RESUMED = ["tools", "images"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, model):
    folder = tiny.make_project(tmp_path_factory.mktemp("agents"), model)
    tiny_chat.make_caller(folder / "caller")
    tiny_chat.make_seeing_model(folder / "seeing")
    tiny.make_model(folder / "moe", "qwen3_moe", num_experts=128, num_experts_per_tok=2,
                    moe_intermediate_size=32)  # fmt: skip
    tiny_chat.noise(0).save(folder / "a.png")
    rows = [{"prompt": "what", "answer": "fog", "image": name} for name in ("a.png", None)]
    (folder / "images.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "lockers.jsonl").write_text(json.dumps({"prompt": tiny_chat.QUESTION}))
    (folder / "own.py").write_text(CODE)
    usual = ["trainer={steps: 3, lr: 3e-3, prompts_per_step: 2}", "rewards=[own.py:by_place]"]
    usual += ["rollout={max_staleness: 0, group_size: 2}", "checkpoint={every_steps: 1, keep: 9}"]
    output = call_warm(
        folder, [["config.yaml", *usual, *o, f"run_dir={n}"] for n, o in RUNS.items()]
    )
    (folder / "own.py").unlink()  # each run has its own copy
    for name in RESUMED:
        shutil.copytree(folder / name, folder / f"{name}-again")
    jobs = [["resume", f"{name}-again", "--from-step=2"] for name in RESUMED]
    output += call_warm(folder, [*jobs, ["eval", "tools", "--steps=3"]])
    assert "== status" not in output, output
    (folder / "output").write_text(output)
    return lambda name: Project(folder, name)


@pytest.mark.parametrize("name", RUNS)
def test_each_trains_and_agrees_with_its_sampler(runs, name):
    steps = runs(name).steps()
    assert [row["grad_norm"] > 0 for row in steps] == [True] * 3
    assert name == "sft" or max(row["logprob_gap"] for row in steps) < 1e-4


@pytest.mark.parametrize("name", RESUMED)
def test_each_resumes_exactly(runs, name):
    straight, resumed = (
        read_manifest(max(runs(each).run.checkpoints.glob("*-step-000003")))
        for each in (name, f"{name}-again")
    )
    assert straight.shards == resumed.shards
    assert runs(f"{name}-again").steps()[-1]["attempt"] == 3


def test_samples_show_whole_conversations_with_tool_calls_and_images(runs):
    text = runs("tools").call("samples", "tools").stdout
    assert '>>> assistant: locker({"number": 7})\ntool: hat\nassistant: hat' in text
    assert runs("tools").steps()[0]["tool_calls"] > 0.5
    sample = next(each for each in runs("agent").lines("samples", "--json") if "images" in each)
    picture = Picture((runs("agent").folder / "a.png").read_bytes())
    assert [each["role"] for each in sample["conversation"]] == ["user", "assistant"] * 2
    assert sample["conversation"][0]["content"][0] == {"type": "image", "image": picture.name}
    assert sample["images"] == [str(path := runs("agent").run.images / picture.name)]
    assert path.read_bytes() == picture.content


def test_progress_shows_the_reward_where_only_the_agent_gives_one(runs):
    output = (runs("agent").folder / "output").read_text()
    assert "step 1/3  reward" in output.partition("run_dir=agent")[2].partition("run_dir=")[0]


def test_a_later_evaluation_plays_the_runs_own_copy_of_the_environment(runs):
    (path,) = runs("tools").run.root.glob("evals/1/samples-*.jsonl")
    assert json.loads(path.read_text())["conversation"][2]["content"] == "hat"


def test_a_frozen_tower_keeps_its_bits_and_the_export_loads(runs):
    run = runs("agent").run
    before, after = (load_file(each / "model.safetensors") for each in (run.model, run.export))
    same = {name for name in before if torch.equal(before[name], after[name])}
    assert same == {name for name in before if "vision_model" in name}
    AutoModelForImageTextToText.from_pretrained(run.export)
    adapter = load_file(runs("images").run.export / "adapter_model.safetensors")
    assert all("text_model" in name for name in adapter)


def test_experts_reach_the_sampler_by_deltas_though_some_are_idle(runs):
    *deltas, full = (row["weights_bytes"] for row in runs("experts").steps())
    assert max(deltas) < full / 5
    assert all(row["expert_idle_share"] > 0 for row in runs("experts").steps())

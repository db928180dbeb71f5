"""Each method for a few steps, and again from halfway."""

import json
import shutil

import pytest
import tiny
import torch
from harness import Project, call_warm
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from slurmrl.api.results import verify
from slurmrl.protocol.weights.manifest import read_manifest
from slurmrl.tracking import history

PAIRS = ["data.train=pairs.jsonl", "data.eval=pairs.jsonl", "rewards=[]"]
TEACHERS = [
    "distill.teachers=[{path: teacher, weight: 3}, teacher2]",
    "rewards=[]",
    "data.eval=null",
]
SHARDED = ["trainer.cpu_ranks=2", "trainer.zero_stage=3", "trainer.micro_batch_tokens=40"]
FLAT = """
def if_odd(completions, answer):
    return [place * (int(answer[0]) % 2 == 0) for place in range(len(completions))]
"""
# These differ from the others only in a formula, which the unit tests check.
PRESETS = {
    name: [f"algorithm.name={name}"] for name in ("dr_grpo", "rloo", "reinforce++", "cispo", "sapo")
}
PRESETS["ipo"] = ["algorithm={name: dpo, preference_loss: ipo}", "lora.rank=4", *PAIRS]
PRESETS["distill"] = ["algorithm.name=distill", *TEACHERS]
METHODS = {
    "gspo": ["algorithm.name=gspo"],
    "dapo": ["algorithm.name=dapo", "rewards=[flat.py:if_odd]"],
    "grpo": [
        "algorithm={kl: 0.1, entropy: 0.01, score_centering: 4}",
        "model.path=fp32",
        "trainer={freeze: [embed_tokens, layers.0], lr_scales: {mlp: 0}, dtype: bfloat16}",
    ],
    "ppo": ["algorithm.name=ppo", "critic={warmup_steps: 1, lr_scale: 1}", "rollout.group_size=1"],
    "jsd": ["algorithm.name=distill", "distill.loss=jsd", *TEACHERS],
    "sft": ["algorithm.name=sft", "rewards=[]"],
    "dpo": ["algorithm.name=dpo", *PAIRS],
    "reward_model": ["algorithm.name=reward_model", *PAIRS],
    "lora": ["algorithm={name: ppo, kl: 0.1}", "lora.rank=4", "critic.lr_scale=1"],
}
ELSEWHERE = {
    "lora": [*SHARDED, "trainer.activation_checkpointing=true"],
    "dpo": SHARDED,
    "jsd": ["distill.nodes=1"],
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, model):
    return train_all(
        tiny.make_project(tmp_path_factory.mktemp("methods"), model), METHODS, ELSEWHERE
    )


def train_all(folder, methods, elsewhere):
    pairs = [{"prompt": f"say {n}", "chosen": f"a{n}", "rejected": f"zz {n}"} for n in range(9)]
    (folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    (folder / "flat.py").write_text(FLAT)
    tiny.make_model(folder / "teacher", initializer_range=0.2)
    tiny.make_model(folder / "teacher2", "gemma2", head_dim=32, vocab_size=48)
    tiny.make_model(folder / "fp32", dtype="float32")
    usual = ["trainer={steps: 3, lr: 3e-3}", "rollout.max_staleness=0", "checkpoint.every_steps=1"]
    usual.append("checkpoint.keep=9")
    jobs = [["config.yaml", *usual, *own, f"run_dir={name}"] for name, own in methods.items()]
    for name, more in elsewhere.items():
        jobs.append(["config.yaml", *usual, *methods[name], *more, f"run_dir={name}-elsewhere"])
    output = call_warm(folder, jobs)
    for name in methods:
        shutil.copytree(folder / name, folder / f"{name}-again")
    output += call_warm(folder, [["resume", f"{name}-again", "--from-step=2"] for name in methods])
    print(output)
    return lambda name: Project(folder, name)


def checkpoint(project, step):
    return max(project.run.checkpoints.glob(f"*-step-{step:06}"))


def state(project, step):
    return load_file(checkpoint(project, step) / "state.safetensors")


@pytest.mark.parametrize("name", METHODS)
def test_each_trains_and_resumes_exactly(runs, name):
    straight, resumed = runs(name), runs(f"{name}-again")
    assert [row["attempt"] for row in resumed.steps()] == [1, 1, 3], resumed.logs()
    assert all(row["grad_norm"] > 0 for row in straight.steps())
    last = read_manifest(checkpoint(straight, 3)).shards
    assert read_manifest(checkpoint(resumed, 3)).shards == last
    assert read_manifest(checkpoint(straight, 2)).shards != last
    assert resumed.run.submissions()[-1].ending().state == "completed"
    assert verify(straight.run) == verify(resumed.run) == []


@pytest.mark.full
def test_so_does_each_preset(tmp_path, model):
    runs = train_all(tiny.make_project(tmp_path, model), PRESETS, {})
    for name in PRESETS:
        test_each_trains_and_resumes_exactly(runs, name)


@pytest.mark.parametrize("name", ELSEWHERE)
def test_two_sharded_ranks_or_a_teachers_own_node_change_nothing(runs, name):
    rows = [runs(each).steps()[:2] for each in (name, f"{name}-elsewhere")]
    assert len(rows[1]) == 2, runs(f"{name}-elsewhere").logs()
    for here, there in zip(*rows, strict=True):
        for metric in ("loss", "grad_norm"):
            assert there[metric] == pytest.approx(here[metric], rel=2e-2, abs=1e-4)


def test_only_the_critic_changes_in_its_warm_up(runs, model):
    original = load_file(model / "model.safetensors")
    for step in (1, 2):
        now = state(runs("ppo"), step)
        assert now["weight/critic.score.weight"].any()
        same = [torch.equal(now[f"weight/{name}"], t.float()) for name, t in original.items()]
        assert all(same) == (step == 1)
    assert load_file(runs("ppo").run.export / "model.safetensors").keys() == original.keys()


def test_frozen_parameters_keep_every_bit(runs):
    project = runs("grpo")
    before, after = (
        load_file(f / "model.safetensors") for f in (project.run.model, project.run.export)
    )
    frozen = {name for name in before if "embed_tokens" in name or "layers.0." in name}
    assert all(torch.equal(before[name], after[name]) for name in frozen) and len(frozen) == 10
    assert not any(name.partition("/")[2] in frozen for name in state(project, 3))
    moved = {
        n for n in before.keys() - frozen if not torch.equal(before[n].bfloat16().float(), after[n])
    }
    assert moved == {name for name in before.keys() - frozen if ".mlp." not in name}


def test_flat_groups_are_replaced_but_count_in_the_reward_curve(runs):
    project = runs("dapo")
    rows, samples = project.steps(), project.lines("samples", "--json")
    assert len(samples) == 3 * 4 * 4 and sum(row["replaced_prompts"] for row in rows) > 3
    assert sum(sample["row"] % 2 for sample in samples) <= 2 * 4  # tickets 0 and 16 always stay
    assert all(row["reward"] < 1.5 for row in rows if row["replaced_prompts"])
    assert rows[-1]["tickets"][1] == 12 + sum(row["replaced_prompts"] for row in rows)


def test_the_metrics_of_rl(runs):
    first, *_, last = runs("grpo").steps()
    assert first["kl"] < 1e-6 < last["kl"] and 0.99 < first["effective_sample_share"] <= 1.0001
    assert first["entropy"] == pytest.approx(-first["loss/entropy"] / 0.01, rel=0.05)
    assert max(row["clipped_share"] for row in runs("gspo").steps()) > 0 == first["clipped_share"]
    assert {"pass_at_1", "pass_at_4", "masked_share", "completion_length_max"} <= first.keys()


def test_an_adapter_is_all_that_is_saved_and_it_loads_in_peft_and_merges(runs, model):
    from peft import AutoPeftModelForCausalLM

    project = runs("lora")
    assert all(".lora_" in name or "critic.score" in name for name in state(project, 3))
    assert project.steps()[-1]["weights_bytes"] < (model / "model.safetensors").stat().st_size / 5
    assert max(row["logprob_gap"] for row in project.steps()) < 1e-4 < project.steps()[-1]["kl"]
    project.call("export", "lora", "merged", "--merge")
    ids = torch.tensor([[1, 5, 9, 20, 7]])
    adapted = AutoPeftModelForCausalLM.from_pretrained(project.run.export, dtype=torch.float32)
    merged, base = (
        AutoModelForCausalLM.from_pretrained(each, dtype=torch.float32)
        for each in (project.folder / "merged", model)
    )
    logits = adapted(ids).logits
    assert (merged(ids).logits - logits).norm() < (base(ids).logits - logits).norm() / 20


def test_a_reward_models_export_serves_as_a_reward(runs):
    project = runs("reward_model")
    pairs = [json.loads(line) for line in (project.folder / "pairs.jsonl").read_text().splitlines()]
    rows = [
        {"prompt": p["prompt"], "completion": p[key]}
        for p in pairs
        for key in ("chosen", "rejected")
    ]
    (project.folder / "both.json").write_text(json.dumps(rows))
    reward = "rewards=[{fn: reward_model, args: {path: reward_model/export}}]"
    lines = project.call("score", "config.yaml", "both.json", reward).stdout.splitlines()
    scores = torch.tensor([json.loads(line)["reward"] for line in lines])
    margin = history.metrics(project.run)[-1]["eval_margin"]
    assert (scores[::2] - scores[1::2]).mean() == pytest.approx(margin, rel=1e-3) and margin > 0


def test_without_rollouts_there_is_no_worker_and_status_and_verify_work(runs):
    project = runs("sft")
    assert [node["roles"] for node in project.status()["nodes"]] == [["trainer"]]
    project.call("verify", "sft")
    assert "teacher x1" in project.call("status", "jsd-elsewhere").stdout
    losses = [row["eval_loss"] for row in history.metrics(project.run) if "eval_loss" in row]
    assert len(losses) == 2 and losses[1] < losses[0]
    options = ["algorithm.name=sft", "rollout.nodes=3", "trainer.nodes=2", "cluster.backend=slurm"]
    assert "#SBATCH --nodes=2\n" in project.call("config.yaml", *options, "--dry-run").stdout


@pytest.mark.full
def test_vllm_serves_an_adapter_and_its_likeliest_tokens(project, vllm):
    options = ["lora.rank=4", "rollout.engine=vllm", "algorithm.score_centering=3"]
    project.call("config.yaml", *options, "rollout.max_staleness=0", "trainer.steps=8")
    rows = project.steps()
    assert max(row["logprob_gap"] for row in rows) < 1e-3
    assert rows[-1]["entropy"] < rows[0]["entropy"] - 0.05  # so the adapter did matter

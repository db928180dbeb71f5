"""Whole runs that replay the sampler's experts and its mask."""

import subprocess
import sys

import pytest
import tiny
from harness import SUPPORT, Project, call_warm
from published import make_published

USUAL = ["config.yaml", "trainer={steps: 2, lr: 1e-3}", "data.eval=null", "rollout.max_staleness=0"]
REPLAY = "rollout={router_replay: true, top_k: 20, top_p: 0.8}"
SHARDED = "trainer={cpu_ranks: 2, zero_stage: 3, activation_checkpointing: true}"
OTHERS = {
    "lora": [SHARDED, "lora.rank=4", "algorithm={name: gspo, kl: 0.1}"],
    "centering": ["algorithm={score_centering: 30, entropy: 0.01}", "trainer.router_balance=0.01"],
    "teacher": ["distill={teachers: [source], loss: jsd, nodes: 1}"],
    "ppo": ["algorithm.name=ppo"],
}


def train(folder, family, runs):
    tiny.make_project(folder, make_published(folder / "source", family))
    print(call_warm(folder, [[*USUAL, *own, f"run_dir={name}"] for name, own in runs.items()]))
    steps = {name: Project(folder, name).steps() for name in runs}
    for name, rows in steps.items():
        assert [row["grad_norm"] > 0 for row in rows] == [True] * 2, Project(folder, name).logs()
    return steps


def test_the_two_roles_agree_on_two_sharded_ranks_with_recomputation(tmp_path):
    steps = train(tmp_path, "gemma4-experts", {"run": [REPLAY, SHARDED]})
    assert max(row["logprob_gap"] for row in steps["run"]) < 1e-4


@pytest.mark.full
def test_they_agree_under_other_methods_too(tmp_path):
    steps = train(tmp_path, "qwen3_moe", {name: [REPLAY, *own] for name, own in OTHERS.items()})
    assert max(row["logprob_gap"] for rows in steps.values() for row in rows) < 1e-4


@pytest.mark.full
def test_replay_narrows_the_gap_of_a_run_in_bfloat16(tmp_path):
    usual = ["trainer.dtype=bfloat16", "rollout={max_new_tokens: 64, group_size: 8}"]
    runs = {"plain": usual, "replay": [*usual, "rollout.router_replay=true"]}
    steps = train(tmp_path, "gpt_oss", runs)
    print(gaps := {name: rows[0]["logprob_gap"] for name, rows in steps.items()})
    assert gaps["replay"] < 0.9 * gaps["plain"]


@pytest.mark.full
def test_vllm_records_its_mask_on_a_cpu(vllm, tmp_path):
    subprocess.run(
        [sys.executable, SUPPORT / "scripts/on_replay.py", tmp_path, "llama"], check=True
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["rollout.router_replay=true"], "a llama has no experts"),
        (["rollout.top_p=0.9", "algorithm.name=sft", "rewards=[]"], "top_p does nothing in sft"),
    ],
)
def test_what_cannot_work_is_refused_at_submission(tmp_path, model, options, message):
    project = Project(tiny.make_project(tmp_path, model))
    assert message in project.call("check", "config.yaml", *options, expect=2).stderr

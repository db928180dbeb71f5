"""A data set and rewards in TRL's shape and another pair in verl's, through the commands."""

import json
from collections import Counter

import pyarrow as pa
import pytest
import tiny
from harness import Project
from pyarrow import parquet

TRL_REWARDS = """
def vowels(completions, task, **kwargs):
    counts = [sum(map(completion[0]["content"].count, "aeiou")) for completion in completions]
    return [count / 8 if own == "vowels" else None for count, own in zip(counts, task)]

async def brevity(completion_ids, **kwargs):
    return [-len(ids) / 80 for ids in completion_ids]
"""
VERL_REWARD = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None, letters=""):
    assert data_source.startswith("lab/") and extra_info["split"] in ("train", "test")
    hits = sum(map(solution_str.count, letters + ground_truth))
    return {"score": hits / 8, "acc": hits > 0}
"""
CONFIG = """
run_dir: run
model: {path: MODEL}
data:
  train: [{path: trl.json, weight: 1}, {path: verl, weight: 3}]
  eval: verl
  eval_fraction: 0.1
  prompt_template: "{prompt}:"
rewards:
  - {fn: "trl_rewards.py:vowels", sources: trl}
  - {fn: "trl_rewards.py:brevity", sources: trl}
  - {fn: "verl_reward.py:compute_score", sources: [lab/odd, lab/even], args: {letters: aeio}}
  - {fn: reward_model, args: {path: rm}, weight: 0.01}
trainer: {epochs: 2, lr: 1e-2, prompts_per_step: 8, dtype: float32}
rollout: {group_size: 4, max_new_tokens: 8}
cluster: {backend: local, gpus_per_node: 0, env: {OMP_NUM_THREADS: 1}}
tracking: {samples: all}
"""


def ask(number):
    return [{"role": "user", "content": f"say {number}"}]


@pytest.fixture(scope="module")
def own(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("own")
    rows = [{"prompt": ask(n), "task": "vowels" if n % 4 else "other"} for n in range(20)]
    (folder / "trl.json").write_text(json.dumps(rows))
    (folder / "verl").mkdir()
    for split, numbers in (("train", range(20, 50)), ("test", range(50, 54))):
        rows = [
            {
                "data_source": "lab/odd" if number % 2 else "lab/even",
                "prompt": ask(number),
                "ability": "letters",
                "reward_model": {"style": "rule", "ground_truth": "u"},
                "extra_info": {"split": split, "index": number},
            }
            for number in numbers
        ]
        parquet.write_table(pa.Table.from_pylist(rows), folder / f"verl/{split}.parquet")
    (folder / "trl_rewards.py").write_text(TRL_REWARDS)
    (folder / "verl_reward.py").write_text(VERL_REWARD)
    (folder / "config.yaml").write_text(CONFIG.replace("MODEL", str(model)))
    tiny.make_reward_model(folder / "rm", model)
    (project := Project(folder)).call("config.yaml")
    return project


def test_both_learn_and_each_reward_and_source_has_a_curve(own):
    first, *steps = own.lines("metrics")
    assert len(steps) == 12  # two passes over 45 rows
    for name in ("reward/compute_score", "reward_on/trl", "reward_on/lab/odd", "reward_on/verl"):
        values = [row[name] for row in steps if name in row]
        assert sum(values[-3:]) / 3 > sum(values[:3]) / 3 + 0.2, name
    assert steps[-1]["reward/compute_score/acc"] == 1
    assert {row["failures/reward_model"] + row["masked_samples"] for row in steps} == {0}
    assert {"eval_reward_on/verl", "eval_reward_on/held_out"} <= first.keys()
    assert (own.run.root / "code/1/model-0/model.safetensors").exists()


def test_samples_follow_the_weights_and_can_be_filtered(own):
    samples = own.lines("samples", "--json")
    assert Counter(sample["data_set"] for sample in samples) == {"trl": 96, "verl": 288}
    assert all(sample["prompt"][0]["content"] == f"say {sample['row']}:" for sample in samples)
    wanted = [s for s in samples if 2 <= s["step"] <= 5 and (s["rewards"]["vowels"] or 0) >= 0.1]
    filters = ["--step=2:5", "--reward=vowels", "--min-reward=0.1"]
    assert wanted and own.lines("samples", "--json", *filters) == wanted
    assert (
        f"(vowels {wanted[0]['rewards']['vowels']:.3g}, brevity"
        in own.call("samples", "run", *filters).stdout
    )
    assert "Did you mean 'vowels'" in own.call("samples", "run", "--reward=vowel", expect=2).stderr
    for column, name in (("data_set", "trl"), ("data_source", "lab/odd")):
        wanted = [sample for sample in samples if sample[column] == name]
        assert wanted and own.lines("samples", "--json", f"--data-set={name}") == wanted


def test_score_gives_the_samples_the_rewards_that_they_were_trained_with(own):
    samples = own.lines("samples", "--json", "--step=:2")
    (own.folder / "saved.jsonl").write_text("\n".join(map(json.dumps, samples)))
    lines = own.call("score", "config.yaml", "saved.jsonl").stdout.splitlines()
    for sample, scored in zip(samples, map(json.loads, lines), strict=True):
        del sample["rewards"]["brevity"], scored["rewards"]["brevity"]  # text has no stop token
        assert scored["rewards"] == pytest.approx(sample["rewards"], abs=1e-5)


def test_check_counts_each_data_set(own):
    overrides = ["data.max_prompt_tokens=23", "data.overlong=drop", "data.eval=null"]
    overrides += ["data.train=trl.json", "rewards=[length]", "trainer.steps=5"]
    report = json.loads(own.call("check", "config.yaml", *overrides, "--json").stdout)
    counts = {"rows": 9, "held_out": 1, "filtered": 0, "dropped": 10, "cut": 0, "out_of_bounds": 0}
    tokens = {"median": 23, "p95": 23, "max": 23}
    del report["data_sets"][0]["id"]
    assert report["data_sets"] == [
        {"name": "trl", "split": "train", **counts, "prompt_tokens": tokens}
    ]
    assert report["steps"] == 5


def test_score_reads_a_table_and_names_what_is_missing(project):
    (project.folder / "a.csv").write_text("Completion;answer\nso 18;18\n\\boxed{1/2};0.5\n7;8\n")
    result = project.call("score", "config.yaml", "a.csv", "rewards=[math]")
    assert [json.loads(line)["reward"] for line in result.stdout.splitlines()] == [1, 1, 0]
    error = project.call("score", "config.yaml", "train.jsonl", "rewards=[math]", expect=2).stderr
    assert "train.jsonl, line 1: no column 'completion'" in error

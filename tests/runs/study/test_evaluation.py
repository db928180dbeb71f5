"""An evaluation's own settings, a bare model's evaluation, and what is done with their files."""

import json
import shutil
import subprocess
import sys
from itertools import groupby
from pathlib import Path
from statistics import fmean, stdev

import pytest
import tiny
from harness import Project

from slurmrl.api import results
from slurmrl.tracking import history
from slurmrl.tracking.comparison.evaluations import EvaluationLog
from slurmrl.tracking.report.page import _comparable_evaluations

OWN_REWARD = """
def parity(completions, answer, **columns):
    return [float((len(set(text)) + int(n)) % 2) for text, n in zip(completions, answer)]
"""
EVAL = "eval={samples: 4, temperature: 0.7, max_new_tokens: 20, rewards: [own.py:parity]}"


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.fixture(scope="module")
def studied(tmp_path_factory, model):
    """A run that trains on the prompts to which a bare model's evaluation gave a pass rate of 0.25
    or 0.5, and that evaluates with settings of its own."""
    project = Project(tiny.make_project(tmp_path_factory.mktemp("studied"), model))
    (project.folder / "own.py").write_text(OWN_REWARD)
    arguments = [model, "config.yaml", EVAL, "trainer.nodes=64", "--split", "train", "--json"]
    project.bare = json.loads(project.call("eval", *arguments).stdout)
    rates = project.bare["checkpoints"][0]["pass_rates_file"]
    bounds = [f"data.train.pass_rates={rates}", "data.train.max_pass_rate=0.5"]
    options = ["trainer.steps=4", "eval.every_steps=2", "checkpoint.keep_best=true"]
    project.call("config.yaml", EVAL, *bounds, *options, "rollout.max_staleness=0")
    return project


def test_a_run_trains_only_on_the_prompts_within_the_bounds(studied):
    (result,) = studied.bare["checkpoints"]
    rates, samples = lines(result["pass_rates_file"]), lines(result["samples_file"])
    assert [each["prompt"] for each in rates] == [f"say {i}" for i in range(50)]
    for rate, (_, group) in zip(rates, groupby(samples, lambda s: s["row"]), strict=True):
        assert rate["pass_rate"] == fmean(sample["reward"] for sample in group)
    assert fmean(each["pass_rate"] for each in rates) == pytest.approx(result["pass@1"]["mean"])
    wanted = {each["prompt"] for each in rates if 0 < each["pass_rate"] <= 0.5}
    assert 16 < len(wanted) == studied.run.facts.rows["train"] < 45
    assert {sample["prompt"] for sample in results.samples(studied.run)} <= wanted


def test_a_preempted_task_goes_on_after_its_last_whole_prompt(studied, tmp_path):
    shutil.copytree(studied.folder / "run-eval", tmp_path / "copy")
    folder = tmp_path / "copy/evals/1"
    path, rates = folder / "samples-000000.jsonl", folder / "pass-rates-000000.jsonl"
    whole, expected = path.read_text().splitlines(keepends=True), rates.read_text()
    whole[0] = whole[0].replace("{", '{"mark": 1, ', 1)  # it would be lost in a fresh start
    path.write_text("".join(whole[: 4 * 45 + 3]) + whole[4 * 45 + 3][:30] + "\0" * 9)
    rates.unlink()
    (folder / "scores-000000.json").unlink()
    task = [sys.executable, "-m", "slurmrl.cluster.side_jobs.eval_task", folder, "0"]
    subprocess.run(task, check=True)
    assert (path.read_text(), rates.read_text()) == ("".join(whole), expected)


def test_check_counts_the_evaluations_length(studied):
    report = json.loads(studied.call("check", "config.yaml", EVAL, "--json").stdout)
    of_eval = report["data_sets"][1]
    assert (report["max_new_tokens"], of_eval["max_new_tokens"]) == (8, 20)
    assert report["evaluation"]["longest_sequence"] == of_eval["prompt_tokens"]["max"] + 20


def test_a_bare_models_folder_is_whole_and_cannot_train(studied):
    assert studied.bare["run_dir"] == str(studied.folder / "run-eval")
    studied.call("verify", "run-eval")
    assert "only evaluates a model" in studied.call("resume", "run-eval", expect=2).stderr


def test_the_command_and_the_run_evaluate_alike_and_score_agrees(studied):
    arguments = ["eval", "run", "run-eval", "--steps", "4", "--json"]
    done = studied.call(*arguments, expect=2)
    assert "run-eval: --steps: there is no checkpoint '4'" in done.stderr
    (report,) = json.loads(done.stdout)
    assert (report["samples"], report["temperature"], report["ks"]) == (4, 0.7, [1, 4])
    (result,), during = report["checkpoints"], history.metrics(studied.run)[-1]
    assert during["eval_reward"] == during["eval_reward/parity"] == result["reward"]["mean"]
    assert during["eval_pass_at_4"] == result["pass@4"]["mean"] > during["eval_pass_at_1"]
    assert during["eval_completion_length"] == result["completion_length"] > 8
    assert during["eval_truncated_share"] == result["truncated_share"]
    assert during["completion_length_max"] == 8
    assert not {"eval_reward/vowels", "reward/parity"} & during.keys()

    # `compare` pairs each prompt's mean, and not its last sample.
    means = [each["reward"] for each in lines(result["pass_rates_file"])]
    assert list(EvaluationLog(studied.run).rewards(4).values()) == means
    assert set(means) - {0, 1}

    scored = studied.call("score", "config.yaml", result["samples_file"], EVAL).stdout
    expected = [sample["rewards"] for sample in lines(result["samples_file"])]
    assert [json.loads(line)["rewards"] for line in scored.splitlines()] == expected


def test_samples_have_their_advantages_and_are_filtered(trained):
    every = list(results.samples(trained.run))
    for _, members in groupby(every, lambda sample: (sample["step"], sample["row"])):
        group = list(members)
        rewards = [sample["reward"] for sample in group]
        expected = [(reward - fmean(rewards)) / (stdev(rewards) + 1e-6) for reward in rewards]
        assert [sample["advantage"] for sample in group] == pytest.approx(expected, abs=1e-5)
        assert {sample["flat"] for sample in group} == {len(set(rewards)) == 1}
    for name in ("flat", "truncated"):
        only, none = (trained.lines("samples", "--json", f"--{no}{name}") for no in ("", "no-"))
        assert only == [sample for sample in every if sample.get(name)] != []
        assert none == [sample for sample in every if not sample.get(name)] != []
    text = trained.call("samples", "run", "--flat", "--truncated", "--data-set", "train").stdout
    assert "advantage +0, flat group, cut off\n" in text
    assert (
        "no data set 'eval'"
        in trained.call("samples", "run", "--data-set", "eval", expect=2).stderr
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (
            ["run", "rollout.max_new_tokens=9"],
            "eval.max_new_tokens replaces rollout.max_new_tokens",
        ),
        (["run", "--k", "8", "eval.samples=4"], "pass@8 needs at least 8"),
        (["run", "eval.temperature=0"], "all 4 samples would be the same"),
        (["run", "--split", "test"], "there is no split 'test'"),
        (["run/model"], "A model needs a config"),
        (["config.yaml", "--steps", "last"], "A bare model has only step 0"),
        (["config.yaml", "data.train=null", "eval.top_p=0.9"], "a single sample is greedy"),
        (["config.yaml", "eval.max_new_tokens=120"], "eval.max_new_tokens=120 and the longest"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(studied, arguments, cause):
    before = set(studied.folder.glob("run*")), set(studied.folder.glob("run/evals/*"))
    assert cause in studied.call("eval", *arguments, expect=2).stderr
    assert (set(studied.folder.glob("run*")), set(studied.folder.glob("run/evals/*"))) == before


def test_a_resume_changes_the_settings_and_keeps_the_best_of_each(studied):
    def best(steps):
        scores = {row["step"]: row.get("eval_reward") for row in history.metrics(studied.run)}
        return max(steps, key=lambda step: (scores[step], -step))

    changes = ["eval.samples=1", "eval.temperature=null", "eval.rewards.0.weight=0.01"]
    changes.append("trainer.lr=1e-12")  # so that step 8, which stays anyway, cannot beat step 6
    studied.call("resume", "run", "trainer.steps=8", "checkpoint.keep=1", *changes)
    last = history.metrics(studied.run)[-1]
    assert "eval_pass_at_2" not in last
    assert last["eval_reward"] == pytest.approx(0.01 * last["eval_reward/parity"])
    kept = {int(path.name[-6:]) for path in studied.run.checkpoints.glob("*-step-*")}
    assert best([6, 8]) == 6 and {best([2, 4]), 6} <= kept
    assert [step for step, _ in _comparable_evaluations(studied.run)["eval_reward"]] == [6, 8]

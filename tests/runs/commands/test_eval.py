"""`eval` and `export` on this machine, and an evaluation's statistics."""

import json
from itertools import combinations
from statistics import fmean

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from slurmrl.tracking import history
from slurmrl.tracking.scores import mean_with_interval, pass_at_k, share_with_interval, summarize


@pytest.mark.parametrize("passes", range(7))
@pytest.mark.parametrize("k", [1, 3, 6])
def test_pass_at_k_is_the_share_of_draws_that_hold_a_pass(passes, k):
    draws = combinations([True] * passes + [False] * (6 - passes), k)
    assert pass_at_k(6, passes, k) == pytest.approx(fmean(map(any, draws)))


@pytest.mark.parametrize("count, quantile", [(2, 12.706), (5, 2.776), (31, 2.042), (1001, 1.962)])
def test_the_interval_of_a_mean_is_students(count, quantile):
    values = np.random.default_rng(0).normal(size=count)
    found = mean_with_interval(values.tolist())
    error = values.std(ddof=1) / count**0.5
    assert (found["high"] - found["mean"]) / error == pytest.approx(quantile, abs=2e-3)


@pytest.mark.parametrize("share", [0.02, 0.3, 0.9])
def test_the_interval_of_a_share_covers_the_truth(share):
    draws = np.random.default_rng(0).random((2000, 60)) < share
    found = [share_with_interval(row.astype(float).tolist()) for row in draws]
    assert 0.93 < fmean(each["low"] <= share <= each["high"] for each in found) < 0.995


@pytest.mark.parametrize("passes", [[0, 0, 0], [0, 0, 1], [1, 1, 0]])
def test_the_interval_of_success_has_a_width_and_stays_within_0_and_1(passes):
    found = summarize([[float(each)] for each in passes], passes, [1])["reward"]
    assert 0 <= found["low"] < found["high"] <= 1 and found["mean"] == fmean(passes)


def test_a_sample_without_a_reward_does_not_pass_and_is_in_no_mean():
    scores = summarize([[1.0, None], [0.0, 0.5], [None, None]], [1, 0, 0], [1, 2])
    means = [scores[name]["mean"] for name in ("reward", "pass@1", "pass@2")]
    assert means == pytest.approx([0.625, 1 / 6, 1 / 3]) and scores["unscored_samples"] == 3


def test_eval_agrees_with_the_evaluations_during_training(trained):
    report = json.loads(trained.call("eval", "run", "--steps", "0,last", "--json").stdout)
    during = {
        r["step"]: r["eval_reward"] for r in history.metrics(trained.run) if "eval_reward" in r
    }
    found = {each["step"]: each["reward"]["mean"] for each in report["checkpoints"]}
    assert found == pytest.approx({0: during[0], 12: during[12]}) and found[0] != found[12]
    assert (report["state"], report["prompts"], report["job_id"]) == ("completed", 8, None)
    assert f"{found[12]:.3f} [" in trained.call("eval", "run", "--show", "last").stdout
    assert list(trained.run.root.glob("evals/*/held-*")) == []


def test_the_export_of_the_last_checkpoint_is_the_runs_own(trained, tmp_path):
    trained.call("export", "run", out := tmp_path / "my model")
    assert {p.name for p in out.iterdir()} == {p.name for p in trained.run.export.iterdir()}
    ours, expected = (load_file(each / "model.safetensors") for each in (out, trained.run.export))
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)
    assert "not an empty folder" in trained.call("export", "run", out, expect=2).stderr


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (["eval", "--steps", "3"], "The run keeps: 0, 10, 12"),
        (["eval", "--k", "4", "--samples", "2"], "pass@4 needs at least 4"),
        (["eval", "--k", "65537"], "--k must be at most 65,536"),
        (["scale", "--nodes", "16385"], "--nodes must be at most 16,384"),
        (["eval", "--show", "99"], "there is no evaluation '99'"),
        (["eval", "trainer.lr=1"], "trainer.lr has no meaning here"),
        (["eval", "rollout.temperature=0.5"], "a single sample is greedy"),
        (["eval", "rollout.max_new_tokens=500"], "exceed the model's 128 positions"),
        (["export", "run/checkpoints/mine"], "belongs to the run itself"),
        (["export", "out", "--step", "all"], "--step takes one step"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(trained, arguments, cause):
    before = set(trained.folder.rglob("*/*/*"))
    assert cause in trained.call(arguments[0], "run", *arguments[1:], expect=2).stderr
    assert set(trained.folder.rglob("*/*/*")) == before and not (trained.folder / "out").exists()

"""The arithmetic behind `benchmarks/throughput.py`, and the command itself."""

import subprocess
import sys
from itertools import accumulate

import numpy as np
import pytest
from harness import ROOT

from slurmrl.config.load import load_config
from slurmrl.trainers.metrics.flops import Flops
from slurmrl.trainers.text.batching import Tree, TreeCompletion


@pytest.fixture(autouse=True)
def benchmarks_are_importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")


def test_the_limit_counts_what_drawn_lengths_need(tmp_path):
    import synthetic
    from comparison.limit import StepWork

    model = synthetic.make_model("tiny")
    model.config.save_pretrained(tmp_path / "tiny")
    path = synthetic.make_project(tmp_path / "job", tmp_path / "tiny", mean_length=100)
    work = StepWork.of(load_config(path), synthetic.PROMPT_TOKENS, 100)

    shape = (40, synthetic.PROMPTS, synthetic.GROUP)
    lengths_SPG = np.random.default_rng(0).geometric(0.01, shape).clip(max=synthetic.NEW_TOKENS)
    flops, keys = 0, 0
    counter, prompt = Flops(model), np.zeros(synthetic.PROMPT_TOKENS)
    for group in lengths_SPG.reshape(-1, synthetic.GROUP):
        flops += counter.of(Tree(prompt, [TreeCompletion(np.zeros(n), None, 1) for n in group]))
        keys += sum(sum(range(length)) for length in group) + len(prompt) * max(group)
    key_bytes = sum(4 * layer.self_attn.k_proj.out_features for layer in model.model.layers)
    decoding_steps = lengths_SPG.max((1, 2)).mean() / 2  # two steps' samples share a batch
    assert work.tokens == pytest.approx(lengths_SPG.sum() / 40, rel=0.03)
    assert work.update_flops == pytest.approx(flops / 40, rel=0.03)
    assert work.cache_bytes == pytest.approx(keys * key_bytes / 40, rel=0.03)
    assert work.weight_bytes == pytest.approx(2 * model.num_parameters() * decoding_steps, rel=0.03)


def test_steps_that_alternate_long_and_short_are_timed_in_pairs():
    from comparison.contenders import in_whole_cycles
    from comparison.report import Timing
    from contest import Result

    from slurmrl.config.schema import Config

    ends = accumulate([100, 1, 9, 1, 19, 1, 4, 1, 9])  # the last pair is not whole
    rows = [{"time": end, "completion_length": 50} for end in ends]
    pair = in_whole_cycles(1, "slurmrl", Config())
    timing = Timing(Result("slurmrl", 0, rows, []), 10, warm_up=pair, stretch_steps=pair)
    assert timing.sample_rates == [2, 1, 4]
    assert "2.00 (1.00 to 4.00) samples/s, 100 (50 to 200) tokens/s, 25% of" in timing.describe(400)


@pytest.mark.full
def test_the_command_goes_on_after_a_contender_that_fails(tmp_path):
    (tmp_path / "broken/slurmrl").mkdir(parents=True)
    (tmp_path / "broken/slurmrl/__init__.py").write_text("raise SystemExit('it is broken')")
    command = [sys.executable, ROOT / "benchmarks/throughput.py", "long", "--shape=tiny"]
    command += ["trainer.prompts_per_step=2", "rollout.max_new_tokens=8"]
    command += ["--only=baseline,slurmrl,trl", "--baseline", tmp_path / "broken"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "it is broken" in done.stdout and done.stderr.endswith("No result for baseline\n")
    assert "times the samples/s of trl" in done.stdout

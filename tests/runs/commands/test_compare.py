"""`compare` on runs that were really trained."""

import json
from statistics import fmean

import pytest

from slurmrl.tracking.log import Tail

# Each prompt gets a reward of its own, so that one recorded for the wrong row would show. The
# template changes its fraction.
REWARD = """\
def vowels(prompts, answer, **columns):
    return [int(a) + len(str(p)) * int(a) % 7 / 10 for p, a in zip(prompts, answer)]
"""


def test_two_runs_are_paired_by_prompt_under_default_tracking(project):
    (project.folder / "rewards.py").write_text(REWARD)
    lines = (project.folder / "eval.jsonl").read_text().splitlines()
    (project.folder / "reversed.jsonl").write_text("\n".join(reversed(lines)))
    short = ["config.yaml", "trainer.steps=1", "tracking.samples=8"]
    project.call(*short)
    changes = ["data.eval=reversed.jsonl", "data.prompt_template='do {prompt}'"]
    project.call(*short, "run_dir=other", *changes)

    *_, last = Tail(project.run.attempt(1).evaluations).records()
    assert [int(reward) for reward in last["rewards"]] == list(range(95, 103))
    first, second = json.loads(project.call("compare", "run", "other", "--json").stdout)
    assert first["eval_reward"] == pytest.approx(fmean(last["rewards"]))
    assert second["settings"].keys() == {"data.eval.0.path", "data.prompt_template"}
    (difference,) = second["differences"]
    assert difference["prompts"] == 8
    gap = second["eval_reward"] - first["eval_reward"]
    assert difference["mean"] == pytest.approx(gap, abs=1e-4)
    assert 0 < difference["high"] - difference["low"] < 1.2  # paired by place, it would be 8
    assert "covers only the prompts' noise" in project.call("compare", "run", "other").stdout
    assert "nowhere is not a run" in project.call("compare", "run", "nowhere", expect=2).stderr

"""Preparing other data for a run: what is kept, and what is held out."""

import json

import pytest

from slurmrl.config.errors import BadInput
from slurmrl.config.load import load_config
from slurmrl.data.preparation.earlier import EarlierData, frozen_sets
from slurmrl.data.preparation.prepare import prepare
from slurmrl.data.store import Rows
from slurmrl.rewards.row_check import RewardCheck


class History:
    """Each call prepares the next data of one run."""

    def __init__(self, folder, model):
        self.folder, self.model, self.sets, self.calls = folder, model, [], 0

    def write(self, name, numbers):
        rows = ({"prompt": f"say {n}", "answer": str(n)} for n in numbers)
        (self.folder / name).write_text("\n".join(map(json.dumps, rows)))

    def __call__(self, *overrides, refresh=False):
        config = load_config(self.folder / "config.yaml", overrides)
        earlier = EarlierData.for_config(config, self.sets, refresh) if self.sets else None
        self.calls += 1
        (target := self.folder / f"rows-{self.calls}").mkdir()
        prepare(config, self.model, target, RewardCheck, earlier=earlier)
        self.sets = frozen_sets(config, target) + self.sets
        self.train, self.eval = Rows(target, "train"), Rows(target, "eval")
        self.ids = [each.id for each in self.train.summary.training_sets(apart=True)]
        return [{int(row.prompt.split()[-1]) for row in rows} for rows in (self.train, self.eval)]


@pytest.fixture
def history(project, model, monkeypatch):
    monkeypatch.chdir(project.folder)
    return History(project.folder, model)


HOLDS_OUT = ["data.eval=null", "data.eval_fraction=0.2"]


@pytest.mark.parametrize("method", ["grpo", "sft"])
def test_no_row_changes_sides_under_another_template_or_in_another_file(history, method):
    options = [*HOLDS_OUT, f"algorithm.name={method}"]
    (trained, held), ids = history(*options), history.ids
    assert history(*options, "data.prompt_template=now {prompt}") == [trained, held]
    assert history.ids == ids and history.train[0].prompt.startswith("now ")

    history.write("some.jsonl", sorted(trained)[:9])
    assert history(*options, "data.train=some.jsonl")[1] == set()
    assert "no row is held out any more" in history.train.summary.warnings[0]

    history.write("more.jsonl", range(100))
    now_trained, now_held = history(*options, "data.train=more.jsonl")
    assert trained <= now_trained and held <= now_held and len(now_held) == 20


def test_a_set_whose_held_out_rows_cannot_be_told_is_refused(history):
    history(*HOLDS_OUT)
    (history.folder / "t.py").write_text("def f(row): return {'prompt': 'now ' + row['prompt']}")
    with pytest.raises(BadInput, match="cannot tell which they are"):
        history(*HOLDS_OUT, "data.transform=t.py:f")


def test_a_set_is_frozen_until_it_is_refreshed_or_would_give_other_rows(history):
    (trained, _), ids = history(), history.ids
    history.write("train.jsonl", range(5, 15))
    assert history("data.overlong=drop", "data.train.name=renamed")[0] == trained
    assert (history.ids, history.train[0].data_set) == (ids, "renamed")
    shorter = ["data.overlong=drop", "data.max_prompt_tokens=22", "data.eval=null"]
    assert history(*shorter)[0] == {5, 6, 7, 8, 9}
    assert history(refresh=True)[0] == {*range(5, 15)} and history.ids != ids


def test_a_kept_set_keeps_rows_that_a_new_evaluation_has_and_says_so(history):
    trained, _ = history()
    history.write("test.jsonl", [1, 60, 70])
    history.write("new.jsonl", range(60, 65))
    now, _ = history("data.train=[new.jsonl, train.jsonl]", "data.eval=test.jsonl")
    assert now == trained | {61, 62, 63, 64}
    assert len({row.number for row in history.train}) == len(now)
    assert any("both trained and evaluated" in text for text in history.train.summary.warnings)

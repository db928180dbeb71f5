"""Preparing rows as submission does."""

import json

import pytest

from slurmrl.config.load import load_config
from slurmrl.data.preparation.prepare import prepare
from slurmrl.data.store import Rows
from slurmrl.rewards.row_check import RewardCheck

TRANSFORMS = """
def ask(row):
    if row["Number"] != "1":
        return {"prompt": "q" + row["number"]}

def twice(row, index):
    return [{"prompt": f"{index}{letter}"} for letter in "ab"]

def broken(row):
    return 1 / 0
"""


@pytest.fixture
def prepared(project, model, monkeypatch):
    monkeypatch.chdir(project.folder)
    (project.folder / "t.py").write_text(TRANSFORMS)

    def make(*overrides, rows=None, model=model):
        if rows:
            (project.folder / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
        config = load_config(project.folder / "config.yaml", overrides)
        tokenizer, make.facts, _ = prepare(config, model, project.folder, RewardCheck)
        make.train, make.eval = (Rows(project.folder, split) for split in ("train", "eval"))
        return [tokenizer.decode([i for i in row.token_ids if i >= 0]) for row in make.train]

    return make

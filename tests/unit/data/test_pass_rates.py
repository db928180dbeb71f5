"""Filtering a training set by the pass rates that an evaluation wrote."""

import json

import pytest
import tiny_chat

from slurmrl.config.errors import BadInput
from slurmrl.data.preparation.splits import row_id
from slurmrl.models.images import as_picture

FILTER = "data.train.pass_rates=rates.jsonl"


@pytest.fixture
def rate(project):
    def write(rows, rates):
        lines = [{"row_id": row_id(r), "pass_rate": p} for r, p in zip(rows, rates, strict=False)]
        (project.folder / "rates.jsonl").write_text("\n".join(map(json.dumps, lines)))

    return write


@pytest.mark.parametrize(
    ("bounds", "kept"),
    [
        ({}, [1, 2, 3]),
        ({"min": 0.5}, [2, 3]),
        ({"min": 0, "max": 0.5}, [0, 1, 2]),
        ({"max": 1}, [1, 2, 3, 4]),
    ],
)
def test_rows_are_found_in_any_order_and_under_another_template(prepared, rate, bounds, kept):
    rows = [{"prompt": f"row {i}"} for i in range(6)]
    prepared(rows=rows)
    rate(prepared.train, [0, 0.25, 0.5, 0.75, 1])
    options = [f"data.train.{end}_pass_rate={value}" for end, value in bounds.items()]
    prepared(FILTER, "data.prompt_template=do {prompt}", *options, rows=rows[::-1])
    assert [row.prompt for row in prepared.train] == [f"do row {i}" for i in reversed(kept)]
    summary = prepared.train.summary
    assert summary.data_sets[0]["out_of_bounds"] == 5 - len(kept)
    assert any(w.startswith("1 prompts") and "pass rates" in w for w in summary.warnings)


def test_the_same_rows_are_held_out(prepared, rate):
    prepared("data.eval_fraction=0.2")
    held_out, trained = list(prepared.eval), list(prepared.train)
    rate(trained, [0.5, 1] * 20)
    prepared("data.eval_fraction=0.2", FILTER)
    assert (list(prepared.eval), list(prepared.train)) == (held_out, trained[::2])


def test_rows_that_differ_only_in_their_images_keep_them(prepared, rate, tmp_path):
    pictures = [as_picture(tiny_chat.noise(seed)) for seed in range(3)]
    asked = [{"role": "system", "content": "look"}, {"role": "user", "content": "what"}]
    model = tiny_chat.make_seeing_model(tmp_path / "seeing")
    prepared(rows=[{"prompt": asked, "image": each.url} for each in pictures], model=model)
    rate(prepared.train, [0, 0.5, 1])
    prepared(FILTER, model=model)
    assert [each.content for row in prepared.train for each in prepared.train.pictures(row)] == [
        pictures[1].content
    ]


@pytest.mark.parametrize(
    ("overrides", "rates", "cause"),
    [
        ([FILTER], [0, 1], "no row's pass rate is within"),
        ([FILTER], [50], "pass_rate must be from 0 to 1, not 50"),
        ([FILTER, "data.transform=t.py:twice"], [0.5], "has none of the rows"),
        (["data.train.pass_rates=eval.jsonl"], [], "line 1 needs a row_id and a pass_rate"),
        (["data.train.pass_rates=absent.jsonl"], [], "pass_rates: .*absent.jsonl"),
        (["data.train.min_pass_rate=0.1"], [], "do nothing without data.train.0.pass_rates"),
        (["data.eval.pass_rates=rates.jsonl"], [], "only a training set"),
    ],
)
def test_mistakes_are_named(prepared, rate, overrides, rates, cause):
    prepared()
    rate(prepared.train, rates)
    with pytest.raises(BadInput, match=cause):
        prepared(*overrides)

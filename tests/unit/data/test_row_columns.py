"""What a row's columns mean for its prompt, its answer and its split."""

import json
import shutil

import pytest
import tiny
import tiny_chat
from playing import Stage, in_turn
from tiny import learnt, turns

from slurmrl.api.evaluate import _prepare_rows
from slurmrl.config.errors import BadInput
from slurmrl.config.load import load_config
from slurmrl.data.store import Rows
from slurmrl.protocol.run.directory import Run
from slurmrl.protocol.run.side import SideFolder

TRANSFORMS = """
def last_word(row):
    return {"answer": row["answer"].split()[-1]}

def in_place(row):
    row["answer"] = "9"
    return row

def as_it_is(row):
    return {"answer": row["answer"]}

def whole_row(row):
    return {**row, "prompt": "b"}

def both(row):
    return {"answer": "a long solution", "reward_model": {"ground_truth": "5"}}

def as_messages(row):
    return {"messages": [{"role": "user", "content": "c"}, {"role": "assistant", "content": "d"}]}

def without_image(row):
    return {"image": None}
"""


@pytest.fixture
def templated(model, tmp_path):
    def make(template):
        own = shutil.copytree(model, tmp_path / "templated", dirs_exist_ok=True)
        (own / "chat_template.jinja").write_text(template)
        return own

    return make


def test_a_rows_system_column_comes_before_the_configs_and_after_its_own_turn(prepared):
    rows = [{"prompt": "a", "System": "s"}, {"prompt": turns(("user", "b")), "system_prompt": "t"}]
    rows += [{"prompt": turns(("system", "u"), ("user", "c")), "system": "s"}]
    rows += [{"prompt": "d", "system": ""}]
    assert prepared("data.system_prompt=v", rows=rows) == [
        f"<s>system:{system}</s>user:{text}</s>assistant:"
        for system, text in ("sa", "tb", "uc", "vd")
    ]
    assert prepared.train[0].prompt == "a"  # or TRL's rewards would get messages in place of text
    assert prepared(
        "data.prompt_template=x {system} {prompt}", "data.eval=null", rows=rows[:1]
    ) == ["<s>user:x s a</s>assistant:"]
    long = [{"prompt": "0123456789", "system": "s"}]
    options = ["data.max_prompt_tokens=28", "data.overlong=cut", "data.eval=null"]
    assert prepared(*options, rows=long) == ["<s>system:s</s>user:89</s>assistant:"]
    prepared("algorithm.name=sft", rows=[{"prompt": "a", "completion": "b", "system": "s"}])
    assert learnt(prepared) == ["<s>system:s</s>user:a</s>assistant:B</S>"]


def test_each_turn_of_an_episode_has_its_rows_system_prompt(tmp_path):
    code = "class Echo:\n def reset(self, row): pass\n def step(self, reply): return 'more'"
    settings = ["environment={fn: 'own.py:Echo', max_turns: 2, rerender: true}"]
    rows, model = [{"prompt": "a", "system": "s"}], tiny_chat.make_model(tmp_path / "chat")
    with Stage(tmp_path, model, rows, *settings, code=code) as stage:
        (group,) = stage.play(in_turn("x", "y"))
    for strand in group.samples[0].branches:
        text = stage.tokenizer.decode([*group.prompt_ids[:-1], *strand.inputs])
        assert text.startswith("<s>system:s</s>\nuser:a</s>")


def test_a_template_that_drops_the_system_turn_is_refused(prepared, templated):
    own = templated(tiny.TEMPLATE.replace("in messages", "in messages if m.role != 'system'"))
    assert prepared(rows=[{"prompt": "a"}], model=own)
    with pytest.raises(BadInput, match="line 1: the model's chat template leaves out a system"):
        prepared("data.system_prompt=s", model=own)


def test_a_rows_tools_and_template_variables_reach_an_rl_prompt(prepared, templated):
    own = templated("{{ tools[0].name if tools }}" + tiny.TEMPLATE + "{{ mood }}")
    rows = [{"prompt": "a", "tools": [{"name": "t"}], "chat_template_kwargs": '{"mood": "x"}'}]
    rows += [{"prompt": "a", "tools": "hammer", "chat_template_kwargs": {"mood": None}}]
    assert prepared("data.chat_template_args.mood=y", rows=rows, model=own) == [
        "t<s>user:a</s>assistant:x",
        "<s>user:a</s>assistant:y",
    ]


@pytest.mark.parametrize(
    "columns",
    [{"image": "a.PNG"}, {"Images": [{"path": "a.jpg"}]}, {"image": "https://lab.invalid/7"}],
    ids=str,
)
def test_a_model_that_cannot_see_refuses_a_column_of_images(prepared, columns):
    with pytest.raises(BadInput, match=r"line 1: in column '\w+' there is an image"):
        prepared(rows=[{"prompt": "a"} | columns])


def test_an_image_column_without_images_is_an_ordinary_one(prepared, project):
    assert prepared(rows=[{"prompt": "a", "image": "python:3.11", "images": []}])
    (project.folder / "t.py").write_text(TRANSFORMS)
    assert prepared("data.transform=t.py:without_image", rows=[{"prompt": "a", "image": "a.png"}])


def test_a_model_that_sees_refuses_images_that_it_would_not_be_shown(prepared, tmp_path):
    own = tiny_chat.make_seeing_model(tmp_path / "seeing", "llava")
    with pytest.raises(BadInput, match=r"Set data\.image_key=image_path"):
        prepared(rows=[{"prompt": "a", "image_path": "a.png"}], model=own)


@pytest.mark.parametrize("verls", [{"ground_truth": "7"}, "{'ground_truth': '7'}"], ids=type)
def test_a_transforms_answer_comes_before_verls(prepared, project, verls):
    (project.folder / "t.py").write_text(TRANSFORMS)
    expected = {
        "last_word": "8",
        "in_place": "9",
        "as_it_is": "so 8",
        "whole_row": "7",
        "both": "5",
    }
    for name, answer in expected.items():
        rows = [{"prompt": "a", "answer": "so 8", "reward_model": verls}]
        prepared(f"data.transform=t.py:{name}", "data.eval=null", rows=rows)
        assert prepared.train[0].answer == answer, name


def test_a_transforms_messages_come_before_a_stored_completion(prepared, project):
    (project.folder / "t.py").write_text(TRANSFORMS)
    rows = [{"prompt": "a", "completion": "b"}]
    prepared("algorithm.name=sft", "data.transform=t.py:as_messages", "data.eval=null", rows=rows)
    assert learnt(prepared) == ["<s>user:c</s>assistant:D</S>"]


def test_an_alpaca_rows_input_is_part_of_its_prompt(prepared):
    rows = [{"instruction": "add", "input": text} for text in ("1 2", "")]
    prepared("data.prompt_key=instruction", "data.eval=null", rows=rows)
    assert [row.prompt for row in prepared.train] == ["add\n\n1 2", "add"]


def test_choices_that_the_prompt_does_not_show_are_pointed_out(prepared):
    prepared(rows=[{"prompt": text, "choices": ["x", "y"]} for text in ("which", "x or y")])
    (warning,) = prepared.train.summary.warnings
    assert "1 prompts" in warning and "column 'choices'" in warning


def test_prompts_that_end_in_their_own_answer_are_refused(prepared):
    def rows(last):
        return [{"prompt": turns(("user", "a"), ("assistant", last)), "answer": 7}]

    assert prepared(rows=rows("7 and so"))
    with pytest.raises(BadInput, match="nothing is left to solve"):
        prepared(rows=rows(r"so $\boxed{7}$."))


def test_prompts_that_are_evaluated_on_are_left_out_of_training(prepared):
    rows = [{"prompt": turns(("user", f"say {n}")), "id": n} for n in range(90, 97)]
    assert len(prepared(rows=rows)) == 5  # the evaluation begins at 95
    assert prepared.facts.rows == {"train": 5, "eval": 8}
    assert "2 prompts" in prepared.train.summary.warnings[0]


def test_an_evaluation_on_the_training_set_keeps_it_and_says_so(prepared):
    assert len(prepared("data.eval=train.jsonl")) == 50
    assert "both trained and evaluated on" in prepared.train.summary.warnings[0]


def test_an_environments_rows_are_told_apart_by_all_their_columns(prepared):
    rows = [{"prompt": "say 95", "answer": a} for a in ("95", "1")] + [{"prompt": "a"}] * 4
    prepared("environment.fn=t.py:ask", rows=rows)
    assert [row.answer for row in prepared.train] == ["1", None, None, None, None]


def test_no_training_set_keeps_a_prompt_that_another_holds_out(prepared, project):
    options = ["data.eval_fraction=0.2", "data.eval=null"]
    prepared(*options)
    rows = [{"prompt": prepared.train[index].prompt} for index in range(5)]
    (project.folder / "more.jsonl").write_text("\n".join(map(json.dumps, rows)))
    prepared("data.train=[train.jsonl, more.jsonl]", *options)
    assert not {row.prompt for row in prepared.eval} & {row.prompt for row in prepared.train}


def test_conversations_with_the_same_question_are_held_out_together(prepared):
    rows = [{"messages": turns(("user", f"q{n % 5}"), ("assistant", f"{n}"))} for n in range(40)]
    prepared("algorithm.name=sft", "data.eval_fraction=0.2", "data.eval=null", rows=rows)
    assert len({text.partition("assistant")[0] for text in learnt(prepared)}) == 4
    rows = [{"messages": turns(("user", "a joke"), ("assistant", f"{n}"))} for n in range(40)]
    prepared("algorithm.name=sft", "data.eval_fraction=0.2", "data.eval=null", rows=rows)
    assert prepared.facts.rows == {"train": 32, "eval": 8}


def test_a_later_evaluation_with_another_template_takes_the_rows_that_were_held_out(
    prepared, project, model
):
    options = ["data.eval_fraction=0.2", "data.eval=null"]
    prepared(*options)
    (run := Run(project.folder / "run")).create()
    shutil.copytree(model, run.model, dirs_exist_ok=True)
    shutil.copytree(project.folder, run.data, ignore=lambda *_: ["run"], dirs_exist_ok=True)

    def evaluated(override):
        side = SideFolder.create(run, "evals")
        config = load_config(project.folder / "config.yaml", [*options, override])
        _prepare_rows(config, side)
        return [row.prompt for row in Rows(side.data, "eval")]

    assert evaluated("data.prompt_template=so {prompt}") == [
        f"so {r.prompt}" for r in prepared.eval
    ]
    with pytest.raises(BadInput, match="no longer gives the rows that the run held out"):
        evaluated("data.transform=t.py:twice")

"""From stored rows to prepared ones, and their order."""

import json
import re
import shutil

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from servers import hub_with
from tiny import learnt, turns

from slurmrl.config.errors import BadInput
from slurmrl.config.schema import Data
from slurmrl.data.order import row_of
from slurmrl.data.prompts import Decoder, Encoder
from slurmrl.data.template import fill


@pytest.mark.parametrize(
    ("prompt", "settings", "text"),
    [
        ("hi", {}, "<s>user:hi</s>assistant:"),
        ("hi", {"chat_template": False}, "<s>hi"),
        ("<s>hi", {"chat_template": False}, "<s>hi"),
        ("hi", {"system_prompt": "x"}, "<s>system:x</s>user:hi</s>assistant:"),
        (turns(("system", "y")), {"system_prompt": "x"}, "<s>system:y</s>assistant:"),
        (turns(("user", "hi"), ("assistant", "so")), {}, "<s>user:hi</s>assistant:so"),
    ],
)
def test_prompts_are_templated_with_exactly_one_bos(prompt, settings, text):
    encoder = Encoder(tokenizer := tiny.make_tokenizer(), Data(**settings))
    assert tokenizer.decode(encoder.encode([prompt], [encoder.render(prompt)])[0]) == text


def test_without_a_template_a_string_goes_as_it_is_and_messages_are_refused():
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = None
    assert Encoder(tokenizer, Data()).render("hi") == "hi"
    with pytest.raises(ValueError, match="no chat template"):
        Encoder(tokenizer, Data()).render(turns(("user", "hi")))


def test_the_chat_templates_arguments_and_a_prefilled_thought(prepared, model, tmp_path):
    own = shutil.copytree(model, tmp_path / "model")
    (own / "chat_template.jinja").write_text(tiny.TEMPLATE + "{{ '<think>\n' if ponder }}")
    for value in (True, False):
        prepared(
            f"data.chat_template_args.ponder={value}", rows=[{"prompt": "<think>?"}], model=own
        )
        assert prepared.train[0].is_thinking == value
    with pytest.raises(BadInput, match="the model's template has no 'pondre'"):
        prepared("data.chat_template_args={pondre: true}", model=own)


def test_a_completion_keeps_its_tags_even_where_they_are_special_tokens():
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["</think>", "<own>"]})
    assert Decoder(tokenizer)(tokenizer("a</think><own>b</s>")["input_ids"]) == "a</think><own>b"


def test_a_prompt_template_fills_columns_and_leaves_latex_and_json_alone():
    row = {"Question": "{answer}", "info": {"n": 2}, "answer": 7}
    template = r'{question} {info.n} \boxed{} \text{cm} {"a": 1} \boxed{{answer}} \boxed{{}}'
    assert (
        fill(template, row, "") == r'{answer} 2 \boxed{} \text{cm} {"a": 1} \boxed{answer} \boxed{}'
    )
    with pytest.raises(BadInput, match="may be LaTeX or the column 'answer'"):
        fill(r"Reply as \boxed{answer}", row, "")
    with pytest.raises(BadInput, match="Did you mean 'Question'"):
        fill("{questoin}", row, "")


def test_a_prompt_template_wraps_a_string_or_the_last_user_turn(prepared):
    rows = [{"prompt": "a"}, {"prompt": turns(("user", "b"), ("assistant", "c"), ("user", "d"))}]
    assert prepared("data.prompt_template=q {prompt}", rows=rows) == [
        "<s>user:q a</s>assistant:",
        "<s>user:b</s>assistant:c</s>user:q d</s>assistant:",
    ]


def test_a_transform_changes_drops_or_splits_rows(prepared, project):
    (project.folder / "a.csv").write_text("Title\nNumber,answer\n0,a\n1,b\n2,c\n")
    prepared("data.train={path: a.csv, transform: 't.py:ask'}")
    rows = [(row.number, row.prompt, row.answer) for row in prepared.train]
    assert rows == [(0, "q0", "a"), (2, "q2", "c")]
    assert prepared.train.summary.data_sets[0]["filtered"] == 1
    prepared("data.train=a.csv", "data.transform=t.py:twice")
    assert [row.prompt for row in prepared.train] == ["0a", "0b", "1a", "1b", "2a", "2b"]
    with pytest.raises(BadInput, match=r"(?s)train.jsonl, line 1: .* in broken.*ZeroDivisionError"):
        prepared("data.transform=t.py:broken")


def test_overlong_prompts_are_refused_dropped_or_cut_and_counted(prepared):
    rows = [{"prompt": text} for text in ("abc", "0123456789", "z" * 99_999)]
    limit = ("data.max_prompt_tokens=21", "data.eval=null")
    with pytest.raises(BadInput, match=r"line 2: the prompt's 27 tokens exceed data.max_prompt_"):
        prepared(*limit, rows=rows)
    assert prepared(*limit, "data.overlong=drop") == ["<s>user:abc</s>assistant:"]
    assert prepared.train.summary.data_sets[0]["dropped"] == 2
    cut = prepared(*limit, "data.overlong=cut")
    assert cut == [f"<s>user:{text}</s>assistant:" for text in ("abc", "6789", "zzzz")]
    assert "2 prompts" in prepared.train.summary.warnings[0]
    assert prepared.facts.longest_prompt == 21
    with pytest.raises(BadInput, match=r"line 3: .* exceed the model's 128 positions"):
        prepared("data.max_prompt_tokens=9999")


def test_held_out_prompts_are_never_trained_on_whatever_the_seed(prepared):
    rows = [{"prompt": f"n {number % 50}"} for number in range(100)]
    prepared("data.eval_fraction=0.2", rows=rows)
    held = [row.prompt for row in prepared.eval][8:]
    assert prepared.facts.rows == {"train": 80, "eval": 28}
    assert not set(held) & {row.prompt for row in prepared.train}
    assert [prepared.eval.curves(i, prepared.eval[i]) for i in (7, 8)] == [["eval"], ["held_out"]]
    prepared("data.eval_fraction=0.2", "data.eval=null", "seed=1")
    assert [row.prompt for row in prepared.eval] == held


def test_a_mixture_keeps_its_names_and_all_columns(prepared, project):
    for name, row in (("a", {"q": "x", "level": 1}), ("b", {"prompt": "y"})):
        (project.folder / name).mkdir()
        (project.folder / name / "train.json").write_text(json.dumps([row] * 3))
    prepared("data.train=[{path: a/train.json, weight: 3, prompt_key: q}, {path: b, weight: 1}]")
    assert {(row.prompt, row.columns["level"]) for row in prepared.train} == {("x", 1), ("y", None)}
    prepared("data.train=[a/train.json, b/train.json]", "data.train.0.prompt_key=q")
    assert {row.data_set for row in prepared.train} == {"a/train", "b/train"}


@pytest.mark.parametrize(
    ("row", "rewards", "message"),
    [
        ({}, "exact", "line 1: no column 'answer'"),
        ({"answer": None}, "math", "line 1: column 'answer' is empty"),
        ({"answer": float("nan")}, "math", "line 1: column 'answer' must be text or a number"),
        ({"answer": 2}, "multiple_choice", "line 1: the answer is 2. Say which number means A"),
        ({"tests": []}, "code", "line 1: column 'tests' holds no test"),
        ({"tests": "f(1) == 2"}, "code", "line 1: a test has no assert"),
        ({"tests": "def check(f): assert f()"}, "code", "line 1: the tests never call check()"),
        ({"tests": "def run(): assert f()"}, "code", "line 1: the tests never call run()"),
        ({"tests": "['assert 1' 'assert 2']"}, "code", "line 1: the tests are neither JSON nor"),
        ({"data_source": "x"}, "{fn: length, sources: [y]}", "line 1: no reward applies"),
        ({}, "{fn: length, sources: [train, trian]}", "is called 'trian'. Did you mean 'train'"),
        ({}, "{fn: regex, args: {patern: a}}", "rewards.0.args: regex has no argument 'patern'"),
        ({}, "{fn: regex, args: {pattern: 42}}", "must be of type str, not 42. Quote it."),
        ({}, "judge", "judge needs the argument 'url'"),
    ],
)
def test_a_reward_that_does_not_fit_the_rows_is_refused(prepared, row, rewards, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        prepared(f"rewards=[{rewards}]", "data.eval=null", rows=[{"prompt": "a", **row}])


def test_verls_answer_comes_first_and_columns_match_in_any_case(prepared):
    rows = [{"prompt": "a", "answer": "so 7", "reward_model": {"ground_truth": "7"}, "Level": 1}]
    rows += [{"prompt": "b", "reward_model": "{'ground_truth': '8'}", "level": 2}]
    prepared(rows=rows)
    assert [(row.answer, row.columns["level"]) for row in prepared.train] == [("7", 1), ("8", 2)]


TALK = turns(("user", "a"), ("assistant", "x b"), ("user", "c"), ("assistant", "d"))
ASKED = "<s>user:a</s>assistant:"


@pytest.mark.parametrize(
    ("method", "row", "expected"),
    [
        ("sft", {"messages": TALK}, [f"{ASKED}X B</S>user:c</s>assistant:D</S>"]),
        (
            "sft",
            {"prompt": TALK[:3], "completion": TALK[3:]},
            [f"{ASKED}x b</s>user:c</s>assistant:D</S>"],
        ),
        ("sft", {"prompt": "a", "answer": 7}, [f"{ASKED}7</S>"]),
        ("sft", {"prompt": "a", "completion": TALK[:2]}, [f"{ASKED}X B</S>"]),
        ("sft", {"prompt": TALK[:2], "completion": "c"}, [f"{ASKED}x bC</S>"]),
        (
            "dpo",
            {"prompt": "a", "chosen": "ab", "rejected": "ac"},
            [f"{ASKED}B</S>", f"{ASKED}C</S>"],
        ),
        ("sft", {"text": "ab"}, ["<s>AB</S>"]),
        (
            "dpo",
            {"prompt": "a", "chosen": "b", "rejected": "c"},
            [f"{ASKED}B</S>", f"{ASKED}C</S>"],
        ),
        (
            "dpo",
            {"prompt": "a", "chosen": TALK[:2], "rejected": [TALK[0], TALK[3]]},
            [f"{ASKED}X B</S>", f"{ASKED}D</S>"],
        ),
        ("reward_model", {"chosen": "ab", "rejected": "ac"}, ["<s>aB", "<s>aC"]),
    ],
)
def test_only_the_replies_are_learnt_from(prepared, method, row, expected):
    prepared(f"algorithm.name={method}", "data.eval=null", rows=[row])
    assert learnt(prepared) == expected


def test_a_turn_that_the_template_rewrites_later_is_learnt_as_it_was_said(
    prepared, model, tmp_path
):
    own = shutil.copytree(model, tmp_path / "model")
    forgets = tiny.TEMPLATE.replace(
        "m.content", "m.content if loop.last or m.role == 'user' else m.content[-1]"
    )
    (own / "chat_template.jinja").write_text(forgets.replace("</s>", "</s> "))
    prepared("algorithm.name=sft", rows=[{"messages": TALK}], model=own)
    first, second = "<s>user:a</s> assistant:X B</S>", "<s>user:a</s> assistant:b</s> user:c</s> "
    assert learnt(prepared) == [first, f"{second}assistant:D</S>"]


def test_a_rows_tools_reach_the_template_and_a_pair_shares_its_prompt(prepared, model, tmp_path):
    own = shutil.copytree(model, tmp_path / "model")
    (own / "chat_template.jinja").write_text("{{ tools[0].name if tools }}" + tiny.TEMPLATE)
    row = {"prompt": turns(("system", "s"), ("user", "a")), "tools": '[{"name": "t"}]'}
    row |= {"chosen": TALK[:2], "rejected": [TALK[0], TALK[3]]}
    prepared("algorithm.name=dpo", "data.eval=null", rows=[row], model=own)
    assert learnt(prepared)[1] == "t<s>system:s</s>user:a</s>assistant:D</S>"
    with pytest.raises(BadInput, match="line 1: chosen and rejected must begin with the same"):
        prepared("algorithm.name=dpo", rows=[row | {"rejected": TALK[2:]}], model=own)


def test_a_reward_model_scores_the_end_of_what_is_left_and_warns_of_bare_text(prepared):
    rows = [{"chosen": "abcd", "rejected": rejected} for rejected in ("axyz", "abcx")]
    options = ["data.max_prompt_tokens=3", "data.overlong=cut", "data.eval=null"]
    prepared("algorithm.name=reward_model", *options, rows=rows)
    assert learnt(prepared) == ["<s>aB", "<s>aX"]
    assert "not in the plain chat template" in prepared.train.summary.warnings[-1]


def test_an_overlong_example_loses_its_end(prepared):
    rows = [{"prompt": "a", "completion": "bcdef"}, {"prompt": "abcdef", "completion": "g"}]
    options = ["data.max_prompt_tokens=20", "data.overlong=cut", "data.eval=null"]
    prepared("algorithm.name=sft", *options, rows=rows)
    assert learnt(prepared) == [f"{ASKED}BC"]
    assert [prepared.train.summary.data_sets[0][key] for key in ("cut", "dropped")] == [1, 1]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["algorithm.name=dpo"], "line 1: no column 'chosen', which algorithm.name=dpo asks for"),
        (["algorithm.name=sft", "data.prompt_key=q"], "line 1: sft needs `messages`, `text`, or"),
        (["trainer.freeze=[embed_token]"], "matches no parameter. Did you mean 'embed_tokens'"),
        (["trainer.freeze=['*']"], "leaves nothing to train"),
        (["lora={rank: 4, targets: [q_prj]}"], "lora.targets: 'q_prj' is no linear module"),
        (["distill.teachers=other"], "distill.teachers.0.path: its tokenizer differs"),
    ],
)
def test_a_method_that_does_not_fit_is_refused(prepared, project, model, overrides, message):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["?"])
    tokenizer.save_pretrained(shutil.copytree(model, project.folder / "other"))
    with pytest.raises(BadInput, match=re.escape(message)):
        prepared(*overrides)


def test_a_decimal_comma_is_refused(prepared):
    with pytest.raises(BadInput, match="line 2: math cannot grade against '3,5'"):
        prepared("rewards=[math]", rows=[{"prompt": "a", "answer": a} for a in ("1,250", "3,5")])


def test_a_hub_data_set_with_a_subset_and_splits(project, tmp_path):
    card = (
        "---\nconfigs:\n"
        + "".join(f"- config_name: {n}\n  data_dir: {n}\n" for n in "ab")
        + "---\n"
    )
    files = {"README.md": card.encode(), "a/train.jsonl": b'{"prompt": "other"}'}
    files |= {"b/train.jsonl": b'{"prompt": "ours"}\n' * 5, "b/test.jsonl": b'{"prompt": "t"}'}
    with hub_with("lab/set", files) as hub:
        project.env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf")}
        # The library also asks hosts of its own, which must end at ours too.
        project.env |= {f"{name}_proxy": hub.url for name in ("http", "https")} | {"no_proxy": ""}
        train = "data.train={path: lab/set, subset: b, split: 'train[:3]', args: {revision: v2}}"
        both = [train, "data.eval=lab/set", "data.eval.subset=b"]
        project.call("config.yaml", *both, "--dry-run")
        assert hub.requests == []
        report = json.loads(project.call("check", "config.yaml", *both, "--json").stdout)
    assert (report["rows"], report["eval_rows"]) == (3, 1) and "ours" in report["first_prompt"]
    assert any("v2" in request.path for request in hub.requests)


def test_preparing_finds_the_facts_and_every_stop_token(prepared, tmp_path, model):
    shutil.copytree(model, tmp_path / "model")
    (tmp_path / "model/generation_config.json").write_text(json.dumps({"eos_token_id": [7, 9]}))
    prepared(model=tmp_path / "model")
    assert (prepared.facts.stop_token_ids, prepared.facts.stored_dtype) == ([2, 7, 9], "bfloat16")
    assert prepared.train[1].columns == {"prompt": "say 1", "answer": "1"}


def test_a_half_copied_model_is_refused(prepared, tmp_path, model):
    weights = shutil.copytree(model, tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(BadInput, match="cut short"):
        prepared(model=tmp_path / "model")


@given(rows=st.integers(1, 300), seed=st.integers(0, 9), epoch=st.integers(0, 3))
def test_each_epoch_visits_every_row_once(rows, seed, epoch):
    assert sorted(row_of(epoch * rows + i, rows, seed) for i in range(rows)) == list(range(rows))

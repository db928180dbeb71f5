import json
import re
import shutil

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from slurmrl.config.errors import BadInput
from slurmrl.config.schema import Config, Data, Reward
from slurmrl.data.order import row_of
from slurmrl.data.prompts import checked_rows, prepare, tokenize
from slurmrl.data.store import Rows

GOOD = '{"prompt": "é\u2028a", "answer": "007"}\n{"prompt": "b", "answer": 0}\n'


def config_for(tmp_path, content):
    path = tmp_path / "rows.jsonl"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    config = Config(data=Data(train=str(path)), rewards=[Reward("exact")])
    config.rollout.max_new_tokens = 8
    return config


@pytest.mark.parametrize(
    "content",
    [GOOD.encode("utf-8-sig"), GOOD.encode("utf-16"), GOOD.replace("\n", "\r\n\r\n"), GOOD.strip()],
)
def test_rows_are_the_same_however_the_file_was_saved(tmp_path, content):
    rows = [row for _, row in checked_rows(config_for(tmp_path, content), "train")]
    assert rows == [{"prompt": "é\u2028a", "answer": "007"}, {"prompt": "b", "answer": 0}]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "a", ', "not valid JSON"),
        (b"[1]", "a row must be a JSON object"),
        (b'{"Prompt": "a"}', "no column 'prompt', which data.prompt_key asks for. Did you mean"),
        (b'{"prompt": "a"}', "no column 'answer'"),
        (b'{"prompt": " ", "answer": 1}', "column 'prompt' is empty"),
        (b'{"prompt": "a", "answer": null}', "column 'answer' is empty"),
        (b'{"prompt": "a", "answer": NaN}', "column 'answer' must be text or a number"),
        (b'{"prompt": [{"content": "a"}], "answer": 1}', "a prompt must be a string, or a list"),
        (b'{"prompt": "a", "prompt": "b"}', "'prompt' is given twice"),
        (b'{"prompt": "\xe9"}', "not UTF-8"),
        (b'{"prompt": "\\ud800"}', "a \\u escape is only half"),
    ],
)
def test_a_broken_row_is_named_by_its_line(tmp_path, line, message):
    with pytest.raises(BadInput, match=re.escape(f"rows.jsonl, line 3: {message}")):
        list(checked_rows(config_for(tmp_path, GOOD.encode() + line), "train"))


@pytest.mark.parametrize(
    ("prompt", "chat_template", "text"),
    [
        ("hi", True, "<s>user:hi</s>assistant:"),
        ("hi", False, "<s>hi"),
        ("<s>hi", False, "<s>hi"),
        ([("system", "x"), ("user", "hi")], True, "<s>system:x</s>user:hi</s>assistant:"),
        ([("user", "hi"), ("assistant", "so")], True, "<s>user:hi</s>assistant:so"),
    ],
)
def test_prompts_are_templated_with_exactly_one_bos(prompt, chat_template, text):
    tokenizer = tiny.make_tokenizer()
    if isinstance(prompt, list):
        prompt = [{"role": role, "content": content} for role, content in prompt]
    assert tokenizer.decode(tokenize(tokenizer, prompt, chat_template)) == text


def test_without_a_template_a_string_goes_as_it_is_and_messages_are_refused():
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = None
    assert tokenizer.decode(tokenize(tokenizer, "hi", True)) == "<s>hi"
    with pytest.raises(ValueError, match="no chat template"):
        tokenize(tokenizer, [{"role": "user", "content": "hi"}], True)


def test_preparing_finds_the_facts_and_every_stop_token(tmp_path, model):
    shutil.copytree(model, tmp_path / "model")
    (tmp_path / "model/generation_config.json").write_text(json.dumps({"eos_token_id": [7, 9]}))
    facts = prepare(config_for(tmp_path, GOOD), tmp_path / "model", tmp_path)
    assert (facts.stop_token_ids, facts.stored_dtype) == ([2, 7, 9], "bfloat16")
    assert Rows(tmp_path, "train")[1].columns == {"prompt": "b", "answer": 0}


def test_a_half_copied_model_is_refused(tmp_path, model):
    weights = shutil.copytree(model, tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(BadInput, match="cut short"):
        prepare(config_for(tmp_path, GOOD), tmp_path / "model", tmp_path)


@given(rows=st.integers(1, 40), seed=st.integers(0, 9), epoch=st.integers(0, 3))
def test_each_epoch_visits_every_row_once(rows, seed, epoch):
    assert sorted(row_of(epoch * rows + i, rows, seed) for i in range(rows)) == list(range(rows))


def test_the_order_never_changes_because_resumed_runs_depend_on_it():
    assert [row_of(ticket, 5, 0) for ticket in range(10)] == [1, 3, 4, 2, 0, 4, 0, 3, 2, 1]

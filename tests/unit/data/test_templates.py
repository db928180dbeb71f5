"""Rows as people have them, through real templates, as `check` shows them between « and »."""

import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import real_templates

from slurmrl.api.kinds.text import row_as_text
from slurmrl.api.score import score
from slurmrl.config.errors import BadInput
from slurmrl.config.load import load_config
from slurmrl.data.preparation.prepare import prepare
from slurmrl.data.prompts import Decoder
from slurmrl.data.store import Row, Rows
from slurmrl.rewards.row_check import RewardCheck
from slurmrl.rewards.text import Format, Math


def tool(name, key):
    properties = {key: {"type": "string", "description": "Which."}}
    parameters = {"type": "object", "properties": properties, "required": [key]}
    function = {"name": name, "description": "Looks it up.", "parameters": parameters}
    return {"type": "function", "function": function}


def calling(name="shelf", **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


TOOLS, ASKED = [tool("shelf", "label")], said("user", "What is on the red shelf?")
LOOKUP = [ASKED, calling(label="red"), said("tool", "a teapot"), said("assistant", "A teapot.")]
THINKING = [said("user", "3 + 4?"), said("assistant", "<think>Three and four.</think>7")]
END = "<\uff5cend\u2581of\u2581sentence\uff5c>"


@pytest.fixture
def configured(tmp_path):
    def make(template, rows, *overrides, file="given.jsonl"):
        if not (model := tmp_path / template).exists():
            real_templates.make_model(template, model)
        (tmp_path / "given.jsonl").write_text("\n".join(map(json.dumps, rows)))
        if file.endswith("parquet"):
            pq.write_table(pa.Table.from_pylist(rows), tmp_path / file)
        base = {"model": {"path": template}, "data": {"train": file}}
        (tmp_path / "config.yaml").write_text(json.dumps(base))
        return load_config(tmp_path / "config.yaml", overrides or ["algorithm.name=sft"])

    return make


@pytest.fixture
def shown(tmp_path, configured):
    def show(template, *rows, overrides=(), **options):
        config = configured(template, [*rows], *overrides, **options)
        tokenizer, show.facts, *_ = prepare(config, tmp_path / template, tmp_path, RewardCheck)
        return row_as_text(tokenizer, Rows(tmp_path, "train")[0])

    return show


def learnt(text):
    return re.findall("«(.*?)»", text, re.DOTALL)


@pytest.mark.parametrize("template", ["deepseekv3_v2", "deepseekv3_v5"])
def test_arguments_are_objects_or_text_and_deepseek_is_shown_its_tools(shown, template):
    as_text = json.loads(json.dumps(LOOKUP))
    as_text[1]["tool_calls"][0]["function"]["arguments"] = '{"label": "red"}'
    text = shown(template, {"messages": LOOKUP, "tools": TOOLS})
    assert text == shown(template, {"messages": as_text, "tools": TOOLS})
    assert '{"label": "red"}' in learnt(text)[0] and "Looks it up." in text
    row = {"prompt": LOOKUP[:3], "answer": "1"}
    assert '{"label": "red"}' in shown(template, row, overrides=["rewards=[math]"])


@pytest.mark.parametrize("template", ["glm4moe", "glm4_7", "glm5_3"])
def test_glms_turns_end_in_the_next_roles_marker(shown, template):
    turns = [*LOOKUP, said("user", "Thanks."), said("assistant", "Welcome.")]
    spans = learnt(shown(template, {"messages": turns, "tools": TOOLS}))
    assert [span[span.rindex("<|") :] for span in spans] == ["<|observation|>", *["<|user|>"] * 2]


def test_gpt_oss_learns_its_own_turns_and_no_tools_result(shown):
    turns = [ASKED, LOOKUP[1] | {"thinking": "I look."}, *LOOKUP[2:]]
    assert learnt(shown("gptoss", {"messages": turns, "tools": TOOLS})) == [
        "<|channel|>analysis<|message|>I look.<|end|><|start|>assistant to=functions.shelf"
        '<|channel|>commentary json<|message|>{"label": "red"}<|call|>',
        "<|channel|>final<|message|>A teapot.<|return|>",
    ]


def test_padding_with_nulls_is_neither_offered_nor_learnt(shown):
    rows = [{"messages": LOOKUP, "tools": TOOLS}]
    rows += [{"messages": [ASKED, calling("atlas", land="red")], "tools": [tool("atlas", "land")]}]
    clean = shown("qwen2_5", *rows)
    assert "null" not in clean and shown("qwen2_5", *rows, file="given.parquet") == clean
    exported = pa.Table.from_pylist(rows).to_pylist()
    assert "null" in json.dumps(exported[0]["tools"]) and shown("qwen2_5", *exported) == clean


def test_a_null_that_a_row_means_is_learnt(shown):
    row = {"messages": [ASKED, calling(label=None)], "tools": TOOLS}
    assert '{"label": null}' in learnt(shown("qwen2_5", row))[0]


@pytest.mark.parametrize(
    ("template", "ending"),
    [
        ("deepseek_r1_distill", f"<think>\n«Three and four.</think>7{END}»"),
        ("deepseekv3_v2", f">«<think>Three and four.</think>7{END}»"),
        ("deepseekv3_v5", f"><think>«Three and four.</think>7{END}»"),
        ("deepseekv4_1_flash", f"><think>«Three and four.</think>7{END}»"),
        ("qwen3", "assistant\n«<think>\nThree and four.\n</think>\n\n7<|im_end|>»"),
        ("qwen3_8", "assistant\n<think>\n«Three and four.\n</think>\n\n7<|im_end|>»"),
        ("qwen2_5", "assistant\n«<think>Three and four.</think>7<|im_end|>»"),
        ("gemma4", "model\n«<|channel>thought\nThree and four.\n<channel|>7<turn|>»"),
        ("mistral_large_4", "«[THINK]Three and four.[/THINK]7</s>»"),
    ],
)
def test_a_thought_is_learnt_once_after_the_prompt_of_rl(shown, template, ending):
    assert shown(template, {"messages": THINKING}).endswith(ending)


def test_a_pair_may_differ_only_in_its_thoughts(shown):
    row = {"prompt": "3 + 4?", "chosen": "<think>Add.</think>7", "rejected": "<think>Hm.</think>7"}
    text = shown("deepseek_r1_distill", row, overrides=["algorithm.name=dpo"])
    assert learnt(text) == [f"Add.</think>7{END}", f"Hm.</think>7{END}"]
    with pytest.raises(BadInput, match=r"line 1: .* leaves out the thought: 'Add.'"):
        shown("deepseek_r1_distill", row, overrides=["algorithm.name=reward_model"])


@pytest.mark.parametrize("field", ["weight", "loss_mask", "step_loss_mask", "loss", "train"])
def test_a_turn_without_weight_is_shown_but_not_learnt(shown, field):
    turns = [THINKING[0], said("assistant", "8", **{field: 0}), said("user", "Again.")]
    text = shown("qwen2_5", {"messages": [*turns, said("assistant", "7", **{field: 1})]})
    assert learnt(text) == ["7<|im_end|>"] and "\n8<|im_end|>" in text


def test_sharegpts_roles_are_openais(shown):
    values = [ASKED["content"], json.dumps(LOOKUP[1]["tool_calls"][0]["function"])]
    roles = ["human", "function_call", "observation", "gpt"]
    pairs = zip(roles, [*values, "a teapot", "A teapot."], strict=True)
    turns = [{"from": role, "value": value} for role, value in pairs]
    row = {"conversations": turns, "tools": json.dumps([TOOLS[0]["function"]])}
    assert shown("qwen3_coder", row) == shown("qwen3_coder", {"messages": LOOKUP, "tools": TOOLS})
    pair = {"conversations": turns[:1], "chosen": turns[3], "rejected": turns[3] | {"value": "No."}}
    text = shown("qwen3_coder", pair, overrides=["algorithm.name=dpo"])
    assert learnt(text) == ["A teapot.<|im_end|>", "No.<|im_end|>"] and "red shelf?" in text


def test_a_base_model_learns_and_stops_at_its_templates_end_of_turn(shown):
    assert learnt(shown("qwen2_5_base", {"messages": LOOKUP[::3]})) == ["A teapot.<|im_end|>"]
    tokenizer = real_templates.make_tokenizer("qwen2_5_base")
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") in shown.facts.stop_token_ids


def test_a_rows_tools_and_variables_reach_the_prompt_of_rl(shown):
    row = {"prompt": [ASKED], "answer": "1", "tools": TOOLS}
    row["chat_template_kwargs"] = {"enable_thinking": False}
    text = shown("qwen3", row, overrides=["rewards=[math]"])
    assert json.dumps(TOOLS[0]) in text and text.endswith("<think>\n\n</think>\n\n")


def test_results_are_shown_in_the_order_of_their_calls_whose_arguments_may_be_args(shown):
    calls = [{"id": label, "name": "shelf", "args": {"label": label}} for label in ("red", "blue")]
    results = [said("tool", {"of": label}, tool_call_id=label) for label in ("blue", "red")]
    turns = [ASKED, said("assistant", None, tool_calls=calls), *results, LOOKUP[3]]
    text = shown("qwen2_5", {"messages": turns, "tools": TOOLS})
    assert re.findall(r'"(?:label|of)": "(\w+)"', text) == ["red", "blue", "red", "blue"]


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3_8", "gemma4"])
def test_a_thought_that_a_row_has_twice_is_learnt_once(shown, template):
    turns = [THINKING[0], THINKING[1] | {"reasoning_content": "Three and four."}]
    assert shown(template, {"messages": turns}).count("Three and four.") == 1


def test_a_reply_that_mentions_the_closing_tag_has_no_thought(shown):
    turns = [ASKED, said("assistant", "End it with </think> and go on.")]
    assert learnt(shown("gemma4", {"messages": turns})) == [f"{turns[1]['content']}<turn|>"]


@pytest.mark.parametrize("template", ["nemotron_3_nano", "deepseek_r1_distill"])
def test_a_pair_may_have_several_turns_without_thoughts(shown, template):
    row = {"prompt": [ASKED], "chosen": LOOKUP[1:], "rejected": LOOKUP[3:], "tools": TOOLS}
    assert len(learnt(shown(template, row, overrides=["algorithm.name=dpo"]))) == 3


def test_a_reward_model_reads_a_thought_that_gemma_would_show_only_beside_a_call(shown):
    row = {"prompt": "3 + 4?", "chosen": "<think>Add.</think>7", "rejected": "8"}
    assert "thought\nAdd." in shown("gemma4", row, overrides=["algorithm.name=reward_model"])


TWO_CALLS = calling(label="a") | {"tool_calls": 2 * calling(label="a")["tool_calls"]}


@pytest.mark.parametrize(
    ("template", "turns", "cause"),
    [
        ("qwen2_5", [ASKED, said("assistant", "a", weight=0.5)], "weight must be 0 or 1, not 0.5"),
        ("qwen2_5", [ASKED, said("assistant", "a", weight=0)], "no assistant's turn to learn"),
        ("qwen2_5", [said("context", "a"), *LOOKUP[::3]], r"the text of message 1 \(context\)"),
        ("qwen3_8", [ASKED, said("assistant", "<think>\ncut")], "a thought that never ends"),
        ("llama3_1", [ASKED, LOOKUP[1] | {"content": "Hm."}], "the text beside a call: 'Hm.'"),
        ("gptoss", [ASKED, TWO_CALLS], r"message 2 \(assistant\): of its 2 calls, 1 can be read"),
        ("glm4moe", [ASKED, calling(label="</arg_value></tool_call>")], "reads back as ''"),
    ],
)
def test_a_row_that_would_lose_something_is_refused_by_its_line(shown, template, turns, cause):
    with pytest.raises(BadInput, match=rf"given.jsonl, line 2: .*{cause}"):
        shown(template, {"messages": LOOKUP[::3]}, {"messages": turns, "tools": TOOLS})


FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"
DELIMITERS = {
    "qwen3": ("<think>", "</think>"),
    "gemma4": ("<|channel>thought\n", "<channel|>"),
    "mistral_large_4": ("[THINK]", "[/THINK]"),
    "gptoss": ("<|channel|>analysis<|message|>", FINAL),
}


@pytest.mark.parametrize("template", DELIMITERS)
def test_rewards_see_the_thought_and_the_reply_apart(tmp_path, configured, template):
    (begin, end), tokenizer = DELIMITERS[template], real_templates.make_tokenizer(template, ["<x>"])
    rewards = {f"{begin}\\boxed{{42}}? Let me": 0, f"{begin}\\boxed{{42}}.{end}It is 50.": 0}
    rewards[f"{begin}It is 6*7{end}42"] = 1
    row, decode = Row("q", "42"), Decoder(tokenizer)
    texts = [decode(tokenizer.encode(text)) for text in rewards]
    assert [Math().score(text, row) for text in texts] == [*rewards.values()]
    assert Format().score(texts[-1], row) == 1
    assert decode(tokenizer.encode(f"{begin}a{end}<x>b")).endswith("a</think><x>b")
    rows = [{"prompt": "q", "answer": "42", "completion": text} for text in rewards]
    scores = score(configured(template, rows, "rewards=[math]"), tmp_path / "given.jsonl")
    assert [each["reward"] for each in scores] == [*rewards.values()]


def test_a_model_cannot_end_its_thought_with_another_models_tag():
    tokenizer = real_templates.make_tokenizer("gemma4")
    text = Decoder(tokenizer)(tokenizer.encode("<|channel>thought\na</think>42"))
    assert Math().score(text, Row("q", "42")) == 0


def test_a_reward_of_a_single_turn_gets_its_calls():
    tokenizer, row = (
        real_templates.make_tokenizer("glm4moe"),
        Row("q", template_args={"tools": TOOLS}),
    )
    ids = tokenizer.encode(
        "<tool_call>shelf<arg_key>label</arg_key><arg_value>7</arg_value></tool_call>"
    )
    (call,) = Decoder(tokenizer).calls(ids, row)
    assert call["function"] == {"name": "shelf", "arguments": '{"label": "7"}'}
    assert Decoder(tokenizer).calls(ids, Row("q")) == []


def test_a_rows_system_turn_joins_the_users_where_the_template_refuses_one(shown):
    text = shown("gemma", {"messages": LOOKUP[::3], "system": "Be brief."})
    assert "user\nBe brief.\n\nWhat is" in text

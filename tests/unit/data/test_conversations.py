"""A long conversation's texts and masks, against rendering it anew for every reply."""

import os
import random
from importlib.util import find_spec
from pathlib import Path

import pytest
import tiny
import tiny_chat

from slurmrl.config.errors import BadInput
from slurmrl.config.schema import Data
from slurmrl.data.conversations import Conversations, cut
from slurmrl.data.prompts import Encoder
from slurmrl.data.store import Row
from slurmrl.models.chat.formats import ChatFormat
from slurmrl.models.chat.transcripts import transcripts

REAL = Path(find_spec("trl").origin).parent / "chat_templates"
COMMON = ["qwen3", "qwen2_5", "deepseek_r1_distill", "llama3_1", "gemma3", "gptoss"]
OTHERS = sorted({p.stem for p in REAL.glob("*.jinja") if "training" not in p.stem} - set(COMMON))
FAR_SIGHTED = {
    "numbers its turns": tiny.TEMPLATE.replace("m.role", "loop.index"),
    "forgets old turns": tiny.TEMPLATE.replace(
        "m.content", "m.content if loop.revindex < 30 else 0"
    ),
}


def talk(replies, seed=0, calls=0.0, thoughts=0.0):
    """A conversation, with the given shares of replies that call a tool and that think."""
    chance, turns = random.Random(seed).random, tiny.turns(("system", "s"), ("user", "begin"))
    for n in range(replies):
        thought = f"<think>\nhm {n}\n</think>\n\n" if chance() < thoughts else ""
        reply = {"role": "assistant", "content": f"{thought}ab {n}"}
        if chance() < calls:
            function = {"name": f"f{n % 3}", "arguments": {"n": n}}
            reply["tool_calls"] = [{"id": f"{n:09}", "type": "function", "function": function}]
            turns += [reply, {"role": "tool", "tool_call_id": f"{n:09}", "content": f"r{n}"}]
        else:
            turns += [reply, {"role": "user", "content": f"q{n}"}]
    return turns[:-1]


def one_by_one(chat, turns, replies):
    found = []
    for index in replies:
        text, asked = chat.render(turns[: index + 1], "whole"), chat.render(turns[:index], "ask")
        span = range(len(os.path.commonprefix([asked, text])), len(text))  # noqa: RUF071
        earlier = found.pop()[1] if found and text.startswith(found[-1][0]) else []
        found.append((text, [*earlier, span]))
    return found


def compare(template, *conversations):
    chat, compared = Encoder(tiny_chat.make_tokenizer(template), Data()).chat, 0
    for turns in conversations:
        replies = [index for index, turn in enumerate(turns) if turn["role"] == "assistant"]
        try:
            expected = one_by_one(chat, turns, replies)
        except Exception:  # not every template takes tools, or a system turn
            continue
        assert list(transcripts(chat, turns, replies, turns[: replies[0]])) == expected
        compared += 1
    return compared


def sequences(template, turns, method="sft", **limits):
    tokenizer = tiny_chat.make_tokenizer(template)
    conversations = Conversations(Encoder(tokenizer, Data()), tokenizer, [2], method, **limits)
    if method == "sft":
        return conversations.sequences(Row("", [turns]))
    return conversations.sequences(Row(turns[:2], [turns[2:], turns[2:-2]]))


@pytest.mark.parametrize("name", COMMON)
def test_a_common_template_gives_the_texts_that_the_model_would_have_written(name):
    assert compare((REAL / f"{name}.jinja").read_text(), talk(20), talk(20, 1, 0.8, 0.7))


@pytest.mark.full
@pytest.mark.parametrize("name", COMMON + OTHERS)
def test_so_does_every_real_template(name):
    talks = [talk(24), talk(24)[1:], talk(30, 2, 0.5, 0.5), talk(30, 3, 0.9, 1), talk(30, 4, 0.9)]
    if not compare((REAL / f"{name}.jinja").read_text(), *talks):
        pytest.skip("the template takes no plain text")


@pytest.mark.parametrize("name", FAR_SIGHTED)
def test_so_does_a_template_that_looks_far_back(name):
    assert compare(FAR_SIGHTED[name], talk(30))


@pytest.mark.parametrize("method", ["sft", "dpo", "reward_model"])
def test_the_turns_rendered_grow_no_faster_than_the_conversation(monkeypatch, method):
    render, rendered = ChatFormat.render, []

    def counted(self, messages, *arguments):
        rendered[-1] += len(messages)
        return render(self, messages, *arguments)

    monkeypatch.setattr(ChatFormat, "render", counted)
    for replies in (30, 300):
        rendered.append(0)
        sequences(tiny.TEMPLATE, talk(replies), method)
    assert rendered[1] < 13 * rendered[0]


@pytest.mark.parametrize("method", ["sft", "dpo", "reward_model"])
@pytest.mark.parametrize("limit", [20, 45, 50])
def test_a_cut_is_the_same_without_tokenizing_the_rest(method, limit):
    turns, scores = talk(60), method == "reward_model"
    whole = sequences(tiny.TEMPLATE, turns, method)
    starts = sequences(tiny.TEMPLATE, turns, method, limit=limit, cuts=True)
    assert limit < len(starts[0]["token_ids"]) < len(whole[0]["token_ids"])
    assert [cut(s, limit, scores) for s in starts] == [cut(s, limit, scores) for s in whole]


def test_a_row_that_needs_too_many_sequences_is_refused_unless_it_is_overlong_anyway():
    template, turns = (REAL / "qwen3.jinja").read_text(), talk(600)
    with pytest.raises(BadInput, match="more than 512 sequences"):
        sequences(template, turns)
    (overlong,) = sequences(template, turns, limit=100)
    assert len(overlong["token_ids"]) > 100

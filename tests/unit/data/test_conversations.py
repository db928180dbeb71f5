"""A long conversation's tokens and masks, against making them anew for every reply."""

import random
import re
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import Mock

import pytest
import tiny
import tiny_chat
from tokenizers import AddedToken, pre_tokenizers

from slurmrl.api.kinds.text import row_as_text
from slurmrl.config.errors import BadInput
from slurmrl.config.schema import Data
from slurmrl.data import conversations
from slurmrl.data.conversations import Conversations
from slurmrl.data.prompts import Encoder
from slurmrl.data.sequences import TokenizedText, cut, length, whole
from slurmrl.data.store import Row
from slurmrl.models.chat.formats import ChatFormat
from slurmrl.models.chat.lessons import Lessons, TurnEndings
from slurmrl.models.chat.template import Template
from slurmrl.trainers.text.rows import TextRows

REAL = Path(find_spec("trl").origin).parent / "chat_templates"
QWEN3, DEEPSEEK = ((REAL / f"{n}.jinja").read_text() for n in ("qwen3", "deepseek_r1_distill"))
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


def with_results_from_the_user(turns):
    def result(turn):
        return {"role": "user", "content": f"<tool_response>{turn['content']}</tool_response>"}

    return [result(turn) if turn["role"] == "tool" else turn for turn in turns]


def tokenizer_for(template, **options):
    """As a real one, it has a token for each of the template's tags."""
    tokenizer, tags = tiny_chat.make_tokenizer(template), re.findall(r"<[^<>\s{}'\"]+>", template)
    options = {"normalized": False} | options
    tokenizer.add_tokens([AddedToken(tag, **options) for tag in sorted(set(tags))])
    return tokenizer


def stops(tokenizer):
    return [2, *Template(tokenizer).ending_tokens([2])]


def one_by_one(tokenizer, turns):
    chat, texts, found = Encoder(tokenizer, Data()).chat, [], []
    if any(map(chat.thinks, turns)):
        chat = chat.with_defaults(None, chat.template.thinking_switch)
    lessons = Lessons(chat, TurnEndings(chat.template, stops(tokenizer)), chat.as_taken(turns))
    for index in (index for index, turn in enumerate(turns) if turn["role"] == "assistant"):
        text, learnt = lessons.text_up_to(index)
        span = learnt.start, learnt.stop
        earlier = texts.pop()[1] if texts and text.startswith(texts[-1][0]) else []
        texts.append((text, [*earlier, span]))
    for text, spans in texts:
        encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        ids, offsets, counted = encoded.input_ids, encoded.offset_mapping, []
        for start, end in spans:
            inside = [i for i, (a, b) in enumerate(offsets) if i and b > start and a < end]
            counted.append([inside[0], inside[-1] + 1])
        found.append({"token_ids": ids[: counted[-1][1]], "spans": counted})
    return found


def sequences(tokenizer, turns, method="sft", **limits):
    encoder = Encoder(tokenizer, Data())
    conversations = Conversations(encoder, tokenizer, stops(tokenizer), method, **limits)
    if method == "sft":
        return conversations.sequences(Row("", [turns]))
    return conversations.sequences(Row(turns[:2], [turns[2:], turns[2:-2]]))


def compare(tokenizer, *talks):
    compared = 0
    for turns in talks:
        try:
            expected = one_by_one(tokenizer, turns)
        except Exception:  # not every template takes tools, or a system turn
            continue
        assert list(whole(sequences(tokenizer, turns))) == expected
        compared += 1
    return compared


@pytest.mark.parametrize("name", COMMON)
def test_a_common_template_gives_the_tokens_that_the_model_would_have_written(name):
    tokenizer = tokenizer_for((REAL / f"{name}.jinja").read_text())
    assert compare(tokenizer, talk(20), talk(20, 1, 0.8, 0.7))


@pytest.mark.full
@pytest.mark.parametrize("name", COMMON + OTHERS)
def test_so_does_every_real_template(name):
    talks = [talk(18)[1:], talk(22, 2, 0.5, 0.5), talk(22, 3, 0.8, 1)]
    talks.append(with_results_from_the_user(talk(18, 4, 0.8, 0.8)))
    if not compare(tokenizer_for((REAL / f"{name}.jinja").read_text()), *talks):
        pytest.skip("the template takes no plain text")


@pytest.mark.parametrize("name", FAR_SIGHTED)
def test_so_does_a_template_that_looks_far_back(name):
    assert compare(tokenizer_for(FAR_SIGHTED[name]), talk(30))


@pytest.mark.parametrize("scheme", ["first", "always"])
@pytest.mark.parametrize("option", ["lstrip", "rstrip", "single_word", "normalized"])
def test_so_does_a_tokenizer_that_minds_what_is_around_a_tag(scheme, option):
    tokenizer = tokenizer_for(QWEN3, **{option: True})
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("_", scheme)
    assert compare(tokenizer, talk(6, 1, 0.5, 0.5))


SHAPES = {
    "plain": (tiny.TEMPLATE, "sft", talk),
    "pairs": (tiny.TEMPLATE, "dpo", talk),
    "scores": (tiny.TEMPLATE, "reward_model", talk),
    "questions": (QWEN3, "sft", talk),
    "tools": (QWEN3, "sft", lambda replies: talk(replies, calls=1)),
    "thoughts": (QWEN3, "sft", lambda replies: talk(replies, 0, 0.8, 0.9)),
    "long memory": (DEEPSEEK, "sft", lambda replies: talk(replies, calls=0.5)),
    "results": (QWEN3, "sft", lambda n: with_results_from_the_user(talk(n, 0, 0.8, 0.9))),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_the_work_and_the_stored_tokens_grow_as_the_turns_do(monkeypatch, shape):
    """At ten times the turns, a square would be a hundred times as much."""
    (template, method, make), costs = SHAPES[shape], []

    def count(owner, name, place):
        def counted(self, work, *arguments):
            costs[-1][place] += len(work)
            return real(self, work, *arguments)

        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, counted)

    count(ChatFormat, "render", 0)
    count(TokenizedText, "tokenize", 1)
    for replies in (20, 200):
        costs.append([0, 0])
        found = sequences(tokenizer_for(template), make(replies), method)
        costs[-1].append(sum(len(sequence["token_ids"]) for sequence in found))
    assert all(large < 14 * small for small, large in zip(*costs, strict=True)), costs


def test_the_trainer_gets_whole_sequences_and_check_shows_what_each_adds():
    tokenizer, turns = tokenizer_for(QWEN3), talk(3)
    row, kind = Row("", sequences=sequences(tokenizer, turns)), Mock()
    kind.config.algorithm.name = "sft"
    trees = TextRows.read(kind, [row])
    for tree, expected in zip(trees, one_by_one(tokenizer, turns), strict=True):
        assert [*tree.prompt_ids, *tree.completions[0].token_ids] == expected["token_ids"]
        assert expected["spans"] == [[len(tree.prompt_ids), len(expected["token_ids"])]]
    shown = row_as_text(tokenizer, row)
    assert shown.count("begin") == 1 and shown.count(" tokens as above]") == 2
    assert shown.endswith("assistant\n«<think>\n\n</think>\n\nab 2<|im_end|>»")


def plainly_cut(sequences, limit, scores):
    for sequence in whole(sequences):
        spans = [[start, min(end, limit)] for start, end in sequence["spans"] if start < limit]
        if spans := [[limit - 1, limit]] if scores else spans:
            yield {"token_ids": sequence["token_ids"][:limit], "spans": spans}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("limit", [45, 50, 130])
def test_a_cut_is_the_same_without_tokenizing_the_rest(shape, limit):
    template, method, make = SHAPES[shape]
    tokenizer, turns, scores = tokenizer_for(template), make(50), method == "reward_model"
    turns[7]["content"] += "long" * 400
    full = sequences(tokenizer, turns, method)
    starts = sequences(tokenizer, turns, method, limit=limit, cuts=True)
    assert limit < max(map(length, starts)) and starts != full
    assert list(whole(cut(starts, limit, scores))) == list(plainly_cut(full, limit, scores))


def test_a_cut_reply_is_not_ended_by_a_stop_token_inside_it():
    tokenizer = tokenizer_for(tiny.TEMPLATE)
    reply = f"a{tokenizer.decode([2])}{'long' * 2000}"
    turns = [{"role": "user", "content": "q"}, {"role": "assistant", "content": reply}]
    (found,) = whole(cut(sequences(tokenizer, turns, limit=100, cuts=True), 100, scores=False))
    assert 2 in found["token_ids"][found["spans"][0][0] :] and found["spans"][-1][1] == 100


def test_a_cut_keeps_a_sequence_whose_start_was_in_one_that_it_drops():
    first = {"token_ids": [1, 2, 3], "spans": [[1, 3]]}
    dropped = {"shared": 1, "token_ids": [4, 5, 6, 7, 8], "spans": [[5, 6]]}
    last = {"shared": 3, "token_ids": [9], "spans": [[3, 4]]}
    kept = whole(cut([first, dropped, last], 5, scores=False))
    assert list(kept) == [first, {"token_ids": [1, 4, 5, 9], "spans": [[3, 4]]}]


def test_a_row_with_too_many_tokens_is_refused_unless_it_is_overlong_anyway(monkeypatch):
    monkeypatch.setattr(conversations, "ROW_TOKENS", 10_000)
    tokenizer, turns = tokenizer_for(QWEN3), talk(60)
    with pytest.raises(BadInput, match="more than the 10,000 tokens"):
        sequences(tokenizer, turns)
    (overlong,) = sequences(tokenizer, turns, limit=1000)
    assert length(overlong) > 1000
    assert cut(sequences(tokenizer, turns, limit=200, cuts=True), 200, scores=False)

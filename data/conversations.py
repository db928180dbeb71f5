"""Rows to learn from as they are: whole conversations, and which of their tokens count."""

import operator
import os
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from ..config.errors import BadInput
from ..models.images import image_names
from .prompts import Encoder
from .store import Prompt, Row

if TYPE_CHECKING:
    from ..models.vision import Vision

Sequence = dict[str, list]
"""Its `token_ids`, and the `spans` of those that count."""


class Conversations:
    def __init__(self, encoder: Encoder, tokenizer: Any, stops: list[int], method: str) -> None:
        self._encoder, self._tokenizer, self._stops = encoder, tokenizer, set(stops)
        self._method = method

    def sequences(self, row: Row, vision: "Vision | None" = None) -> list[Sequence]:
        """A row's answer holds its replies: one, or the chosen and the rejected."""
        encoder = self._encoder.with_defaults(row.system, row.template_args)
        found = []
        for reply in row.answer:
            shown = [row.pictures.get(n) for n in image_names(row.prompt) + image_names(reply)]
            for text in self._texts(row.prompt, reply, encoder):
                sequence = self._encode(*text)
                found.append(_with_images(sequence, shown, row, vision) if vision else sequence)
        if self._method == "sft":
            return found
        if len(found) != 2:
            raise BadInput(
                "the chat template rewrites earlier turns, so each reply must be one turn"
            )
        if found[0]["token_ids"][0] != found[1]["token_ids"][0]:
            raise BadInput("chosen and rejected must begin with the same prompt")
        return found

    def is_bare(self, prompt: Prompt, reply: Prompt) -> bool:
        return isinstance(reply, str) and (not prompt or self._encoder.is_bare(prompt))

    def _texts(
        self, prompt: Prompt, reply: Any, encoder: Encoder
    ) -> list[tuple[str, list[range], bool]]:
        """More than one where the template rewrites a turn once others follow it."""
        render, scores = encoder.render, self._method == "reward_model"
        if self.is_bare(prompt, reply):
            start, end = render(prompt) if prompt else "", self._tokenizer.eos_token or ""
            text = start + reply + end * (not scores and not reply.endswith(end))
            return [(text, [range(len(start), len(text))], True)]
        turns, later = as_turns(prompt, "user"), as_turns(reply, "assistant")
        texts: list[tuple[str, list[range], bool]] = []
        for turn in later:
            before, turns = turns, [*turns, turn]
            if turn["role"] != "assistant" or not before:
                continue
            is_prefilled = turn is later[0] and before[-1]["role"] == "assistant"
            if is_prefilled:
                turns[-2:] = [turn | {"content": before[-1]["content"] + turn["content"]}]
            text, asked = render(turns, "whole"), render(before, None if is_prefilled else "ask")
            start = os.path.commonprefix([asked, text])  # noqa: RUF071
            spans = texts.pop()[1] if texts and (scores or text.startswith(texts[-1][0])) else []
            texts.append((text, [*spans, range(len(start), len(text))], False))
        if not texts:
            raise BadInput("there is no assistant's turn to learn from")
        return texts

    def _encode(self, text: str, spans: list[range], is_bare: bool) -> Sequence:
        """As one text, so that tokens merge across the turns' borders as they always do."""
        encoded = self._tokenizer(
            text, add_special_tokens=is_bare, return_offsets_mapping=True, verbose=False
        )
        ids, offsets = encoded["input_ids"], encoded["offset_mapping"]
        if ids[:2] == [self._tokenizer.bos_token_id] * 2:
            ids, offsets = ids[1:], offsets[1:]
        if self._method == "reward_model":
            return {"token_ids": ids, "spans": [[len(ids) - 1, len(ids)]]}
        counted = []
        for span in spans:
            inside = [
                i for i, (a, b) in enumerate(offsets) if i and b > span.start and a < span.stop
            ]
            if inside:  # what a template puts after the stop token is never generated
                last = max((i for i in inside if ids[i] in self._stops), default=inside[-1])
                counted.append([inside[0], last + 1])
        if not counted:
            raise BadInput("the reply has no tokens")
        return {"token_ids": ids[: counted[-1][1]], "spans": counted}


def _with_images(sequence: Sequence, shown: list[Any], row: Row, vision: "Vision") -> Sequence:
    ids: list[int] = []
    bounds = [0, *(place for span in sequence["spans"] for place in span)]
    ends = []
    for number, (start, end) in enumerate(pairwise(bounds)):
        part = sequence["token_ids"][start:end]
        if (count := part.count(vision.token_id)) and number % 2:
            raise BadInput("the assistant's turn holds an image, which no model can learn to write")
        ids += vision.expand(part, shown[:count], row.pictures)
        shown = shown[count:]
        ends.append(len(ids))
    return {"token_ids": ids, "spans": [ends[i : i + 2] for i in range(0, len(ends), 2)]}


def as_turns(text: Prompt, role: str) -> list[dict[str, Any]]:
    return [{"role": role, "content": text}] * bool(text) if isinstance(text, str) else [*text]


def without_repeats(prompt: Prompt, replies: list[Any]) -> tuple[Prompt, list[Prompt]]:
    """Many data sets have the prompt once more at the start of each reply."""
    if all(isinstance(reply, str) for reply in replies):
        repeats = isinstance(prompt, str) and len(replies) > 1
        repeats = repeats and all(each.startswith(prompt) and each != prompt for each in replies)
        return prompt, [reply[len(prompt) * repeats :] for reply in replies]
    replies = [as_turns(reply, "assistant") for reply in replies]
    first, last, given = replies[0], replies[-1], as_turns(prompt, "user")
    if first[0]["role"] == last[0]["role"] == "assistant" or (len(replies) == 1 and not prompt):
        return prompt, replies
    if len(replies) == 1:
        ends = [place + 1 for place, turn in enumerate(first) if turn == given[-1]]
        if not ends:
            return prompt, replies
        count = ends[0]
    else:
        count = [*map(operator.eq, first[:-1], last[:-1]), False].index(False)
        if not count or not first[count]["role"] == last[count]["role"] == "assistant":
            raise BadInput("chosen and rejected must begin with the same prompt")
    system = [turn for turn in given[:1] if turn["role"] == "system" != first[0]["role"]]
    return system + first[:count], [reply[count:] for reply in replies]


def cut(sequence: Sequence, limit: int, scores: bool) -> Sequence | None:
    """Without its end. None if nothing that counts is left."""
    ids = sequence["token_ids"][:limit]
    spans = [[start, min(end, limit)] for start, end in sequence["spans"] if start < limit]
    spans = [[len(ids) - 1, len(ids)]] if scores else spans
    return {"token_ids": ids, "spans": spans} if spans else None

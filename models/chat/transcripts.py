"""The texts in which a conversation's replies are learnt, each as the model would have written it.

A reply's text is the conversation rendered up to it. Rendering that for every reply would take time
in the square of the turns, so what a reply adds is predicted from the few turns before it. A
stretch of predictions is kept only if it adds up to what the template makes of all the turns.
"""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from ...config.errors import BadInput
from ...config.limits import SEQUENCES
from ..images import Message
from .formats import ChatFormat

FEW_REPLIES = 8
"""The first replies of a conversation are too cheap to be worth predicting."""


class Addition(NamedTuple):
    """What a reply, with the turns that lead up to it, appends to the text of the reply before."""

    text: str
    written: int
    """How many characters at the end of the whole text the model writes."""


def transcripts(
    chat: ChatFormat, turns: list[Message], replies: list[int], opening: list[Message]
) -> Iterator[tuple[str, list[range]]]:
    """Yield each text with the characters that the model writes in it.

    There are several where the template rewrites a turn once others follow it. `replies` are the
    indices of the turns to learn, and `opening` is what the model has read before the first.
    """
    additions = _predict_all(chat, turns, replies)
    text, spans = "", list[range]()
    done, stride, count = 0, 1, 1
    while done < len(replies):
        stretch = list(filter(None, takewhile(bool, additions[done : done + stride])))
        taken = max(len(stretch), 1)
        last = replies[done + taken - 1]
        longer, span = chat.find_turn(turns[:last] if done else opening, turns[: last + 1])
        if taken > 1:
            predicted = text + "".join(addition.text for addition in stretch)
            if predicted != longer or stretch[-1].written != len(span):
                stride = taken // 2
                continue
            end = len(text)
            for addition in stretch[:-1]:
                end += len(addition.text)
                spans.append(range(end - addition.written, end))
        elif not longer.startswith(text):
            _check_count(count := count + 1)
            yield text, spans
            spans = []
        spans.append(span)
        text, done, stride = longer, done + taken, 2 * taken
    yield text, spans


def _predict_all(
    chat: ChatFormat, turns: list[Message], replies: list[int]
) -> list[Addition | None]:
    """Each reply's addition, or None for one that must be rendered with all the turns before it.

    Templates treat the system turn and the user's latest turn specially, so the few turns that are
    rendered always begin with those.
    """
    system = [turn for turn in turns[:1] if turn["role"] == "system"]
    users = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
    additions: list[Addition | None] = [None] * FEW_REPLIES
    count = 1
    for number in range(FEW_REPLIES, len(replies)):
        start, previous, reply = replies[number - 2 : number + 1]
        asked = bisect_left(users, start)
        head = system + [turns[index] for index in users[asked - 1 : asked]]
        try:
            earlier = chat.render(head + turns[start : previous + 1], "whole")
            text, span = chat.find_turn(head + turns[start:reply], head + turns[start : reply + 1])
        except Exception:  # the template wants more of the conversation
            additions.append(None)
            continue
        if text.startswith(earlier):
            additions.append(Addition(text[len(earlier) :], len(span)))
        else:
            _check_count(count := count + 1)
            additions.append(None)
    return additions


def _check_count(count: int) -> None:
    if count > SEQUENCES:
        raise BadInput(
            f"the chat template rewrites earlier turns, so its replies need more than {SEQUENCES} "
            "sequences, the most that a row may have. A transform can split the conversation."
        )

"""One episode's calls to the model: each one's prompt as tokens, and all of them as sequences."""

import json
from dataclasses import dataclass, field
from typing import Any

from ..config.errors import BadInput
from ..data.images import Message, Picture, image_names
from ..data.prompts import Encoder
from ..data.tool_text import with_parsed_arguments
from ..data.vision import Vision
from .engine import Completion

_MARK = "\ue000the reply\ue001"


@dataclass(eq=False)
class Call:
    number: int
    messages: list[Message]
    tools: list[dict[str, Any]]
    essence: list[Any]
    prompt_ids: list[int]
    parent: "Call | None"
    """The earlier call whose conversation it goes on with."""
    completion: Completion = field(default_factory=Completion)
    reply: Message | None = None
    is_trimmed: bool = False
    """A stop string was sampled, which the reply leaves out."""

    @property
    def token_ids(self) -> list[int]:
        return self.prompt_ids + self.completion.token_ids

    @property
    def places(self) -> range:
        return range(len(self.prompt_ids), len(self.token_ids))

    @property
    def conversation(self) -> list[Message]:
        return [*self.messages, self.reply or {}]


class Prompter:
    def __init__(
        self,
        encoder: Encoder,
        tokenizer: Any,
        vision: Vision | None,
        stops: list[int],
        rerender: bool,
    ) -> None:
        self._encoder, self._tokenizer, self._vision = encoder, tokenizer, vision
        self._stops, self._rerender = set(stops), rerender

    def call(
        self,
        number: int,
        messages: list[Message],
        tools: list[dict[str, Any]],
        earlier: list[Call],
        pictures: dict[str, Picture],
    ) -> Call:
        """Where it goes on from an earlier call, that one's very tokens begin its prompt."""
        essence = [tools, *map(_essence, messages)]
        parents = [
            each
            for each in earlier
            if each.reply is not None
            and len(essence) > len(each.essence) + 1
            and essence[: len(each.essence) + 1] == [*each.essence, _essence(each.reply)]
        ]
        parent = max(parents, key=lambda each: (len(each.essence), each.number), default=None)
        ids = None
        if parent and not parent.is_trimmed and not self._rerender:
            ids = self._continued(parent, messages, pictures)
        if ids is None:
            try:
                text = self._render(messages, tools)
            except Exception as error:  # a chat template can raise anything
                raise BadInput(f"the chat template refuses these messages: {error}") from None
            ids = self._encode(text, messages, pictures)
        if not ids:
            raise BadInput("the prompt has no tokens")
        return Call(number, messages, tools, essence, ids, parent)

    def _continued(
        self, parent: Call, messages: list[Message], pictures: dict[str, Picture]
    ) -> list[int] | None:
        """The template shows what follows the reply, whatever it would make of the reply itself."""
        place = len(parent.messages)
        marked = [
            *messages[:place],
            {"role": "assistant", "content": _MARK},
            *messages[place + 1 :],
        ]
        try:
            _, after = self._render(marked, parent.tools).split(_MARK)
        except Exception:  # it wants the reply's tool calls, or leaves the reply out
            return None
        ids = self._encode(after, messages[place + 1 :], pictures)
        if parent.completion.token_ids[-1] in self._stops:  # the model has ended the turn itself
            end = next((i for i, each in enumerate(ids[:3]) if each in self._stops), None)
            ids = ids if end is None else ids[end + 1 :]
        return parent.token_ids + ids

    def _render(self, messages: list[Message], tools: list[dict[str, Any]]) -> str:
        return self._encoder.render(messages, None, **{"tools": tools} if tools else {})

    def _encode(
        self, text: str, messages: list[Message], pictures: dict[str, Picture]
    ) -> list[int]:
        ids = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        shown = [pictures[name] for name in image_names(messages)]
        return self._vision.expand(ids, shown, pictures) if self._vision else ids


def without_retries(calls: list[Call]) -> list[Call]:
    """Of the answers to one prompt: those that the agent went on with, or else the last."""
    answered = [each for each in calls if each.reply is not None]
    continued = {each.parent for each in calls}
    kept = []
    for call in answered:
        same = [each for each in answered if each.prompt_ids == call.prompt_ids]
        if call in continued or (call is same[-1] and continued.isdisjoint(same)):
            kept.append(call)
    return kept


def join(calls: list[Call]) -> list[list[Call]]:
    """Each list is one sequence: its last call's tokens, of which the others' are the start."""
    sequences: list[list[Call]] = []
    for call in reversed(calls):
        ids = call.token_ids
        following = (own for own in reversed(sequences) if own[0].prompt_ids[: len(ids)] == ids)
        if sequence := next(following, None):
            sequence.insert(0, call)
        else:
            sequences.append([call])
    return sorted(sequences, key=lambda own: own[0].number)


def _essence(message: Message) -> Any:
    """What stays the same when an agent sends a reply back in its client's own form."""
    content, calls = message["content"], with_parsed_arguments([message])[0].get("tool_calls")
    named = [[each["function"].get(key) for key in ("name", "arguments")] for each in calls or ()]
    text = content.strip() if isinstance(content, str) else content
    return message["role"], text, json.dumps(named, sort_keys=True)

"""One episode's calls to the model: each one's prompt as tokens, and all of them as sequences."""

import copy
import json
from dataclasses import dataclass, field
from typing import Any

from ...config.errors import BadInput
from ...data.prompts import Encoder
from ...models.chat.tool_text import with_parsed_arguments
from ...models.images import Message, Picture, image_names
from ...models.vision import Vision
from ..engines.base import Completion

_MARK = "\ue000the reply\ue001"
_MOST_CHARACTERS_A_TOKEN = 32  # so that a text far past the limit is never tokenized


class OverLimit(BadInput):
    pass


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
    is_cut: bool = False
    """By a limit of the run's, and not by one that the agent asked for."""

    @property
    def token_ids(self) -> list[int]:
        return self.prompt_ids + self.completion.token_ids

    @property
    def places(self) -> range:
        return range(len(self.prompt_ids), len(self.token_ids))

    @property
    def start(self) -> int:
        """The place of the model's first reply in the conversation."""
        return self.parent.start if self.parent else len(self.messages)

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
        max_tokens: int,
    ) -> None:
        self._encoder, self._tokenizer, self._vision = encoder, tokenizer, vision
        self._stops, self._rerender, self.max_tokens = set(stops), rerender, max_tokens
        self._special = [
            each.content for each in tokenizer.added_tokens_decoder.values() if each.special
        ]
        self._of_images = [tokenizer.convert_ids_to_tokens(vision.token_id)] if vision else []

    def with_defaults(self, system: str | None, template_args: dict[str, Any]) -> "Prompter":
        """A prompter for the episodes of one row."""
        own = copy.copy(self)
        own._encoder = self._encoder.with_defaults(system, template_args)
        return own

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
        messages = [
            _defused(m, self._special if m["role"] == "tool" else self._of_images) for m in messages
        ]
        return self._encoder.render(messages, None, **{"tools": tools} if tools else {})

    def _encode(
        self, text: str, messages: list[Message], pictures: dict[str, Picture]
    ) -> list[int]:
        if len(text) > _MOST_CHARACTERS_A_TOKEN * self.max_tokens:
            raise OverLimit(
                f"{len(text):,} characters exceed environment.max_tokens={self.max_tokens}"
            )
        ids = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        shown = [pictures[name] for name in image_names(messages)]
        return self._vision.expand(ids, shown, pictures) if self._vision else ids


def without_retries(calls: list[Call], unheard: list[int]) -> list[Call]:
    """Those whose answers reached the agent, unless it went on with another to the same prompt."""
    continued = {each.parent for each in calls if each.parent}
    settled = [each.prompt_ids for each in continued]
    heard = [each for each in calls if each.reply is not None and each.number not in unheard]
    return [each for each in heard if each in continued or each.prompt_ids not in settled]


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


def _defused(value: Any, tokens: list[str]) -> Any:
    """With an invisible space in each of these, so that a tool's output cannot end a turn."""
    if isinstance(value, dict):
        return {name: _defused(each, tokens) for name, each in value.items()}
    if isinstance(value, list):
        return [_defused(each, tokens) for each in value]
    for token in tokens if isinstance(value, str) else ():
        value = value.replace(token, f"{token[0]}\u200b{token[1:]}")
    return value


def _essence(message: Message) -> Any:
    """What stays the same when an agent sends a reply back in its client's own form."""
    content, calls = message["content"], with_parsed_arguments([message])[0].get("tool_calls")
    named = [[each["function"].get(key) for key in ("name", "arguments")] for each in calls or ()]
    text = content.strip() if isinstance(content, str) else content
    return message["role"], text, json.dumps(named, sort_keys=True)

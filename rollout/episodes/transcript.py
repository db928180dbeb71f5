"""One episode's calls to the model: each one's prompt as tokens, and all of them as sequences."""

import copy
import json
from dataclasses import dataclass, field
from typing import Any

from ...config.errors import BadInput
from ...config.schema import Config
from ...data.prompts import Decoder
from ...models.chat.formats import chat_format
from ...models.chat.messages import with_parsed_arguments
from ...models.checks import episode_limit
from ...models.images import Message, Picture, image_names
from ...models.vision import load_vision
from ...protocol.run.directory import Run
from ..engines.base import Completion

_MOST_CHARACTERS_A_TOKEN = 32  # so that a text far past the limit is never tokenized


class OverLimit(BadInput):
    """An episode has used up its turns or its tokens."""


@dataclass(eq=False)
class ModelCall:
    """One call to the model. The fields with defaults are set when the engine has answered."""

    number: int
    messages: list[Message]
    tools: list[dict[str, Any]]
    fingerprint: list[Any]
    """The tools and the messages in a form that can be compared across calls."""
    prompt_ids: list[int]
    parent: "ModelCall | None"
    """The earlier call whose conversation it goes on with."""
    completion: Completion = field(default_factory=Completion)
    reply: Message | None = None
    is_trimmed: bool = False
    """A stop string was sampled, which the reply leaves out."""
    is_cut: bool = False
    """A limit of the run ended the reply, and not one that the user's agent asked for."""

    @property
    def token_ids(self) -> list[int]:
        return self.prompt_ids + self.completion.token_ids

    @property
    def sampled_positions(self) -> range:
        return range(len(self.prompt_ids), len(self.token_ids))

    @property
    def first_reply_index(self) -> int:
        """The index of the model's first reply among the conversation's messages."""
        return self.parent.first_reply_index if self.parent else len(self.messages)

    @property
    def conversation(self) -> list[Message]:
        return [*self.messages, self.reply or {}]

    def is_continued_by(self, fingerprint: list[Any]) -> bool:
        """Whether those messages begin with this call's and its reply, and then go on."""
        if self.reply is None or len(fingerprint) <= (length := len(self.fingerprint) + 1):
            return False
        return fingerprint[:length] == [*self.fingerprint, _fingerprint(self.reply)]


class Prompter:
    """Turns the messages of a call into tokens, and a reply's tokens into text.

    Tokenizing a reply's text again need not give the tokens that were sampled, and a template may
    rewrite earlier turns. So a call that continues another reuses its tokens, unless `rerender`."""

    def __init__(self, config: Config, run: Run, tokenizer: Any) -> None:
        self.config, self.decode = config, Decoder(tokenizer)
        self.stops = set(run.facts.stop_token_ids)
        self.max_tokens = episode_limit(config, run.facts.context_length) or 0
        self._vision = vision = load_vision(run.model, config.data.image_args)
        self._tokenizer = tokenizer = vision.tokenizer if vision else tokenizer
        self.chat = chat_format(tokenizer, config.data, bool(vision), parses_calls=True)
        self._special = [
            token.content for token in tokenizer.added_tokens_decoder.values() if token.special
        ]
        self._image_tokens = [tokenizer.convert_ids_to_tokens(vision.token_id)] if vision else []

    def with_defaults(self, system: str | None, template_args: dict[str, Any]) -> "Prompter":
        """A prompter for the episodes of one row."""
        prompter = copy.copy(self)
        prompter.chat = self.chat.with_defaults(system, template_args)
        return prompter

    def call(
        self,
        number: int,
        messages: list[Message],
        tools: list[dict[str, Any]],
        earlier: list[ModelCall],
        pictures: dict[str, Picture],
    ) -> ModelCall:
        """Makes a call, whose parent is the longest of the `earlier` ones that it continues."""
        fingerprint = [tools, *map(_fingerprint, messages)]
        parents = [call for call in earlier if call.is_continued_by(fingerprint)]
        parent = max(parents, key=lambda call: (len(call.fingerprint), call.number), default=None)
        ids = None
        if parent and not parent.is_trimmed and not self.config.environment.rerender:
            ids = self._continued(parent, messages, pictures)
        if ids is None:
            try:
                escaped, variables = self._for_template(messages, tools)
                text = self.chat.render(escaped, **variables)
            except Exception as error:  # a chat template can raise anything
                raise BadInput(f"the chat template refuses these messages: {error}") from None
            ids = self._encode(text, messages, pictures)
        if not ids:
            raise BadInput("the prompt has no tokens")
        return ModelCall(number, messages, tools, fingerprint, ids, parent)

    def _continued(
        self, parent: ModelCall, messages: list[Message], pictures: dict[str, Picture]
    ) -> list[int] | None:
        """The parent's tokens, and then what the template renders after the parent's reply.

        Returns None if the template does not show where that begins."""
        index = len(parent.messages)
        escaped, variables = self._for_template(messages, parent.tools)
        if (after := self.chat.render_after_reply(escaped, index, **variables)) is None:
            return None
        ids = self._encode(after, messages[index + 1 :], pictures)
        if parent.completion.token_ids[-1] in self.stops:  # the model has ended the turn itself
            end = next((i for i, token in enumerate(ids[:3]) if token in self.stops), None)
            ids = ids if end is None else ids[end + 1 :]
        return parent.token_ids + ids

    def _for_template(
        self, messages: list[Message], tools: list[dict[str, Any]]
    ) -> tuple[list[Message], dict[str, Any]]:
        escaped = [
            _escape_tokens(m, self._special if m["role"] == "tool" else self._image_tokens)
            for m in messages
        ]
        return escaped, {"tools": tools} if tools else {}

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


def without_retries(calls: list[ModelCall], abandoned: list[int]) -> list[ModelCall]:
    """The calls whose answers reached the user's agent, less those that it threw away: it asked
    again with the same prompt, and went on from the other answer."""
    continued = {call.parent for call in calls if call.parent}
    settled = [call.prompt_ids for call in continued]
    received = [call for call in calls if call.reply is not None and call.number not in abandoned]
    return [call for call in received if call in continued or call.prompt_ids not in settled]


def as_sequences(calls: list[ModelCall]) -> list[list[ModelCall]]:
    """Groups the calls into sequences, in which each call's tokens are a prefix of the next's."""
    sequences: list[list[ModelCall]] = []
    for call in reversed(calls):
        ids = call.token_ids
        following = (s for s in reversed(sequences) if s[0].prompt_ids[: len(ids)] == ids)
        if sequence := next(following, None):
            sequence.insert(0, call)
        else:
            sequences.append([call])
    return sorted(sequences, key=lambda sequence: sequence[0].number)


def _escape_tokens(value: Any, tokens: list[str]) -> Any:
    """Breaks these tokens up with an invisible space, so that a tool's output cannot end a turn."""
    if isinstance(value, dict):
        return {name: _escape_tokens(item, tokens) for name, item in value.items()}
    if isinstance(value, list):
        return [_escape_tokens(item, tokens) for item in value]
    for token in tokens if isinstance(value, str) else ():
        value = value.replace(token, f"{token[0]}\u200b{token[1:]}")
    return value


def _fingerprint(message: Message) -> Any:
    """What stays the same when a user's agent sends a reply back in its client's own form."""
    content, calls = message["content"], with_parsed_arguments([message])[0].get("tool_calls")
    named = [[call["function"].get(key) for key in ("name", "arguments")] for call in calls or ()]
    text = content.strip() if isinstance(content, str) else content
    return message["role"], text, json.dumps(named, sort_keys=True)

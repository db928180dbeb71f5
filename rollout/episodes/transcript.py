"""One episode's calls to the model: each one's prompt as tokens, and all of them as sequences."""

import copy
import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, chain
from typing import Any

from ...config.errors import BadInput
from ...config.schema import Config
from ...episodes.prefix import Prefix
from ...models.chat.formats import chat_format
from ...models.chat.messages import with_parsed_arguments
from ...models.checks import episode_limit
from ...models.families import NO_VISION, shows_images
from ...models.images import Message, Picture, image_names
from ...models.vision import load_vision
from ...protocol.run.directory import Run
from ..engines.base import Completion

_MOST_CHARACTERS_A_TOKEN = 32  # so that a text far past the limit is never tokenized
MAX_TOKENS = "environment.max_tokens"


class OverLimit(BadInput):
    """An episode has used up its turns or its tokens. `key` is that limit's in the config.

    For tokens, `overflow` has how many there are at least, and how many a prompt may have."""

    def __init__(self, what: str, key: str, limit: int, tokens: int | None = None) -> None:
        super().__init__(f"{what} {key}={limit}")
        self.key, self.overflow = key, (tokens, limit - 1) if tokens else None


@dataclass(eq=False)
class ModelCall:
    """One call to the model. The fields with defaults are set when the engine has answered."""

    number: int
    messages: Prefix[Message]
    digests: Prefix[int]
    """For each message, a hash of the conversation up to it."""
    tools: list[dict[str, Any]]
    prompt: Prefix[int]
    parent: "ModelCall | None"
    """The earlier call whose conversation it goes on with."""
    first_reply_index: int
    """The index of the model's first reply among the conversation's messages."""
    completion: Completion = field(default_factory=Completion)
    tokens: Prefix[int] = field(default_factory=Prefix)
    """The prompt and the completion."""
    reply: Message | None = None
    text: str = ""
    """The reply as rewards see it, with its thought."""
    is_trimmed: bool = False
    """The agent was not given all that was sampled, such as a stop string."""
    is_interrupted: bool = False
    """The agent stopped reading the reply's stream, which ended it."""
    is_continued: bool = False
    newest_when_answered: int = 0
    """The number of the episode's newest call, when this one was answered."""
    cut_by: str | None = None
    """The config key whose limit ended the reply. One that the agent asked for does not count."""
    sample: int = 0
    """Its episode's index in the group, which is set when it is asked."""

    @cached_property
    def inherited(self) -> int:
        """How many of its prompt's first tokens were already inputs of its parent."""
        if self.parent and self.prompt.starts_with(self.parent.tokens):
            return len(self.parent.tokens) - 1
        return 0

    @property
    def sampled_positions(self) -> range:
        return range(len(self.prompt), len(self.tokens))

    @property
    def conversation(self) -> list[Message]:
        return [*self.messages.to_list(), self.reply or {}]

    def overlaps(self, other: "ModelCall") -> bool:
        """Whether each was asked before the other was answered, as parallel calls are."""
        first, second = sorted((self, other), key=lambda call: call.number)
        return second.number <= first.newest_when_answered


class Prompter:
    """Turns the messages of a call into tokens, and a reply's tokens into text.

    Tokenizing a reply's text again need not give the tokens that were sampled, and a template may
    rewrite earlier turns. So a call that continues another reuses its tokens, unless `rerender`."""

    def __init__(self, config: Config, run: Run, tokenizer: Any) -> None:
        self.config = config
        self.stops = set(run.facts.stop_token_ids)
        self.max_tokens = episode_limit(config, run.facts.context_length) or 0
        self._vision = vision = load_vision(run.model, config.data)
        self._shows_images = shows_images(config, run.model)
        self._tokenizer = tokenizer = vision.tokenizer if vision else tokenizer
        self.chat = chat_format(
            tokenizer, config.data, vision.family if vision else None, parses_calls=True
        )
        self._special = [
            token.content for token in tokenizer.added_tokens_decoder.values() if token.special
        ]
        self._image_tokens = vision.marks if vision else []
        self._answered: dict[tuple[int, int], list[ModelCall]] = {}
        """By the call's tools, and the digest of its messages with its reply or its calls' ids."""
        self._turns_of_form, self._needs_history = Counter[tuple](), False

    def for_episode(self, system: str | None, template_args: dict[str, Any]) -> "Prompter":
        """A prompter for one episode, with its row's defaults."""
        prompter = copy.copy(self)
        prompter.chat = self.chat.with_defaults(system, template_args)
        prompter._answered, prompter._turns_of_form = {}, Counter()
        return prompter

    def call(
        self,
        number: int,
        base: ModelCall | None,
        added: list[Message],
        tools: list[dict[str, Any]],
        pictures: dict[str, Picture],
    ) -> ModelCall:
        """Makes a call whose messages are those of `base`, and then the `added` ones."""
        self._check_size(added)
        messages, digests = (base.messages, base.digests) if base else (Prefix(), Prefix())
        _, *more = accumulate(added, _digest, initial=digests.to_list()[-1] if digests else 0)
        messages, digests = messages.plus(added), digests.plus(more)
        listed, ids = messages.to_list(), None
        parent = self._find_parent(listed, digests, tools)
        if parent and not parent.is_trimmed and not self.config.environment.rerender:
            ids = self._continued(parent, listed, pictures)
        if ids is None:
            try:
                escaped, variables = self._for_template(listed, tools)
                text = self.chat.render(escaped, **variables)
            except Exception as error:  # a chat template can raise anything
                raise BadInput(f"the chat template refuses these messages: {error}") from None
            ids = Prefix[int]().plus(self._encode(text, listed, pictures))
        if not ids:
            raise BadInput("the prompt has no tokens")
        first_reply_index = parent.first_reply_index if parent else len(messages)
        return ModelCall(number, messages, digests, tools, ids, parent, first_reply_index)

    def record(self, call: ModelCall, completion: Completion, reply: Message) -> None:
        """Completes a call, from which later ones may then go on."""
        call.completion, call.reply = completion, reply
        call.tokens = call.prompt.plus(completion.token_ids)
        before, offered = call.digests.to_list()[-1], _tools_digest(call.tools)
        self._answered.setdefault((offered, _digest(before, reply)), []).append(call)
        if ids := _call_ids(reply):
            self._answered[offered, hash((before, ids))] = [call]

    def _check_size(self, added: list[Message]) -> None:
        """Spares the template what cannot fit. A reply is left out, as its thought may be too."""
        size = sum(len(str(m["content"])) for m in added if m["role"] != "assistant")
        self._check_characters(size)
        if (count := len(added)) > self.max_tokens:
            raise OverLimit(f"{count:,} messages exceed", MAX_TOKENS, self.max_tokens, count)

    def _check_characters(self, size: int) -> None:
        if size > _MOST_CHARACTERS_A_TOKEN * self.max_tokens:
            tokens = size // _MOST_CHARACTERS_A_TOKEN
            raise OverLimit(f"{size:,} characters exceed", MAX_TOKENS, self.max_tokens, tokens)

    def _find_parent(
        self, messages: list[Message], digests: Prefix[int], tools: list[dict[str, Any]]
    ) -> ModelCall | None:
        """The longest earlier call whose messages and reply these begin with, and go on from.

        Agents tidy a call's arguments before they run it, so the newest reply is also known by its
        calls' ids. A change to an older reply is meant to shorten the history, and takes effect."""
        known, offered = digests.to_list(), _tools_digest(tools)
        keys: Iterable[int] = reversed(known[:-1])
        replies = (i for i in reversed(range(1, len(known))) if messages[i]["role"] == "assistant")
        if 0 < (newest := next(replies, 0)) < len(known) - 1:
            keys = chain([hash((known[newest - 1], _call_ids(messages[newest])))], keys)
        alike = next(filter(None, (self._answered.get((offered, key)) for key in keys)), None)
        return _best_fit(alike, messages) if alike else None

    def _continued(
        self, parent: ModelCall, messages: list[Message], pictures: dict[str, Picture]
    ) -> Prefix[int] | None:
        """The parent's tokens, and then what the template renders after the parent's reply.

        Returns None if the template does not show where that begins."""
        if (after := self._render_after(parent, messages)) is None:
            return None
        added = messages[len(parent.messages) + 1 :]
        return parent.tokens.plus(self._encode(after, added, pictures))

    def _render_after(self, parent: ModelCall, messages: list[Message]) -> str | None:
        """Renders what follows the parent's reply as if that were the first, or each turn would
        render all before it. But a template may number its turns or images. So the 1st, 2nd, 4th
        and so on of each form are compared with the whole, which takes over if they differ."""

        def render(shown: list[Message], index: int) -> str | None:
            escaped, variables = self._for_template(shown, parent.tools)
            return self.chat.render_after_reply(escaped, index, stop, **variables)

        stop = last if (last := parent.completion.token_ids[-1]) in self.stops else None
        first, index = parent.first_reply_index, len(parent.messages)
        if first == index or self._needs_history:
            return render(messages, index)
        after = render(messages[:first] + messages[index:], first)
        form = tuple((m["role"], bool(image_names([m]))) for m in messages[index + 1 :])
        self._turns_of_form[form] += 1
        if self._turns_of_form[form].bit_count() == 1:
            short, after = after, render(messages, index)
            self._needs_history = after != short
        return after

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
        self._check_characters(len(text))
        ids = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        shown = [pictures[name] for name in image_names(messages)]
        if shown and not self._shows_images:
            raise BadInput(NO_VISION)
        return self._vision.expand(ids, shown, pictures, self.max_tokens) if self._vision else ids


def without_retries(calls: list[ModelCall], abandoned: set[int]) -> list[ModelCall]:
    """The calls whose answers reached the user's agent, less those that it threw away: it sent the
    same prompt before or after, and went on from that answer. Parallel calls are no retries."""
    continued = defaultdict[int, list[ModelCall]](list)  # by the length of their prompts
    for call in calls:
        if call.is_continued:
            continued[len(call.prompt)].append(call)

    def is_thrown_away(call: ModelCall) -> bool:
        twins = [c for c in continued[len(call.prompt)] if call.prompt.starts_with(c.prompt)]
        return call.number in abandoned or (bool(twins) and not any(map(call.overlaps, twins)))

    answered = (call for call in calls if call.reply is not None)
    return [call for call in answered if call.is_continued or not is_thrown_away(call)]


def as_sequences(calls: list[ModelCall]) -> list[list[ModelCall]]:
    """Groups the calls into sequences, in which each call's tokens are a prefix of the next's."""
    sequences: list[list[ModelCall]] = []
    for call in reversed(calls):
        following = (s for s in reversed(sequences) if s[0].prompt.starts_with(call.tokens))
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


def _digest(before: int, message: Message) -> int:
    """Hashes what stays the same when an agent sends a reply back in its client's own form."""
    content, calls = message["content"], with_parsed_arguments([message])[0].get("tool_calls")
    named = [[call["function"].get(key) for key in ("name", "arguments")] for call in calls or ()]
    text = content.strip() if isinstance(content, str) else content
    return hash((before, json.dumps([message["role"], text, named], sort_keys=True)))


def _tools_digest(tools: list[dict[str, Any]]) -> int:
    """A client may list the same tools in another order."""
    return hash(frozenset(json.dumps(tool, sort_keys=True) for tool in tools))


def _call_ids(message: Message) -> tuple[str, ...]:
    return tuple(str(call.get("id")) for call in message.get("tool_calls") or ())


def _best_fit(alike: list[ModelCall], messages: list[Message]) -> ModelCall:
    """Parallel conversations may differ only in their thoughts and their calls' ids. Where the
    client has dropped those, each is continued once before any is continued twice."""

    def marks(message: Message) -> set[str]:
        return {*_call_ids(message), str(message.get("reasoning_content") or "").strip()} - {""}

    def fit(call: ModelCall) -> tuple[int, bool, int]:
        pairs = zip(call.conversation, messages, strict=False)
        return sum(len(marks(a) & marks(b)) for a, b in pairs), not call.is_continued, call.number

    return max(alike, key=fit) if len(alike) > 1 else alike[0]

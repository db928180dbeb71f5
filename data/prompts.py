"""From a prompt to its token ids, and from a completion's token ids to its text."""

import copy
import re
from bisect import bisect_left
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

from ..config.errors import BadInput
from ..config.schema import Data
from ..models.chat.tool_text import as_parts, as_plain_turns, knows_tools, with_parsed_arguments
from ..models.export_settings import original_template
from ..models.families import NO_VISION
from ..models.images import image_names
from .store import Prompt

_MOST_CHARACTERS_A_TOKEN = 64  # so that a text far past the limit is never tokenized
_TAGS = re.compile(r"</?(think|answer|tool_call)>")


class Encoder:
    def __init__(
        self, tokenizer: Any, data: Data, sees: bool = False, reads_calls: bool = False
    ) -> None:
        self._tokenizer, self._data, self._sees = tokenizer, data, sees
        template = original_template(tokenizer.chat_template)
        self._has_own_tools = (
            knows_tools(template) if reads_calls else bool(re.search("tools|tool_calls", template))
        )
        self.has_template = bool(tokenizer.chat_template)
        for name in data.chat_template_args:  # Jinja would ignore it
            if not re.search(rf"\b{re.escape(name)}\b", template):
                raise BadInput(f"data.chat_template_args: the model's template has no {name!r}")

    def with_defaults(self, system: str | None, template_args: dict[str, Any]) -> "Encoder":
        """An encoder for one row, whose system prompt and variables come before the config's."""
        if not system and not template_args:
            return self
        own, data = copy.copy(self), self._data
        own._data = replace(
            data,
            system_prompt=system or data.system_prompt,
            chat_template_args=data.chat_template_args | template_args,
        )
        return own

    @cached_property
    def drops_system_turn(self) -> bool:
        """Some chat templates leave it out without an error."""
        mark = "the system turn"
        try:
            turns = [{"role": "system", "content": mark}, {"role": "user", "content": "?"}]
            return mark not in self.render(turns)
        except Exception:  # then the row itself will fail, with the template's own words
            return False

    def render(
        self, prompt: Prompt, end: Literal["ask", "whole"] | None = None, **more: Any
    ) -> str:
        """By default the model is asked for a turn, unless the last is its own, to go on with."""
        tokenizer, system = self._tokenizer, self._data.system_prompt
        if isinstance(prompt, str):
            if self.is_bare(prompt):
                return f"{system}\n\n{prompt}" if system else prompt
            prompt = [{"role": "user", "content": prompt}]
        if not tokenizer.chat_template:
            raise ValueError("it is a list of messages, but the model has no chat template")
        if system and prompt[0]["role"] != "system":
            prompt = [{"role": "system", "content": system}, *prompt]
        arguments = self._data.chat_template_args | more
        if not self._has_own_tools:
            prompt = as_plain_turns(with_parsed_arguments(prompt), arguments.pop("tools", None))
        if self._sees:  # such templates take no plain string
            prompt = [each | {"content": as_parts(each["content"])} for each in prompt]
        elif image_names(prompt):
            raise BadInput(NO_VISION)
        prefilled = not end and prompt[-1]["role"] == "assistant"
        asks = not prefilled and end != "whole"
        ours = {"add_generation_prompt": asks, "continue_final_message": prefilled}
        arguments |= ours | {"tokenize": False}
        try:
            return tokenizer.apply_chat_template(with_parsed_arguments(prompt), **arguments)
        except TypeError:  # a few templates want the arguments as text
            return tokenizer.apply_chat_template(prompt, **arguments)

    def encode(
        self, prompts: list[Prompt], texts: list[str], limit: int | None = None
    ) -> list[list[int] | None]:
        """None where a text is far too long."""
        found: list[list[int] | None] = [None] * len(texts)
        most = _MOST_CHARACTERS_A_TOKEN * (limit or 1 << 60)
        for is_bare in (False, True):  # a chat template brings its own BOS
            places = [i for i, text in enumerate(texts) if len(text) <= most]
            if places := [i for i in places if self.is_bare(prompts[i]) == is_bare]:
                options = {"add_special_tokens": is_bare, "return_attention_mask": False}
                encoded = self._tokenizer([texts[i] for i in places], verbose=False, **options)
                twice = [self._tokenizer.bos_token_id] * 2
                for place, ids in zip(places, encoded["input_ids"], strict=True):
                    found[place] = ids[1:] if ids[:2] == twice else ids
        return found

    def cut(self, prompt: Prompt, limit: int) -> tuple[Prompt, list[int]] | None:
        """Without the start of its longest message, so that the template and the question stay."""
        messages = [{"content": prompt}] if isinstance(prompt, str) else prompt
        if image_names(messages):
            return None
        longest = max(messages, key=lambda message: len(message["content"]))
        text = longest["content"][-_MOST_CHARACTERS_A_TOKEN * limit :]

        def fitting(start: int) -> tuple[Prompt, list[int]] | None:
            kept = [m | {"content": text[start:]} if m is longest else m for m in messages]
            shorter = text[start:] if isinstance(prompt, str) else kept
            (ids,) = self.encode([shorter], [self.render(shorter)], limit)
            return (shorter, ids) if ids and len(ids) <= limit else None

        start = bisect_left(range(len(text)), True, key=lambda start: bool(fitting(start)))
        return fitting(start) if start < len(text) else None

    def is_bare(self, prompt: Prompt) -> bool:
        uses_template = self._data.chat_template and self._tokenizer.chat_template
        return isinstance(prompt, str) and not uses_template


def ends_in_thought(prompt: Prompt, rendered: str) -> bool:
    """Not where the instructions merely mention `<think>`."""
    is_prefilled = not isinstance(prompt, str) and prompt[-1]["role"] == "assistant"
    begun = str(prompt[-1]["content"]) if is_prefilled and not isinstance(prompt, str) else ""
    return rendered.rstrip().endswith("<think>") or begun.rfind("<think>") > begun.rfind("</think>")


class Decoder:
    """Leaves special tokens out, except the tags that rewards look for."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        special = {i: t.content for i, t in tokenizer.added_tokens_decoder.items() if t.special}
        self._hidden = {i for i, text in special.items() if not _TAGS.fullmatch(text)}
        self._hidden |= set(tokenizer.all_special_ids) - special.keys()

    def __call__(self, token_ids: list[int]) -> str:
        return self._tokenizer.decode([each for each in token_ids if each not in self._hidden])

"""A model's thought: the reasoning that it writes between tags, before its reply."""

import re

OPEN, CLOSE = "<think>", "</think>"
_MENTION = re.compile(r"think|thought|reasoning|<\|channel\|?>", re.IGNORECASE)
_CLOSED_AT_END = re.compile(rf"({CLOSE}|<channel\|>)\s*\Z")


def split_thought(text: str) -> tuple[str, str]:
    """The text up to the end of its last thought, tags included, and the rest."""
    thought, closing, rest = text.rpartition(CLOSE)
    return thought + closing, rest


def final_reply(text: str, starts_in_thought: bool = False) -> str:
    """What a completion says after thinking. That is nothing, if its thought never ends."""
    thought, rest = split_thought(text)
    is_unfinished = not thought and (starts_in_thought or text.lstrip().startswith(OPEN))
    return "" if is_unfinished else rest


def is_left_open(rendered_prompt: str, prefill: str) -> bool:
    """Whether the template, or the prefilled start of the reply, has begun a thought.

    Instructions that merely mention the tag do not count.
    """
    return rendered_prompt.rstrip().endswith(OPEN) or prefill.rfind(OPEN) > prefill.rfind(CLOSE)


def is_known_to(template: str) -> bool:
    return bool(_MENTION.search(template))


def is_ruled_out(rendered_prompt: str) -> bool:
    """A template that is told not to think ends the prompt with an empty thought."""
    return bool(_CLOSED_AT_END.search(rendered_prompt))

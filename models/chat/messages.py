"""Messages in OpenAI's form, whose content is either a string or a list of parts."""

import json
from contextlib import suppress
from typing import Any

from ..images import Message

DEEPEST = 64
"""The most levels in a request or a tool's arguments. A schema takes two for each of its own."""


def as_parts(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def joined(*contents: Any) -> Any:
    """One content made of several. It is a string if all of them are."""
    if all(isinstance(content, str) for content in contents):
        return "".join(contents)
    return [part for content in contents if content for part in as_parts(content)]


def is_too_deep(value: Any) -> bool:
    """Whether a list or dict is so deeply nested that rendering it might exhaust the stack."""
    level = [value]
    for _ in range(DEEPEST):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in inner for item in items if isinstance(item, dict | list | tuple)]
        if not level:
            return False
    return True


def with_parsed_arguments(messages: list[Message]) -> list[Message]:
    """Turns each tool call's arguments from text, as in OpenAI's API, into an object."""

    def parsed(call: dict[str, Any]) -> dict[str, Any]:
        function = dict(call.get("function") or call)
        with suppress(TypeError, ValueError, RecursionError):
            function["arguments"] = json.loads(function.get("arguments") or "{}")
        return call | {"function": function}

    return [
        message | {"tool_calls": [*map(parsed, message["tool_calls"])]}
        if message.get("tool_calls")
        else message
        for message in messages
    ]

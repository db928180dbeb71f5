"""Tools in a model's text: how they are offered, and how its calls are read.

A call is JSON between `<tool_call>` tags, as Qwen, SmolLM3, Granite and Hermes write it. For a
template with any other way or none, tools, calls and results become plain turns in that form.
"""

import json
import re
from contextlib import suppress
from typing import Any

from ..images import Message

_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.S)
_OFFER = (
    "You can call these tools:\n{tools}\nTo call one, write "
    '<tool_call>{{"name": NAME, "arguments": {{...}}}}</tool_call>'
)


def knows_tools(template: str) -> bool:
    return (
        "tools" in template
        and "<tool_call>" in template
        and not re.search("<function=|<arg_key>", template)
    )


def with_parsed_arguments(messages: list[Message]) -> list[Message]:
    """OpenAI's API has them as text, and templates want an object."""

    def parsed(call: dict[str, Any]) -> dict[str, Any]:
        function = dict(call.get("function") or call)
        with suppress(TypeError, ValueError):
            function["arguments"] = json.loads(function.get("arguments") or "{}")
        return call | {"function": function}

    return [
        each | {"tool_calls": [*map(parsed, each["tool_calls"])]}
        if each.get("tool_calls")
        else each
        for each in messages
    ]


def as_plain_turns(messages: list[Message], tools: list[dict[str, Any]] | None) -> list[Message]:
    """The offer opens the first turn, since not every template takes a system turn."""
    turns: list[Message] = []
    for place, message in enumerate(messages):
        content = message["content"]
        if message["role"] == "tool":
            content = joined("<tool_response>", content, "</tool_response>")
            if place and messages[place - 1]["role"] == "tool":
                content = joined(turns.pop()["content"], "\n", content)
            turns.append({"role": "user", "content": content})
            continue
        for call in message.get("tool_calls") or ():
            named = {key: call["function"].get(key) for key in ("name", "arguments")}
            content = joined(content, f"<tool_call>{_json(named)}</tool_call>")
        turns.append({k: v for k, v in message.items() if k != "tool_calls"} | {"content": content})
    if tools:
        listed = "\n".join(_json(tool.get("function", tool)) for tool in tools)
        turns[0]["content"] = joined(_OFFER.format(tools=listed), "\n\n", turns[0]["content"])
    return turns


def read_reply(text: str, id_prefix: str) -> Message:
    """In OpenAI's form. What is no well-formed call stays in the content."""
    thought, closed, rest = text.rpartition("</think>")
    calls: list[dict[str, Any]] = []

    def take(found: re.Match[str]) -> str:
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            call = json.loads(found[1])
            arguments = call.get("arguments", {})
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            if isinstance(call["name"], str) and isinstance(arguments, dict):
                function = {"name": call["name"], "arguments": _json(arguments)}
                _json(function).encode()  # an escape may be half of a character
                calls.append(
                    {"id": f"{id_prefix}_{len(calls)}", "type": "function", "function": function}
                )
                return ""
        return found[0]

    content = thought + closed + _CALL.sub(take, rest)
    if not calls:
        return {"role": "assistant", "content": text}
    return {"role": "assistant", "content": content.strip(), "tool_calls": calls}


def has_broken_call(reply: Message) -> bool:
    return "<tool_call>" in reply["content"].rpartition("</think>")[2]


def as_parts(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def joined(*contents: Any) -> Any:
    if all(isinstance(each, str) for each in contents):
        return "".join(contents)
    return [part for each in contents if each for part in as_parts(each)]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)

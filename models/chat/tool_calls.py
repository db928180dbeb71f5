"""Tool calls as JSON between tags, the way Qwen, SmolLM3, Granite and Hermes write them."""

import json
import re
from contextlib import suppress
from typing import Any

from ..images import Message
from .messages import is_too_deep, joined
from .thoughts import split_thought

OPEN, CLOSE = "<tool_call>", "</tool_call>"
RESULT = "<tool_response>"
BROKEN_CALL = 'Error: a call is <tool_call>{"name": ..., "arguments": {...}}</tool_call>'
"""What the model is told about a call that cannot be read."""
# A call that is never closed matches too, or each opening tag would be followed to the text's end.
_CALL = re.compile(rf"{OPEN}(?:(.*?){CLOSE}|.*)", re.S)
_OFFER = (
    "You can call these tools:\n{tools}\nTo call one, write "
    '<tool_call>{{"name": NAME, "arguments": {{...}}}}</tool_call>'
)


def is_written_by(template: str) -> bool:
    """Some templates have the same tags around XML, which `read_reply` cannot read."""
    has_xml = re.search("<function=|<arg_key>", template)
    return "tools" in template and OPEN in template and not has_xml


def as_plain_turns(messages: list[Message], tools: list[dict[str, Any]] | None) -> list[Message]:
    """Writes tools, calls and results into the content of the user's and the assistant's turns.

    The offer of tools opens the first turn, since not every template takes a system turn.
    """
    turns: list[Message] = []
    for index, message in enumerate(messages):
        content = message["content"]
        if message["role"] == "tool":
            content = joined(RESULT, content, "</tool_response>")
            if index and messages[index - 1]["role"] == "tool":
                content = joined(turns.pop()["content"], "\n", content)
            turns.append({"role": "user", "content": content})
            continue
        for call in message.get("tool_calls") or ():
            named = {key: call["function"].get(key) for key in ("name", "arguments")}
            content = joined(content, OPEN + _json(named) + CLOSE)
        turns.append({k: v for k, v in message.items() if k != "tool_calls"} | {"content": content})
    if tools:
        listed = "\n".join(_json(tool.get("function", tool)) for tool in tools)
        turns[0]["content"] = joined(_OFFER.format(tools=listed), "\n\n", turns[0]["content"])
    return turns


def read_reply(text: str, id_prefix: str) -> Message:
    """A sampled text as a message. A malformed call, or one inside a thought, stays as text."""
    thought, rest = split_thought(text)
    calls: list[dict[str, Any]] = []

    def take(found: re.Match[str]) -> str:
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            call = json.loads(found[1])
            arguments = call.get("arguments", {})
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            is_object = isinstance(arguments, dict) and not is_too_deep(arguments)
            if isinstance(call["name"], str) and is_object:
                function = {"name": call["name"], "arguments": _json(arguments)}
                _json(function).encode()  # an escape may be half of a character
                calls.append(
                    {"id": f"{id_prefix}_{len(calls)}", "type": "function", "function": function}
                )
                return ""
        return found[0]

    content = thought + _CALL.sub(take, rest)
    if not calls:
        return {"role": "assistant", "content": text}
    return {"role": "assistant", "content": content.strip(), "tool_calls": calls}


def has_broken_call(reply: Message) -> bool:
    """Whether `read_reply` has left a call in this message's content."""
    return OPEN in split_thought(reply["content"])[1]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)

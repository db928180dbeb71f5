"""One episode of an environment, with tools or without: the model and the world take turns."""

import asyncio
import inspect
import time
from typing import Any

from ..config.errors import BadInput
from ..config.schema import Environment
from ..models.chat.messages import as_parts, joined
from ..models.chat.tool_calls import BROKEN_CALL, has_broken_call
from ..models.images import Message, as_picture, image_of, inline_part, map_images
from ..runtime.user_code import load_function
from .gym import Gymnasium
from .link import Link, Refused, as_reward, awaited, loading
from .python_tool import python_tool
from .tools import Mistake, Tool


class _NoEnvironment:
    pass


class Loop:
    def __init__(self, settings: Environment) -> None:
        self._settings, self._tools = settings, []
        self._make: Any = _NoEnvironment
        with loading("environment.fn", fn := settings.fn):
            if fn:
                self._make = Gymnasium if fn == "gymnasium" else load_function(fn)
                _check(self._make, settings.args)
        for index, name in enumerate(settings.tools):
            with loading(f"environment.tools.{index}", name):
                function = (
                    python_tool(**settings.python) if name == "python" else load_function(name)
                )
                self._tools.append(Tool(function))
                _by_name(self._tools)

    def __call__(self, link: Link, row: dict[str, Any]) -> None:
        asyncio.run(self._play(link, row))

    async def _play(self, link: Link, row: dict[str, Any]) -> None:
        world = self._make(**self._settings.args)
        try:
            messages = _opening(row["prompt"], await _call(world, "reset", row))
            tools = _by_name([*self._tools, *map(Tool, getattr(world, "tools", ()))])
            link.end["tools"] = {name: tool.use for name, tool in tools.items()}
            await self._converse(link, world, tools, messages)
            link.end["reward"] = as_reward(await _call(world, "reward"), "reward()")
        finally:
            await _call(world, "close")

    async def _converse(
        self, link: Link, world: Any, tools: dict[str, Tool], messages: list[Message]
    ) -> None:
        schemas = [tool.schema for tool in tools.values()]
        while True:
            try:
                answer = await asyncio.to_thread(link.chat, messages, schemas)
            except Refused as refusal:
                if refusal.is_limit and link.has_answers:
                    return
                raise
            reply, turn = answer["message"], answer["id"]
            messages = [*messages, reply]
            if answer["finish_reason"] == "length":
                return
            if tools and ("tool_calls" in reply or has_broken_call(reply)):
                results, link.mistakes[turn] = await _use_tools(
                    tools, reply, self._settings.step_timeout_seconds / 2
                )
                messages += results
                continue
            observation, reward, is_done = _unpack(await _call(world, "step", reply["content"]))
            link.add_reward(turn, reward)
            if is_done:
                return
            messages += _as_turns(observation)


async def _use_tools(
    tools: dict[str, Tool], reply: Message, seconds: float
) -> tuple[list[Message], int]:
    """In order, since one may depend on the last. Also counts the model's mistakes."""
    results, mistakes, deadline = [], 0, time.monotonic() + seconds
    for call in reply.get("tool_calls", ()):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        try:
            if time.monotonic() > deadline:  # or the model could have its episode masked
                raise Mistake("the calls before it have used up the turn's time")
            if name not in tools:
                raise Mistake(f"there is no tool {name!r}, only {', '.join(tools)}")
            content = _content(await tools[name].call(arguments))
        except Mistake as mistake:
            content, mistakes = f"Error: {mistake}", mistakes + 1
        results.append(
            {"role": "tool", "tool_call_id": call["id"], "name": name, "content": content}
        )
    if has_broken_call(reply):
        results.append({"role": "tool", "content": BROKEN_CALL})
    return results, mistakes + has_broken_call(reply)


def _check(make: Any, arguments: dict[str, Any]) -> None:
    inspect.signature(make).bind(**arguments)
    if isinstance(make, type) and not any(hasattr(make, n) for n in ("reset", "step", "reward")):
        raise BadInput("it has none of the methods reset, step and reward")
    if make is Gymnasium:
        make(**arguments).close()


def _by_name(tools: list[Tool]) -> dict[str, Tool]:
    if len(named := {tool.name: tool for tool in tools}) < len(tools):
        raise BadInput("two tools have the same name")
    return named


async def _call(world: Any, method: str, *arguments: Any) -> Any:
    return await awaited(getattr(world, method)(*arguments)) if hasattr(world, method) else None


def _unpack(result: Any) -> tuple[Any, float | None, bool]:
    if not isinstance(result, tuple):
        return result, None, result is None
    if len(result) != 3:
        raise BadInput("step() must return an observation, None, or (observation, reward, done)")
    return result[0], as_reward(result[1], "step()"), bool(result[2]) or result[0] is None


def _opening(prompt: Any, observation: Any) -> list[Message]:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if observation is None or _are_messages(observation):
        return _as_turns(observation) if observation else messages
    if (last := messages[-1])["role"] != "user":
        return messages + _as_turns(observation)
    return [
        *messages[:-1],
        last | {"content": joined(last["content"], "\n\n", _content(observation))},
    ]


def _as_turns(observation: Any) -> list[Message]:
    if not _are_messages(observation):
        return [{"role": "user", "content": _content(observation)}]
    messages = [each | {"content": each.get("content") or ""} for each in observation]
    return map_images(messages, lambda part: inline_part(as_picture(image_of(part))))


def _are_messages(value: Any) -> bool:
    is_list = isinstance(value, list) and bool(value)
    return is_list and all(isinstance(each, dict) and "role" in each for each in value)


def _content(value: Any) -> Any:
    """Text, an image, or a list of both. Anything else is shown as Python prints it."""

    def is_picture(each: Any) -> bool:
        return hasattr(each, "getbands") or isinstance(each, bytes)

    listed = value if isinstance(value, list) else [value]
    if not any(map(is_picture, listed)):
        return str(value)
    return [inline_part(as_picture(v)) if is_picture(v) else as_parts(str(v))[0] for v in listed]

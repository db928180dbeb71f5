"""A process that runs reward functions, one JSON line in and one out, until its input ends."""

import asyncio
import inspect
import json
import math
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any

from ..config.errors import BadInput
from ..config.schema import BUILTIN_REWARDS
from ..protocol.node import become_child
from . import builtin
from .user_code import load_function


def load(reference: str, answer_key: str) -> Callable[..., Any]:
    if reference not in BUILTIN_REWARDS:
        return load_function(reference)
    compare = getattr(builtin, reference)
    return lambda **columns: [
        compare(text if isinstance(text, str) else text[-1]["content"], str(answer))
        for text, answer in zip(columns["completions"], columns[answer_key], strict=True)
    ]


def call(function: Callable[..., Any], arguments: dict[str, Any]) -> list[float | None]:
    count = len(arguments["completions"])
    parameters = inspect.signature(function).parameters
    if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
        arguments = {name: value for name, value in arguments.items() if name in parameters}
    values = function(**arguments)
    if inspect.iscoroutine(values):
        values = asyncio.run(values)
    if isinstance(values, str | dict) or not hasattr(values, "__len__") or len(values) != count:
        raise BadInput(f"it must return a list of {count} numbers, not {values!r:.200}")
    numbers = [None if value is None else float(value) for value in values]
    return [n if n is None or math.isfinite(n) else math.nan for n in numbers]


def explain(error: BaseException) -> str:
    if isinstance(error, BadInput):
        return str(error)
    report = traceback.TracebackException.from_exception(error)
    ours = (os.path.dirname(__file__), "<frozen")
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    return "".join(list(report.format())[bool(report.stack) :]).strip("\n")


def main() -> None:
    become_child(runs_user_code=True)
    # The user's prints go to the log, and their reads find nothing, instead of using our pipes.
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    functions: dict[str, Callable[..., Any]] = {}
    for line in requests:
        request = json.loads(line)
        reply: dict[str, Any] = {}
        try:
            if request["fn"] not in functions:
                functions[request["fn"]] = load(request["fn"], sys.argv[1])
            if "arguments" in request:
                reply["values"] = call(functions[request["fn"]], request["arguments"])
        except (Exception, SystemExit) as error:
            reply["error"] = explain(error)
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()

"""A Python function as a tool: its schema from its signature, and its calls checked against it."""

import dis
import inspect
import json
import re
from collections.abc import Callable
from typing import Any

from pydantic import ConfigDict, Field, ValidationError, create_model

from ..runtime.user_code import explain
from .link import awaited

_OF_ARGUMENTS = (ValueError, LookupError, ArithmeticError)
_SECTION = re.compile(r"^(Args|Arguments|Parameters|Returns|Raises):\s*$", re.M)


class Mistake(Exception):
    """The model's. It is told, and may try again."""


def tool_schema(function: Callable[..., Any]) -> dict[str, Any]:
    """What the model is told of it, as for the `tools` column of demonstrations."""
    return Tool(function).schema


class Tool:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self.name = function, function.__name__
        self.use: dict[str, Any] = {"returned": 0, "raised": 0, "error": ""}
        """The fields of a `ToolUse`. Each episode is a fork, and so counts for itself."""
        description, *sections = _SECTION.split(inspect.getdoc(function) or "")
        notes = dict(re.findall(r"^\s+(\w+)(?: \(.*?\))?: (.+)", "".join(sections[1:2]), re.M))
        # Numbered, because pydantic has its own use for names such as `json` and `_x`.
        fields: dict[str, Any] = {}
        for name, each in inspect.signature(function, eval_str=True).parameters.items():
            if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
                hint = Any if each.annotation is each.empty else each.annotation
                default = ... if each.default is each.empty else each.default
                field = Field(default, alias=name, description=notes.get(name))
                fields[f"argument_{len(fields)}"] = hint, field
        self._model = create_model(self.name, __config__=ConfigDict(extra="forbid"), **fields)
        parameters = self._model.model_json_schema()
        for each in (parameters, *parameters["properties"].values()):  # they only cost tokens
            each.pop("title", None)
        del parameters["additionalProperties"]
        named = {"name": self.name, "description": description.strip(), "parameters": parameters}
        self.schema = {"type": "function", "function": named}

    async def call(self, arguments: str) -> Any:
        try:
            checked = self._model.model_validate(json.loads(arguments))
        except ValidationError as error:
            found = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise Mistake("; ".join(found)) from None
        given = {f.alias: getattr(checked, n) for n, f in self._model.model_fields.items()}
        try:
            result = await awaited(self._function(**given))
        except _OF_ARGUMENTS as error:
            if not _is_on_purpose(error, self._function):
                self.use["raised"] += 1
                self.use["error"] = f"with the arguments {arguments:.400}\n{explain(error)}"
            raise Mistake(f"{type(error).__name__}: {error}") from None
        self.use["returned"] += 1
        is_data = isinstance(result, dict | list)
        try:
            return json.dumps(result, ensure_ascii=False) if is_data else result
        except TypeError:  # there may be images in it
            return result


def _is_on_purpose(error: BaseException, function: Callable[..., Any]) -> bool:
    """Whether it comes from a `raise` in the tool's own module, not from a slip or a library."""
    last = error.__traceback__
    assert last is not None
    while last.tb_next:
        last = last.tb_next
    is_own = last.tb_frame.f_globals.get("__name__") == function.__module__
    return is_own and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"

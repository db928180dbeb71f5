"""The `python` tool: a program of the model's, run in the sandbox."""

import ast
import math
from collections.abc import Callable
from contextlib import suppress

from ..config.errors import BadInput
from ..runtime.sandbox.launch import Sandbox
from .tools import Mistake

_OUTPUT_BYTES, _SHOWN_CHARACTERS = 16 << 20, 2000


def python_tool(
    seconds: float = 10.0, memory_mb: int = 1024, isolate: bool = True
) -> Callable[[str], str]:
    """Makes the tool, from the config's `environment.python`. The model reads its docstring."""
    if not 0 < seconds < math.inf or memory_mb < 64:
        raise BadInput("seconds must be more than 0, and memory_mb at least 64")
    sandbox = Sandbox(memory_mb << 20, _OUTPUT_BYTES, isolate)

    def python(code: str) -> str:
        """Run a Python program, and return what it prints. Nothing is kept between calls."""
        ran = sandbox.execute(_printing_last_value(code), None, "", seconds)
        if ran.exceeded:
            raise Mistake(f"the program went past its limit of {ran.exceeded}")
        if not ran.ended_well:
            raise Mistake(_shortened(ran.output + ran.errors.strip().rpartition("\n")[2]))
        return _shortened(ran.output)

    return python


def _printing_last_value(code: str) -> str:
    """Makes a program print its last expression, as a notebook does and most models expect."""
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        body = ast.parse(code).body
        if body and isinstance(last := body[-1], ast.Expr):
            before = ast.unparse(ast.Module(body[:-1], []))
            return f"{before}\n_ = ({ast.unparse(last.value)})\nif _ is not None: print(repr(_))"
    return code


def _shortened(text: str) -> str:
    text, half = text.rstrip(), _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]}\n[...]\n{text[-half:]}"

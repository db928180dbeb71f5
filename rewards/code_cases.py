"""Reading a row's tests, in the forms that data sets have them."""

import ast
import builtins
import io
import json
import re
import tokenize
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from ..config.errors import BadInput, suggest
from ..data.columns import is_empty, look_up
from ..data.store import Row
from ..runtime.sandbox.launch import Tests

_FORMS = (
    "the tests must be Python, a list of Python statements, a list of {input, output}, or "
    "{inputs, outputs}"
)
# Tests need the program's process if they import one of these modules or use one of these names:
# to patch or inspect it, to run it in threads, or to exchange objects that cannot be copied.
_MODULES_OF_ONE_PROCESS = re.compile(
    r"(mock|unittest\.mock|builtins|inspect|tracemalloc|pickle|threading|concurrent|pandas|torch"
    r"|tensorflow|jax|matplotlib|seaborn|sklearn|scipy\.sparse|sympy|networkx|PIL)\b"
)
_NAMES_OF_ONE_PROCESS = re.compile(
    r"globals|vars|pd|plt|asdict|is_dataclass|\.(mock|environ|__dict__|__doc__|asdict|is_dataclass"
    r"|gather|assertLogs|assertWarns\w*|warns|catch_warnings)"
)


@dataclass(frozen=True)
class Case:
    """One run of the program: against unit `tests`, or on `stdin` with an expected `output`."""

    tests: Tests | None = None
    stdin: str = ""
    output: str | None = None


def cases_of(row: Row, key: str) -> list[Case]:
    """Read the tests in the column `key`. Refuse any that cannot tell right from wrong."""
    try:
        tests = look_up(row.columns, key)
    except KeyError:
        advice = suggest(key, row.columns)
        raise BadInput(f"no column {key!r} for args.tests_key. {advice}") from None
    tests = _from_cell(tests) if isinstance(tests, str) else tests
    if isinstance(tests, dict):
        cases = _paired(tests)
    else:
        listed = [] if is_empty(tests) else tests if isinstance(tests, list) else [tests]
        cases = [_case(test, row) for test in listed]
    if not cases:
        raise BadInput(f"column {key!r} holds no test")
    return cases


def code_prompt(row: Row) -> ast.Module | None:
    """Return the parsed prompt, if it is Python that begins the entry point, as in HumanEval."""
    prompt = str(row.columns.get("prompt"))
    return _parsed(prompt) if f"def {row.columns.get('entry_point')}(" in prompt else None


def _parsed(source: str) -> ast.Module | None:
    with suppress(SyntaxError, ValueError, RecursionError):
        return ast.parse(source)
    return None


def _case(test: Any, row: Row) -> Case:
    if isinstance(test, dict) and {"input", "output"} <= test.keys():
        return Case(None, _text(test["input"]), _text(test["output"]))
    if not isinstance(test, str):
        raise BadInput(_FORMS)
    if (tree := _parsed(test)) is None:
        raise BadInput(f"a test is no Python: {test!r:.80}")
    nodes = list(ast.walk(tree))
    calls = {ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)}
    asserts = any(isinstance(node, ast.Assert | ast.Raise) for node in nodes)
    if not asserts and not any("assert" in name.lower() for name in calls):
        raise BadInput("a test has no assert, so every program would pass it")
    defined = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
    if "check" in defined - calls:
        if not (entry_point := row.columns.get("entry_point")):
            raise BadInput("the tests never call check(), and no column entry_point says with what")
        test = f"{test}\ncheck({entry_point})"
    elif not any(name.startswith("test") for name in defined) and all(
        isinstance(n, ast.FunctionDef | ast.Import | ast.ImportFrom) for n in tree.body
    ):
        raise BadInput(f"the tests never call {min(defined)}(), so every program would pass them")
    for node in nodes:
        if isinstance(node, ast.FunctionDef) and _needs_pytest(node, calls):
            raise BadInput(
                f"{node.name} takes arguments, so no program would pass it. There are no "
                "pytest fixtures or parameters here: write a loop instead."
            )
    return Case(Tests(test, _helpers(row), _needs_one_process(nodes)))


def _needs_pytest(function: ast.FunctionDef, calls: set[str]) -> bool:
    """Return whether it is a test with arguments that no call or ordinary decorator supplies."""
    if not function.name.startswith("test") or any(c.endswith(function.name) for c in calls):
        return False
    arguments = [arg for arg in function.args.args if arg.arg != "self"]
    decorators = map(ast.unparse, function.decorator_list)
    return len(arguments) > len(function.args.defaults) and all("mark." in d for d in decorators)


def _helpers(row: Row) -> str:
    """Return the prompt's imports and finished functions. Tests may check a result with them, so
    they get copies, and not what the program leaves under the same names."""
    prompt, kept = code_prompt(row), list[ast.stmt]()
    for node in prompt.body if prompt else ():
        if isinstance(node, ast.FunctionDef) and node.name != row.columns["entry_point"]:
            if any(isinstance(inner, ast.Return) for inner in ast.walk(node)):
                kept.append(node)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            kept.append(node)
    return "\n".join(map(ast.unparse, kept))


def _needs_one_process(nodes: list[ast.AST]) -> bool:
    """Return whether the tests can work only in the program's process, and not through proxies."""
    modules, names, bases, known = set[str](), set[str](), set[str](), set(dir(builtins))
    for node in nodes:
        match node:
            case ast.Import(imported) | ast.ImportFrom(_, imported):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                modules.update(prefix + alias.name for alias in imported)
                if prefix != "solution.":
                    known.update(alias.asname or alias.name for alias in imported)
            case ast.Name(name):
                names.add(name)
            case ast.Attribute(_, name):
                names.add(f".{name}")
            case ast.ClassDef(name, parents):
                known.add(name)
                bases.update(base.id for base in parents if isinstance(base, ast.Name))
    extends_the_program = bool(bases - known)
    return (
        extends_the_program
        or any(map(_MODULES_OF_ONE_PROCESS.match, modules))
        or any(map(_NAMES_OF_ONE_PROCESS.fullmatch, names))
    )


def _from_cell(text: str) -> Any:
    """Parse JSON, or a list as pandas writes it. Other text is the source of a test.

    NumPy's form has no commas, and is refused, since Python would join its strings into one.
    """
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if text.lstrip()[:1] not in ("[", "{"):
        return text
    with suppress(ValueError, SyntaxError, RecursionError, tokenize.TokenError):
        words = tokenize.generate_tokens(io.StringIO(text).readline)
        kinds = [word.type for word in words if word.type != tokenize.NL]
        if (tokenize.STRING, tokenize.STRING) not in pairwise(kinds):
            return ast.literal_eval(text)
    raise BadInput(f"the tests are neither JSON nor Python: {text!r:.80}")


def _paired(tests: dict[str, Any]) -> list[Case]:
    inputs, outputs = tests.get("inputs"), tests.get("outputs")
    if not (isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs)):
        raise BadInput(f"{_FORMS}, two lists of one length")
    if tests.get("fn_name"):
        raise BadInput("the tests have an fn_name. A transform can turn them into asserts.")
    return [Case(None, _text(i), _text(o)) for i, o in zip(inputs, outputs, strict=True)]


def _text(value: Any) -> str:
    if value is None or isinstance(value, dict):
        raise BadInput("a test's input and output must be text, or lists of lines")
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value)

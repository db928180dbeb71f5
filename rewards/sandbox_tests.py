"""Running a row's unit tests against a program. It runs inside the sandbox."""

import ast
import builtins
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from types import CoroutineType, FunctionType, ModuleType
from typing import Any

_ALIASES = {"np": "numpy", "pd": "pandas", "pytest": "pytest", "numpy": "numpy"}


class _Names(dict[str, Any]):
    """The tests' builtins. A name that neither they nor Python define is the program's."""

    def __init__(self, look_up: Callable[[str], Any]) -> None:
        super().__init__(vars(builtins))
        self._look_up = look_up

    def __missing__(self, name: str) -> Any:
        return self._look_up(name)


def run_apart(setup: str, source: str, ask: Callable[..., Any]) -> None:
    """Against a program in another process."""
    tree, names = ast.parse(source), _Names(lambda name: ask("look up", name))
    tests = sys.modules["__main__"] = ModuleType("__main__")
    solution = sys.modules["solution"] = ModuleType("solution")

    def attribute(name: str) -> Any:
        try:
            return [] if name == "__all__" else ask("look up", name)
        except KeyError:
            raise AttributeError(name) from None

    vars(solution)["__getattr__"] = attribute
    libraries, wanted = _libraries(tree), _from_program(tree)
    for name in wanted.intersection(names):
        with suppress(KeyError):
            names[name] = ask("look up", name)
    names.update(libraries, __share__=lambda kind: ask("define", kind.__name__, kind))
    # The program may build objects of a class that the tests define, such as `ListNode`.
    for place, node in reversed(list(enumerate(tree.body))):
        if isinstance(node, ast.ClassDef) and "test" not in node.name.lower():
            tree.body.insert(place + 1, ast.parse(f"__share__({node.name})").body[0])
    vars(tests)["__builtins__"] = names
    ask("look up", "__name__")  # the program must load, whatever the tests then catch
    _run(setup, tree, vars(tests))


def run_together(setup: str, source: str, load: Callable[[], dict[str, Any]]) -> None:
    """In the program's namespace, for tests that patch it. This undoes the usual tricks, but a
    program that shares the process can always find another."""
    tree = ast.parse(source)
    libraries, wanted = _libraries(tree), _from_program(tree)
    modules = [builtins, *libraries.values(), import_module("unittest").TestCase]
    saved = [(each, dict(vars(each))) for each in modules]
    restore, each_of, attributes = setattr, dict.items, vars
    names = load()
    for owner, members in saved:
        for name, value in each_of(members):
            if attributes(owner).get(name) is not value:
                restore(owner, name, value)
    for name in names.keys() & vars(builtins).keys() - wanted:
        if not name.startswith("__"):
            del names[name]
    names.update(libraries, __name__="__main__", __checked__=_checked)
    _run(setup, ast.fix_missing_locations(_CheckResults().visit(tree)), names)


def _libraries(tree: ast.Module) -> dict[str, Any]:
    """Tests often say `math.isclose` and leave the import to the program, which could fake it."""
    found, free = {}, _free_names(tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and (name := getattr(node.value, "id", "")) in free:
            with suppress(ImportError):
                is_library = name in sys.stdlib_module_names or name in _ALIASES
                if is_library and hasattr(
                    module := import_module(_ALIASES.get(name, name)), node.attr
                ):
                    found[name] = module
    return found


def _free_names(tree: ast.Module) -> set[str]:
    used, bound = set[str](), set[str]()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            (used if isinstance(node.ctx, ast.Load) else bound).add(node.id)
        elif isinstance(node, ast.alias):
            bound.add((node.asname or node.name).partition(".")[0])
        elif name := getattr(node, "name", None) or getattr(node, "arg", None):
            if not isinstance(node, ast.keyword):
                bound.add(name)
    return used - bound


def _from_program(tree: ast.Module) -> set[str]:
    """A program cannot replace `abs` or `sorted` for its tests, unless they use no other name of
    its own: then the task was to write a function called `sum`, say."""
    free = _free_names(tree) - _libraries(tree).keys()
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    own = free - vars(builtins).keys()
    return own if own or any("solution" in ast.unparse(node) for node in imports) else free


class _CheckResults(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.Call:
        return ast.Call(ast.Name("__checked__", ast.Load()), [self.generic_visit(node)], [])  # type: ignore[list-item]


def _checked(result: Any) -> Any:
    """Fails for a result that is, or holds, an object equal to everything."""
    waiting, seen = [result], set[int]()
    while waiting:
        value = waiting.pop()
        if id(value) in seen or type(value).__name__ == "_Call":  # `mock.call` may hold `ANY`
            continue
        seen.add(id(value))
        try:
            equals_all = (value == os.urandom(8).hex()) is True
        except Exception:
            equals_all = False
        if equals_all:
            os._exit(1)
        if isinstance(value, list | tuple | set | frozenset | dict):
            waiting += value.values() if isinstance(value, dict) else value
    return result


def _run(setup: str, tree: ast.Module, names: dict[str, Any]) -> None:
    """Also the tests that the source only defines, for pytest or unittest to find."""
    exec(compile(setup, "prompt", "exec"), names)
    before = dict(names)
    for node in ast.walk(tree):  # they would look for files, and then exit
        is_main = isinstance(node, ast.Attribute) and node.attr == "main"
        if is_main and getattr(node.value, "id", "") in ("unittest", "pytest"):  # type: ignore[attr-defined]
            vars(import_module(node.value.id))["main"] = lambda *_, **__: 0  # type: ignore[attr-defined]
        elif isinstance(node, ast.ImportFrom) and node.module == "unittest":
            vars(import_module("unittest"))["main"] = lambda *_, **__: 0
    exec(compile(tree, "tests", "exec"), names)
    unittest = sys.modules.get("unittest")
    for name, value in list(names.items()):
        if before.get(name) is value or type(value) not in (type, FunctionType):
            continue
        if value.__module__ != "__main__":
            continue
        if type(value) is FunctionType:
            if name.startswith("test"):
                _finish(value())
        elif unittest and issubclass(value, unittest.TestCase):
            suite = unittest.defaultTestLoader.loadTestsFromTestCase(value)
            assert suite.run(unittest.TestResult()).wasSuccessful()
        elif name.startswith("Test"):
            for method in filter(lambda each: each.startswith("test"), dir(value)):
                _finish(getattr(value(), method)())


def _finish(result: Any) -> None:
    if isinstance(result, CoroutineType):
        import_module("asyncio").run(result)

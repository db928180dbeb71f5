"""Running a row's unit tests against a program. It runs inside the sandbox."""

import ast
import builtins
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from types import CoroutineType, ModuleType
from typing import Any

_ALIASES = {"np": "numpy", "pd": "pandas", "pytest": "pytest", "numpy": "numpy"}
# What tests set with these functions must hold in the program's process too.
_SETTERS = {
    ("random", "seed"): r"\bseed\(",
    ("numpy.random", "seed"): r"\b(np|numpy)\.random\.seed\(",
    ("os", "chdir"): r"\bchdir\(",
    ("sys", "setrecursionlimit"): r"\bsetrecursionlimit\(",
}


class _TestBuiltins(dict[str, Any]):
    """The tests' builtins. A name that neither they nor Python define is the program's."""

    def __init__(self, look_up: Callable[[str], Any]) -> None:
        super().__init__(vars(builtins))
        self._look_up = look_up

    def __missing__(self, name: str) -> Any:
        return self._look_up(name)


def run_apart(setup: str, source: str, ask: Callable[..., Any]) -> None:
    """Run the tests against a program in another process, which `ask` reaches."""
    tree, names = ast.parse(source), _TestBuiltins(lambda name: ask("look up", name))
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
    for (module, name), call in _SETTERS.items():
        if re.search(call, source):
            members = vars(import_module(module))
            members[name] = _in_both(members[name], getattr(ask("import", module), name))
    vars(tests)["__builtins__"] = names
    ask("look up", "__name__")  # the program must load, whatever the tests then catch
    _run(setup, tree, vars(tests))


def run_together(setup: str, source: str, load: Callable[[], dict[str, Any]]) -> None:
    """Run the tests in the program's namespace, for tests that patch it.

    This undoes the usual tricks, but a program that shares the process can always find another.
    """
    tree = ast.parse(source)
    libraries, wanted = _libraries(tree), _from_program(tree)
    modules = [builtins, *libraries.values(), import_module("unittest").TestCase]
    saved = [(module, dict(vars(module))) for module in modules]
    restore, attributes = setattr, vars  # the program may replace these too
    names = load()
    for owner, members in saved:
        for name, value in members.items():
            if attributes(owner).get(name) is not value:
                restore(owner, name, value)
    for name in names.keys() & vars(builtins).keys() - wanted:
        if not name.startswith("__"):
            del names[name]
    names.update(libraries, __name__="__main__", __checked__=_checked)
    _run(setup, ast.fix_missing_locations(_CheckResults().visit(tree)), names)


def _in_both(function: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., None]:
    """Wrap a function so that each call is made in the program's process too."""

    def call(*args: Any, **kwargs: Any) -> None:
        function(*args, **kwargs)
        theirs(*args, **kwargs)

    return call


def _libraries(tree: ast.Module) -> dict[str, Any]:
    """Import the libraries that the tests use without importing. Tests often say `math.isclose` and
    leave the import to the program, which could fake it."""
    found, free = {}, _free_names(tree) & (sys.stdlib_module_names | _ALIASES.keys())
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ast.Name(name), attribute) if name in free:
                with suppress(ImportError):
                    if hasattr(module := import_module(_ALIASES.get(name, name)), attribute):
                        found[name] = module
    return found


def _imported(tree: ast.Module) -> set[str]:
    """Return the packages that the tests import from."""
    names: list[str] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names.append(node.module or "")
    return {name.partition(".")[0] for name in names}


def _free_names(tree: ast.Module) -> set[str]:
    """Return the names that the tests use and never bind."""
    used, bound = set[str](), set[str]()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            (used if isinstance(node.ctx, ast.Load) else bound).add(node.id)
        elif isinstance(node, ast.alias):
            bound.add((node.asname or node.name).partition(".")[0])
        elif isinstance(node, ast.arg):
            bound.add(node.arg)
        elif name := getattr(node, "name", None):  # a function, a class or a caught error
            bound.add(name)
    return used - bound


def _from_program(tree: ast.Module) -> set[str]:
    """Return the names that the tests take from the program.

    A program cannot replace `abs` or `sorted` for its tests, unless they use no other name of it:
    then the task was to write a function called `sum`, say.
    """
    free = _free_names(tree) - _libraries(tree).keys()
    not_builtin = free - vars(builtins).keys()
    return not_builtin if not_builtin or "solution" in _imported(tree) else free


class _CheckResults(ast.NodeTransformer):
    """Rewrites the tests so that the result of every call goes through `_checked`."""

    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        return ast.Call(ast.Name("__checked__", ast.Load()), [node], [])


def _checked(result: Any) -> Any:
    """Return the result, but exit if it is, or holds, an object that equals everything."""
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
    """Run the tests' source, and then the tests that it only defines for pytest or unittest."""
    exec(compile(setup, "prompt", "exec"), names)
    before = dict(names)
    for runner in ("unittest", "pytest"):  # their `main` would look for files, and then exit
        if runner in _imported(tree) | _free_names(tree):
            vars(import_module(runner))["main"] = lambda *_, **__: 0
    exec(compile(tree, "tests", "exec"), names)
    unittest = sys.modules.get("unittest")
    for name, value in list(names.items()):
        if before.get(name) is value or getattr(value, "__module__", None) != "__main__":
            continue
        if not isinstance(value, type):
            if name.startswith("test") and callable(value) and not _is_helper(value):
                _finish(value())
        elif unittest and issubclass(value, unittest.TestCase):
            suite = unittest.defaultTestLoader.loadTestsFromTestCase(value)
            assert suite.run(unittest.TestResult()).wasSuccessful()
        elif name.startswith("Test"):
            for method in filter(lambda member: member.startswith("test"), dir(value)):
                if not _is_helper(test := getattr(case := value(), method)):
                    if setup_method := getattr(case, "setup_method", None):
                        setup_method(*([test] if _is_helper(setup_method) else []))
                    _finish(test())


def _is_helper(function: Any) -> bool:
    """Return whether it needs arguments. If so, submission has checked that the tests call it."""
    code, given = getattr(function, "__code__", None), int(hasattr(function, "__self__"))
    return bool(code and code.co_argcount > given + len(function.__defaults__ or ()))


def _finish(result: Any) -> None:
    if isinstance(result, CoroutineType):
        import_module("asyncio").run(result)

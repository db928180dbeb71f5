"""A user's `file.py:function`: loading it, checking its rewards, and explaining its errors."""

import importlib.util
import math
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from ..config.errors import BadInput, suggest
from ..config.limits import LARGEST_REWARD, REWARD_RANGE
from ..config.references import user_file

_HEADING = "Traceback (most recent call last):\n"
_folders: set[Path] = set()


def load_function(reference: str) -> Callable[..., Any]:
    """Import what `file.py:name` or `module:name` refers to. A file runs only once."""
    path, _, name = reference.rpartition(":")
    module = _load_file(Path(path)) if user_file(reference) else importlib.import_module(path)
    if not callable(function := getattr(module, name, None)):
        defined = [n for n, value in vars(module).items() if callable(value) and n[0] != "_"]
        raise BadInput(f"{path} has no function {name!r}. {suggest(name, defined)}")
    return function


def as_reward(value: Any, source: str = "it") -> float | None:
    """Check a reward, which may be any library's scalar. `source` names the code that gave it."""
    if value is None:
        return None
    if isinstance(value, str) or not hasattr(value, "__float__"):
        raise BadInput(f"{source} must give a number or None, not {value!r:.200}")
    try:
        number = float(value)
    except OverflowError:
        number = math.inf
    if not abs(number) <= LARGEST_REWARD:
        raise BadInput(f"{source} gave {number:g}, but a reward must be {REWARD_RANGE}")
    return number


def explain(error: BaseException) -> str:
    """Format an error for the user: its traceback, without slurmrl's frames."""
    if isinstance(error, BadInput):
        return str(error)
    report = traceback.TracebackException.from_exception(error)
    here = Path(__file__).parent
    folders = [f"{here.with_name(name)}/" for name in ("runtime", "rewards", "data", "episodes")]
    ours = (*folders, "<frozen", f"{Path(os.__file__).parent}/asyn")
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    text = "".join(report.format()).removeprefix(_HEADING).strip("\n")
    return text if len(text) < 4000 else f"{text[:2000]} [...] {text[-2000:]}"


def _load_file(path: Path) -> ModuleType:
    # A private name, since the file may be called like a module that is already imported.
    name = f"_user_{path.parent.name}_{path.stem}"
    module = sys.modules.get(name)
    if module is None or module.__file__ != str(path):
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        _forget_shadowing_modules(path.parent)
        sys.path.insert(0, str(path.parent))
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]  # or the next try would find half of it
            raise
    return module


def forget_folder(folder: str) -> None:
    """Have the folder's modules run again when next imported, except a virtual environment's."""
    for name, package, file in _loaded_modules():
        start = f"{folder}/" if name.startswith("_user_") else f"{folder}/{package}"
        if file.startswith(start) and not name.startswith("slurmrl"):
            del sys.modules[name]


def _forget_shadowing_modules(folder: Path) -> None:
    """Let `folder` import its `utils.py` though another folder's is loaded under that name. Code
    that has imported the other keeps it."""
    others = tuple(f"{other}/" for other in _folders - {folder})
    _folders.add(folder)
    for name, package, file in _loaded_modules() if others else ():
        is_theirs = file.startswith(tuple(other + package for other in others))
        if is_theirs and ((folder / f"{package}.py").exists() or (folder / package).is_dir()):
            del sys.modules[name]


def _loaded_modules() -> Iterator[tuple[str, str, str]]:
    """Yield each module's name, top-level package and file, without waking a lazy module."""
    for name, module in list(sys.modules.items()):
        yield name, name.partition(".")[0], str(getattr(module, "__dict__", {}).get("__file__"))

"""Python's values, spelt as a config file and the command line spell them.

They then pass through the same parser and the same checks as what a user types.
"""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from ...config.errors import BadInput
from ...config.reading.interpolation import escape
from ...config.reading.layers import YamlOverride

StrPath = str | os.PathLike[str]
Overrides = Sequence[str] | Mapping[str, Any]
"""Texts such as `trainer.lr=1e-5`, or values by their dotted keys."""


def as_path(path: StrPath) -> Path:
    """An absolute path, since a notebook may change its directory while it holds a run."""
    return Path(os.path.abspath(os.path.expanduser(path)))


def as_overrides(overrides: Overrides) -> list[str]:
    if isinstance(overrides, Mapping):
        return [YamlOverride(f"{key}={as_yaml(value)}") for key, value in overrides.items()]
    if isinstance(overrides, str) or not all(isinstance(each, str) for each in overrides):
        raise BadInput(f'overrides are a dict or a list such as ["seed=2"], not {overrides!r:.200}')
    return list(overrides)


def as_yaml(value: Any) -> str:
    options: Any = {"default_flow_style": True, "sort_keys": False, "width": sys.maxsize}
    return yaml.safe_dump(_plain(value), **options).removesuffix("\n...\n").strip()


def _plain(value: Any) -> Any:
    """Return the value as dicts, lists, texts and numbers."""
    try:
        return json.loads(json.dumps(value, default=_as_json))
    except (TypeError, ValueError, RecursionError) as error:
        raise BadInput(f"a config cannot hold this: {error}") from None


def _as_json(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return escape(os.fspath(value))
    if callable(value):
        return escape(_reference(value))
    if isinstance(value, Mapping):  # such as OmegaConf's
        return dict(value)
    if hasattr(value, "tolist"):  # numpy's arrays and scalars
        return value.tolist()
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return list(value)
    raise TypeError(f"{value!r:.200} is a {type(value).__name__}")


def _reference(function: Any) -> str:
    """Name a function or a class so that a node can import it.

    A file of the user's is named by its path, and so is frozen with the run. What is installed, or
    part of a package, is named by its module.
    """
    name, module = getattr(function, "__name__", ""), getattr(function, "__module__", "")
    defined = vars(sys.modules[module]) if module in sys.modules else {}
    file = defined.get("__file__")
    if module == "__main__" or not file or defined.get(name) is not function:
        raise BadInput(
            f"the nodes cannot import {name or repr(function)}. Define it at the top level of a "
            "file of its own, not in the notebook or the script that submits, and import it from "
            "there. Give it any settings through `args`."
        )
    is_installed = {"site-packages", "dist-packages"} & set(Path(file).parts)
    return f"{module if is_installed or defined['__package__'] else file}:{name}"

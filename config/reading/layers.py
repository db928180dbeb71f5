"""Merging profiles, a config file and overrides, in that order, over the schema's defaults."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ..errors import BadInput, suggest
from ..limits import DEPTH, TOO_DEEP
from ..profiles import SECTIONS, is_own_profile
from ..schema import (
    NO_ENVIRONMENT,
    REQUIRED,
    ROOT,
    Bounds,
    Config,
    Environment,
    Key,
    Source,
    Teacher,
    all_keys,
)
from .interpolation import resolve
from .yaml_text import parse_scalar, parse_yaml, read_yaml, typed

Convert = Callable[[Key, Any], Any]
"""Turns a scalar, as it was typed, into a value of its key's type."""

# One entry may stand for such a list, as in `data.train=rows.jsonl` and `data.train.split=test`.
_LISTS_OF_PATHS = (list[Source], list[Teacher])


class YamlOverride(str):
    """A `key=value` that a program has written. Its value is YAML even for a scalar, so that it
    can spell any text exactly."""


class Layers:
    """A config as plain dicts and lists. Values go in one by one, so an error can name its key."""

    def __init__(self, convert: Convert, profiles: Sequence[Path] = ()) -> None:
        self.folders: dict[str, Path] = {}
        """For every key that was given, the folder that a path in it is relative to."""
        self._convert, self._tree, self._folder = convert, asdict(Config()), Path.cwd()
        self._is_overriding = False
        self._site_chose_server = False
        for profile in profiles:
            try:
                self._add_profile(profile)
            except BadInput as error:
                raise BadInput(f"the profile {profile}: {error}") from None

    def add_file(self, content: dict[str, Any], path: Path) -> None:
        self._folder = Path(os.path.abspath(path)).parent
        self._assign_keys(self._tree, ROOT, content)
        trainer = content.get("trainer") or {}
        if trainer.get("steps") and trainer.get("epochs"):
            raise BadInput(f"{path} gives both trainer.steps and trainer.epochs. Keep one.")

    def add_override(self, override: str) -> None:
        """Apply one `key=value` of the command line, after all files."""
        self._folder, self._is_overriding = Path.cwd(), True
        dotted, equals, text = override.partition("=")
        if not equals:
            raise BadInput(f"{override!r} is not an override: write key=value")
        node, name, key = self._find(dotted)
        if isinstance(override, YamlOverride):
            is_yaml = True
        elif key.kind in (Any, *_LISTS_OF_PATHS):
            is_yaml = text.startswith(("[", "{"))
        else:
            is_yaml = not key.is_scalar
        self._assign(node, name, key, parse_yaml(text, dotted) if is_yaml else parse_scalar(text))

    def build(self) -> Config:
        """Resolve `${...}`, check the final values, and make the frozen dataclasses."""
        config = self._build(ROOT, resolve(self._tree))
        if self._site_chose_server and config.tracking.send_samples is None:
            return config.with_values({"tracking.send_samples": False})
        return config

    def _build(self, key: Key, value: Any) -> Any:
        if key.is_list:
            return [self._build(key.child(index), item) for index, item in enumerate(value)]
        if not key.is_scalar:
            built = {name: self._build(key.child(name), item) for name, item in value.items()}
            return key.kind(**built) if key.is_section else built
        if value == REQUIRED:
            raise BadInput(f"{key.name} is required")
        return value if key.kind is Any else self._convert(key, value)

    def _add_profile(self, path: Path) -> None:
        content = read_yaml(path) or {}
        if not isinstance(content, dict):
            raise BadInput("it must hold keys and values, such as `cluster: {account: lab}`")
        self.add_file(content, path)
        for name in content:
            if name not in SECTIONS:
                raise BadInput(f"{name} belongs in a config. A profile has {', '.join(SECTIONS)}.")
        if not is_own_profile(path):
            self._site_chose_server = "tracking.uri" in self.folders
            if self._tree["tracking"]["send_samples"]:
                raise BadInput("tracking.send_samples belongs in a config or your own profile")

    def _find(self, dotted: str) -> tuple[Any, str | int, Key]:
        """Where an override's value goes: a dict or list, the name or index in it, and the key."""
        parts = re.sub(r"\[(\d+)\]", r".\1", dotted).split(".")
        if len(parts) > DEPTH:
            raise BadInput(f"{dotted}: {TOO_DEEP}")
        node: Any = self._tree
        name: str | int = parts[0]
        key = _child(ROOT, parts[0])
        for part in parts[1:]:
            if key.kind is Any:
                key = _open_untyped(node, name, key)
            if key.is_scalar:
                raise BadInput(f"unknown key {dotted!r}: {key.name} has no keys")
            node = node[name]
            if key.kind in _LISTS_OF_PATHS and len(node) == 1 and not part.isdecimal():
                node, key = node[0], key.child(0)
            if key.is_list and not (re.fullmatch(r"\d{1,9}", part) and int(part) < len(node)):
                raise BadInput(f"unknown key {dotted!r}: {key.name} has {len(node)} entries")
            name = int(part) if key.is_list else part
            key = _child(key, name)
        return node, name, key

    def _assign(self, node: Any, name: str | int, key: Key, value: Any) -> None:
        """Merge `value` into `node[name]`, whose key is `key`."""
        if key.is_scalar:
            self._assign_scalar(node, name, key, value)
        elif key.is_list:
            self._assign_list(node[name], key, value)
        elif isinstance(value, dict):
            self._assign_keys(node[name], key, value)
        elif key.kind is Environment and _is_a_name(key, value):
            node[name] = asdict(Environment())
            self._assign_keys(node[name], key, {"fn": value or NO_ENVIRONMENT})
        elif value is not None:
            example = next(iter(key.fields), "NAME")
            raise BadInput(f"{key.name} takes keys, such as {{{example}: ...}}, not {value!r}")

    def _assign_keys(self, node: dict[str, Any], key: Key, values: dict[str, Any]) -> None:
        for name, value in values.items():
            self._assign(node, name, _child(key, name), value)

    def _assign_list(self, node: list[Any], key: Key, items: Any) -> None:
        if not isinstance(items, list):
            if key.has_entries and key.kind not in _LISTS_OF_PATHS:
                first = next(iter(key.child(0).fields))
                example = f"{{{first}: {'math' if first == 'fn' else '...'}}}"
                raise BadInput(f"{key.name} must be a list, such as [{example}]")
            items = [] if items is None else [items]
        # A file's set-up lines and mounts add to a profile's. An override replaces them.
        if self._is_overriding or not items or key.kind != list[str]:
            node.clear()
        for index, item in enumerate(items, len(node)):
            entry = key.child(index)
            node.append(asdict(entry.kind()) if entry.is_section else None)
            if entry.is_section and isinstance(item, str):  # `math` stands for `{fn: math}`
                first = next(iter(entry.fields))
                item = {first: item} if entry.child(first).is_scalar else item
            self._assign(node, index, entry, item)

    def _assign_scalar(self, node: Any, name: str | int, key: Key, value: Any) -> None:
        if value is None and key.name.startswith("cluster.env.") and name in node:
            del node[name]  # `null` takes back a profile's variable
            return
        if key.kind is Any:
            node[name] = typed(value)
        elif isinstance(value, str) and ("${" in value or value == REQUIRED):
            node[name] = str(value)
        else:
            # It gets its type here, for a `${...}` that refers to it. Only a final value must be
            # within bounds.
            node[name] = self._convert(replace(key, bounds=Bounds()), value)
        self.folders[key.name] = self._folder
        if key.name == "trainer.steps" and self._is_overriding:
            node["epochs"] = None  # the file's `trainer.epochs` would otherwise win
        if key.name == "tracking.uri":
            self._site_chose_server = False


def _child(parent: Key, name: Any) -> Key:
    """Like `Key.child`, for a name that the user typed. A wrong one gets a suggestion."""
    if not parent.is_section or name in parent.fields:
        return parent.child(name)
    elsewhere = [key for key in all_keys() if "." in key and name in (key, key.rpartition(".")[2])]
    elsewhere = [key for key in elsewhere if ".0." not in key] or elsewhere
    if name in elsewhere:
        advice = f"In a file, nest it: {name.replace('.', ': {')}: ...}}"
    elif elsewhere:
        advice = f"Did you mean {' or '.join(map(repr, elsewhere))}?"
    else:
        advice = suggest(name, parent.fields)
    dotted = f"{parent.name}.{name}" if parent.name else name
    raise BadInput(f"unknown key {dotted!r}. {advice}")


def _is_a_name(key: Key, value: Any) -> bool:
    """Whether an environment is given as one word, which stands for its `fn`. For a data set,
    `null` means `none`, since inheriting the top level's is what leaving it out does."""
    return isinstance(value, str) or (value is None and key.name != "environment")


def _open_untyped(node: Any, name: str | int, key: Key) -> Key:
    """The key of an untyped value that an override reaches into. A missing one becomes a dict."""
    if (node.get(name) if isinstance(node, dict) else node[name]) is None:
        node[name] = {}
    kinds: dict[type, Any] = {dict: dict[str, Any], list: list[Any]}
    return replace(key, kind=kinds.get(type(node[name]), Any))

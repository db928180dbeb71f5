"""YAML whose scalars stay as typed. The schema, not YAML, then decides what `4:00:00` means."""

import math
import re
from pathlib import Path
from typing import Any

import yaml

from ..errors import BadInput
from ..limits import CONFIG_BYTES, CONFIG_SIZE, CONFIG_VALUES, DEPTH, TOO_DEEP
from ..text import read_lines

_NULLS = ("", "~", "null", "Null", "NULL")
_NUMBER = r"-?(0|[1-9][0-9]{0,30})(\.[0-9]+)?([eE][+-]?[0-9]{1,3})?|-?\.[0-9]+"


class Unquoted(str):
    """A scalar without quotes. Where the schema gives no type, it may be a number or a boolean."""


def read_yaml(path: Path, room: int = 1) -> Any:
    """Parse a file, reading no more of it than `room` times what a config may have."""
    lines, size = [], 0
    for line in read_lines(path):
        lines.append(line)
        if (size := size + len(line)) > room * CONFIG_BYTES:
            raise BadInput(f"{path}: {CONFIG_SIZE}")
    return parse_yaml("".join(lines), str(path), room)


def parse_yaml(text: str, source: str, room: int = 1) -> Any:
    """Dicts and lists whose scalars are all text or None. Messages name `source`."""
    try:
        loader = _Loader(text, source, room)
        root = loader.get_single_node()
        loader.values = 0
        return None if root is None else loader.plain(root, 0)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ", ".join(filter(None, [error.context, error.problem]))
        raise BadInput(f"{source}, line {line}: not valid YAML: {problem}") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # as for the escape \UFFFFFFFF
        raise BadInput(f"{source}: not valid YAML: {error}") from None
    except RecursionError:
        raise BadInput(f"{source}: {TOO_DEEP}") from None


def parse_scalar(text: str) -> str | None:
    """An override's value is taken as typed, less one pair of quotes around all of it."""
    if re.fullmatch(r"""'[^']*'|"[^"]*\"""", text):
        return text[1:-1]
    return None if text in _NULLS else Unquoted(text)


def typed(value: Any) -> Any:
    """Take unquoted numbers and booleans for what they look like, where no type is declared."""
    if isinstance(value, dict):
        return {name: typed(item) for name, item in value.items()}
    if isinstance(value, list):
        return [typed(item) for item in value]
    if not isinstance(value, Unquoted):
        return value
    if re.fullmatch(_NUMBER, value):
        number = int(value) if value.lstrip("-").isdecimal() else float(value)
        return number if math.isfinite(number) else str(value)
    return {"true": True, "false": False}.get(value.lower(), str(value))


def dump_yaml(content: Any) -> str:
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    """Also quotes text that only `typed` would take for a number, such as `1e5`."""

    def represent_data(self, data: Any) -> yaml.Node:
        if isinstance(data, str) and typed(Unquoted(data)) != data:
            return self.represent_scalar("tag:yaml.org,2002:str", data, "'")
        if isinstance(data, str) and "\x85" in data:  # unescaped, it is read back as a space
            return self.represent_scalar("tag:yaml.org,2002:str", data, '"')
        return super().represent_data(data)


class _Loader(yaml.BaseLoader):
    """Counts values while it parses and again while it expands aliases, to stop at the limits."""

    def __init__(self, text: str, source: str, room: int) -> None:
        super().__init__(text)
        self.source, self.room, self.values, self.characters = source, room, 0.0, 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.count(0.5)  # keys are nodes too
        return super().compose_node(parent, index)

    def count(self, values: float, characters: int = 0) -> None:
        self.values, self.characters = self.values + values, self.characters + characters
        if self.values > self.room * CONFIG_VALUES or self.characters > self.room * CONFIG_BYTES:
            raise BadInput(f"{self.source}: {CONFIG_SIZE}")

    def plain(self, node: yaml.Node, depth: int) -> Any:
        """Turn a node into dicts, lists and text. An alias counts each time that it is used."""
        if depth > self.room * DEPTH:
            raise BadInput(f"{self.source}, line {node.start_mark.line + 1}: {TOO_DEEP}")
        self.count(1, len(node.value))
        if isinstance(node, yaml.ScalarNode):
            if node.style is not None:
                return node.value
            return None if node.value in _NULLS else Unquoted(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [self.plain(item, depth + 1) for item in node.value]
        mapping: dict[str, Any] = {}
        for key, value in node.value:
            where = f"{self.source}, line {key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode):
                raise BadInput(f"{where}: a key must be a word")
            if key.value in mapping:
                raise BadInput(f"{where}: {key.value!r} is given twice")
            mapping[key.value] = self.plain(value, depth + 1)
        return mapping

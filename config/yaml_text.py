"""YAML whose scalars stay as typed. The schema, not YAML, then decides what `4:00:00` means."""

from typing import Any

import yaml

from .errors import BadInput

NULLS = ("", "~", "null", "Null", "NULL")


def parse_yaml(text: str, source: str) -> Any:
    try:
        root = yaml.compose(text, yaml.BaseLoader)
        return None if root is None else _plain(root, source)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ", ".join(filter(None, [error.context, error.problem]))
        raise BadInput(f"{source}, line {line}: not valid YAML: {problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise BadInput(f"{source}: not valid YAML: {error}") from None


def _plain(node: yaml.Node, source: str) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return None if node.style is None and node.value in NULLS else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, source) for item in node.value]
    mapping: dict[str, Any] = {}
    for key, value in node.value:
        where = f"{source}, line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode):
            raise BadInput(f"{where}: a key must be a word")
        if key.value in mapping:
            raise BadInput(f"{where}: {key.value!r} is given twice")
        mapping[key.value] = _plain(value, source)
    return mapping

"""Reading a user's JSONL file, and checking its rows."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..config.errors import BadInput, suggest
from ..config.text import read_lines


def read_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row, after the words that locate it in an error message. Blank lines are skipped."""
    for number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        try:
            row = json.loads(line, object_pairs_hook=_without_repeats)
            json.dumps(row, ensure_ascii=False).encode()
        except json.JSONDecodeError as error:
            raise BadInput(
                f"{where}: not valid JSON ({error.msg}, column {error.colno}). "
                "JSONL has one whole object on each line."
            ) from None
        except UnicodeEncodeError:
            raise BadInput(f"{where}: a \\u escape is only half of a character") from None
        except ValueError as error:
            raise BadInput(f"{where}: {error}") from None
        if not isinstance(row, dict):
            raise BadInput(f"{where}: a row must be a JSON object, not a {type(row).__name__}")
        yield where, row


def column(row: dict[str, Any], name: str, key: str, where: str) -> Any:
    """The value of the column that the config's `key` names."""
    if name not in row:
        raise BadInput(f"{where}: no column {name!r}, which {key} asks for. {suggest(name, row)}")
    value = row[name]
    if value is None or value == [] or (isinstance(value, str) and not value.strip()):
        raise BadInput(f"{where}: column {name!r} is empty")
    return value


def check_prompt(prompt: Any, where: str) -> None:
    if isinstance(prompt, str):
        return
    if not isinstance(prompt, list) or not all(map(_is_message, prompt)):
        raise BadInput(
            f"{where}: a prompt must be a string, or a list of messages such as "
            '[{"role": "user", "content": "..."}]'
        )


def _is_message(message: Any) -> bool:
    return (
        isinstance(message, dict)
        and isinstance(message.get("role"), str)
        and isinstance(message.get("content"), str)
    )


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    if len(set(names)) < len(names):
        raise ValueError(f"{max(names, key=names.count)!r} is given twice")
    return dict(pairs)

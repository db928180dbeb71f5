"""Filling `{column}` into a text that may also hold LaTeX or JSON."""

import json
import re
from typing import Any

from ..config.errors import BadInput, suggest
from ..config.limits import ROW_BYTES
from .columns import look_up

_NAME = r"[^\W\d][\w.]*(?: [\w.]+)*"
_FIELD = re.compile(rf"\{{\{{({_NAME})?\}}\}}|(\\[a-zA-Z]{{2,}})?\{{({_NAME})\}}")


def fields(template: str) -> list[str]:
    """Return the columns that a template names, leaving out LaTeX such as `\\boxed{x}`."""
    return [found[3] for found in _FIELD.finditer(template) if found[3] and not found[2]]


def fill(template: str, row: dict[str, Any], key: str) -> str:
    """Replace each `{column}` by the row's value, and each `{{text}}` by `{text}`.

    Other braces stay as they are. `key` is what error messages call the template.
    """

    size = 0

    def replace(found: re.Match[str]) -> str:
        nonlocal size
        literal, command, name = found.groups()
        if name is None:
            return f"{{{literal or ''}}}"
        try:
            value = look_up(row, name)
        except KeyError:
            if command:
                return found[0]
            raise BadInput(
                f"no column {name!r}, which {key} asks for. {suggest(name, row)} "
                f"For the text itself, write {{{{{name}}}}}."
            ) from None
        if command:  # \boxed{answer} must not give the answer away
            raise BadInput(
                f"in {key}, {found[0]} may be LaTeX or the column {name!r}. Write "
                f"{command}{{{{{name}}}}} for the text, or {command}{{ {{{name}}} }} for the value."
            )
        if value is None:
            raise BadInput(f"column {name!r} is empty, and {key} asks for it")
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        if (size := size + len(text)) > 2 * ROW_BYTES:
            raise BadInput(f"once it is filled in, {key} is larger than {2 * ROW_BYTES >> 20} MiB")
        return text

    return _FIELD.sub(replace, template)

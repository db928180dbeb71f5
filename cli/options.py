"""The arguments that several commands share, and the form of their JSON."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from ..config.schema import all_keys


def _complete_key(incomplete: str) -> list[str]:
    return [f"{key}=" for key in all_keys() if key.startswith(incomplete)] if incomplete else []


RunDir = Annotated[Path, typer.Argument(metavar="RUN", help="A run directory.")]
RunDirs = Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run directories.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", autocompletion=_complete_key)
]
Profile = Annotated[
    str | None, typer.Option(metavar="NAME|FILE|none", help="In place of your usual profile.")
]
Json = Annotated[bool, typer.Option("--json", help="For programs.")]


def to_json(value: Any) -> str:
    """One line of ASCII, which `guard_output` leaves exact. NaN and infinity become null."""
    try:
        return json.dumps(value, allow_nan=False)
    except ValueError:
        return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None))

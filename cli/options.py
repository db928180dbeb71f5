"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from ..config.schema import all_keys


def _complete_key(incomplete: str) -> list[str]:
    return [f"{key}=" for key in all_keys() if key.startswith(incomplete)] if incomplete else []


RunDir = Annotated[Path, typer.Argument(metavar="RUN", help="A run directory.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", autocompletion=_complete_key)
]
Profile = Annotated[
    str | None, typer.Option(metavar="NAME|FILE|none", help="In place of your usual profile.")
]
Json = Annotated[bool, typer.Option("--json", help="For programs.")]

"""The entry point of dispatch_job: it finds the command, and turns errors into exit statuses."""

import gc
import io
import logging
import os
import sys
from importlib import import_module
from typing import Any

import typer
from typer.core import TyperGroup

from ..config.errors import BadInput, Fatal, suggest
from ..protocol.files import Damaged

_TOP_LEVEL_FLAGS = ("-h", "--help", "--install-completion", "--show-completion")
# Each command's module in this folder and its function there, in the order of --help.
COMMANDS: dict[str, str] = {
    "run": "control.run",
    "check": "check.check",
    "score": "score.score",
    "status": "status.status",
    "logs": "results.logs",
    "metrics": "results.metrics",
    "samples": "results.samples",
    "dashboard": "dashboard.dashboard",
    "verify": "results.verify",
    "stop": "control.stop",
    "resume": "control.resume",
    "scale": "control.scale",
    "eval": "side_jobs.evaluate",
    "export": "side_jobs.export",
    "doctor": "doctor.doctor",
    "image": "image.app",
}


class _RunByDefault(TyperGroup):
    """Lets the shell complete a line that leaves `run` out."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        return super().resolve_command(ctx, args if args[0] in self.commands else ["run", *args])


class _ToStandardError(logging.Handler):
    """Shows the API's warnings and progress, and leaves standard output to the result."""

    def emit(self, record: logging.LogRecord) -> None:
        label = "warning: " if record.levelno >= logging.WARNING else ""
        print(label + record.getMessage(), file=sys.stderr, flush=True)


def make_app(only: str | None = None) -> typer.Typer:
    """Build the parser. If `only` names a command, the others are not imported, to save time."""
    app = typer.Typer(
        help="Post-train a language model with RL: dispatch_job CONFIG [key=value ...]",
        no_args_is_help=True,
        cls=_RunByDefault,
        callback=lambda: None,  # so that a lone command keeps its name
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in [only] if only in COMMANDS else COMMANDS:
        module, _, attribute = COMMANDS[name].partition(".")
        command = getattr(import_module(f".{module}", __package__), attribute)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


def main() -> None:
    """Exit with status 2 for bad input, and with 1 for a run that failed or is damaged."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a login node's locale may be plain ASCII
        sys.stdout.reconfigure(errors="backslashreplace")
    api_log = logging.getLogger("slurmrl.api")
    api_log.handlers, api_log.propagate = [_ToStandardError()], False
    api_log.setLevel(logging.INFO)
    try:
        arguments = _with_command(sys.argv[1:])
        gc.disable()  # importing makes no garbage, and looking for some takes a tenth of the start
        app = make_app(arguments[0] if arguments else None)
        gc.freeze()
        gc.enable()
        app(arguments, prog_name="dispatch_job")
    except (BadInput, Fatal, Damaged, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, BadInput) else 1)


def _with_command(arguments: list[str]) -> list[str]:
    """Put `run` in front where it was left out, unless the first word is a misspelt command."""
    if not arguments or arguments[0] in (*COMMANDS, *_TOP_LEVEL_FLAGS):
        return arguments
    if (word := arguments[0]).isalpha() and not os.path.exists(word):
        raise BadInput(
            f"{word!r} is neither a command nor a config file. {suggest(word, COMMANDS)}"
        )
    return ["run", *arguments]

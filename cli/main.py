"""The entry point of dispatch_job: it finds the command, and turns errors into exit statuses."""

import gc
import logging
import os
import sys
import traceback
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from ..config.errors import BadInput, Fatal, suggest
from ..protocol.files import Damaged
from ..runtime.terminal import guard_output

_TOP_LEVEL_FLAGS = ("-h", "--help", "--version", "--install-completion", "--show-completion")
# Each command's module in this folder and its function there, in the order of --help.
COMMANDS: dict[str, str] = {
    "run": "control.run",
    "check": "check.check",
    "try": "study.trial.try_config",
    "score": "score.score",
    "status": "status.status",
    "logs": "results.logs",
    "metrics": "results.metrics",
    "samples": "results.samples",
    "compare": "study.compare.compare",
    "dashboard": "dashboard.dashboard",
    "report": "study.report.report",
    "verify": "results.verify",
    "stop": "control.stop",
    "resume": "control.resume",
    "fork": "study.fork.fork",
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
    """Shows warnings and the API's progress, and leaves standard output to the result."""

    def emit(self, record: logging.LogRecord) -> None:
        label = "warning: " if record.levelno >= logging.WARNING else ""
        print(label + record.getMessage(), file=sys.stderr, flush=True)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"slurmrl {version('slurmrl')}")
        raise typer.Exit


def _top_level(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def make_app(only: str | None = None) -> typer.Typer:
    """Build the parser. If `only` names a command, the others are not imported, to save time."""
    app = typer.Typer(
        help="Post-train a model with RL: dispatch_job CONFIG [key=value ...]",
        no_args_is_help=True,
        cls=_RunByDefault,
        callback=_top_level,  # also so that a lone command keeps its name
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in [only] if only in COMMANDS else COMMANDS:
        module, _, attribute = COMMANDS[name].rpartition(".")
        command = getattr(import_module(f".{module}", __package__), attribute)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


def main() -> None:
    """Exit with status 2 for bad input, and with 1 for a run that failed or is damaged."""
    guard_output()
    for log in map(logging.getLogger, ("slurmrl.api", "slurmrl.tracking")):
        log.handlers, log.propagate = [_ToStandardError()], False
        log.setLevel(logging.INFO)
    try:
        arguments = _with_command(sys.argv[1:])
        gc.disable()  # importing makes no garbage, and looking for some takes a tenth of the start
        app = make_app(arguments[0] if arguments else None)
        gc.freeze()
        gc.enable()
        try:
            app(arguments, prog_name="dispatch_job")
        finally:
            _flush_output()
    except (BadInput, Fatal, Damaged, OSError) as error:
        print(f"error: {_describe(error)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, BadInput) else 1)


def _flush_output() -> None:
    """Flush before Python does, which would report a closed pipe or a full disk as a fault."""
    try:
        print(end="", flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # a reader such as `head` has had enough
            raise Fatal(f"<stdout>: {error.strerror}") from None


def _describe(error: Exception) -> str:
    """Put an error into words. One from the system gets its paths in front."""
    if not isinstance(error, OSError) or not error.strerror:
        return str(error)
    if names := [str(name) for name in (error.filename, error.filename2) if name is not None]:
        return f"{' to '.join(names)}: {error.strerror}"
    # A read or a write that fails names no file, but the function that made it knows the path.
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if paths := {str(value) for value in frame.f_locals.values() if isinstance(value, Path)}:
            return f"{error.strerror}, while working on {' and '.join(sorted(paths))}"
    return error.strerror


def _with_command(arguments: list[str]) -> list[str]:
    """Put `run` in front where it was left out, unless the first word is a misspelt command."""
    if not arguments or arguments[0] in (*COMMANDS, *_TOP_LEVEL_FLAGS):
        return arguments
    if (word := arguments[0]).isalpha() and not os.path.exists(word):
        raise BadInput(
            f"{word!r} is neither a command nor a config file. {suggest(word, COMMANDS)}"
        )
    return ["run", *arguments]

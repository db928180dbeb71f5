"""sbatch's flags and those of Cosmos-RL's launcher, as other ways to write overrides."""

import functools
import inspect
import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from ..config.errors import BadInput
from ..config.reading.interpolation import escape


@dataclass(frozen=True)
class _Flag:
    """A flag that sets one config key. `names` are its spellings, separated by spaces."""

    names: str
    key: str
    metavar: str = "NAME"


_FLAGS = (
    _Flag("-p --partition --slurm-partition", "cluster.partition"),
    _Flag("-A --account --slurm-account", "cluster.account"),
    _Flag("-t --time --slurm-job-time", "cluster.time", "TIME"),
    _Flag("-q --qos", "cluster.qos"),
    _Flag("-J --job-name", "name"),
    _Flag("-d --dependency", "cluster.sbatch.dependency", "TYPE:JOB"),
    _Flag("-C --constraint", "cluster.constraint", "FEATURES"),
    _Flag("--reservation", "cluster.reservation"),
    _Flag("--gpus-per-node --ngpu-per-node", "cluster.gpus_per_node", "[TYPE:]N"),
    _Flag("--mail-user", "cluster.mail_user", "ADDRESS"),
    _Flag("--mail-type", "cluster.mail_type", "EVENTS"),
    _Flag("--container --cosmos-container", "cluster.container.image", "IMAGE"),
    _Flag("--retries", "cluster.max_restarts", "N"),
)
# Flags that users bring from other launchers, each with what to do in its place.
_REFUSED = {
    "--n-policy-replicas": "There is one policy. Give it nodes with trainer.nodes=N.",
    "--n-rollout-replicas": "Each node runs as many workers as it can. Set rollout.nodes=N.",
    "--n-reference-replicas": "With algorithm.kl, each trainer rank holds the reference model.",
    "--repo-root-path": "Submission freezes the slurmrl that you call into the run.",
    "--no-autoresume": "A run always goes on in another job. `dispatch_job stop` ends it.",
    "--nodes": "Set trainer.nodes=N, and rollout.nodes=M for nodes that only generate.",
}


def with_slurm_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the flags, which reach it at the end of its `overrides`.

    Typer reads options from a function's signature, so the wrapper gets a parameter for each flag.
    """
    original = inspect.signature(command)
    options: dict[str, tuple[Any, Any]] = {
        flag.key: (str, typer.Option(*flag.names.split(), metavar=flag.metavar, help=flag.key))
        for flag in _FLAGS
    } | {
        "exclusive": (bool, typer.Option("--exclusive", help="cluster.exclusive")),
        "directives": (
            list[str],
            typer.Option("--extra-sbatch-args", metavar="FLAGS", help="cluster.sbatch"),
        ),
        "mounts": (
            str,
            typer.Option("--mount-dirs", metavar="A:B,...", help="cluster.container.mounts"),
        ),
        "hours": (float, typer.Option("--duration", hidden=True)),
        "signal": (int, typer.Option("--pre-timeout-signal", hidden=True)),
        "copycode": (bool, typer.Option("--copycode", hidden=True)),  # the code is always copied
    }
    for name in _REFUSED:
        if name[2:] not in original.parameters:
            kind = bool if name.startswith("--no-") else str
            options[name] = (kind, typer.Option(name, hidden=True))

    @functools.wraps(command)
    def wrapped(**arguments: Any) -> None:
        given = {key: arguments.pop(f"flag{index}") for index, key in enumerate(options)}
        flags = _overrides({key: value for key, value in given.items() if value is not None})
        command(**arguments | {"overrides": [*(arguments["overrides"] or []), *flags]})

    keyword = inspect.Parameter.KEYWORD_ONLY
    added = [
        inspect.Parameter(
            f"flag{i}", keyword, default=None, annotation=Annotated[kind | None, info]
        )
        for i, (kind, info) in enumerate(options.values())
    ]
    signature = original.replace(parameters=[*original.parameters.values(), *added])
    wrapped.__signature__ = signature  # type: ignore[attr-defined]
    wrapped.__annotations__ = {name: p.annotation for name, p in signature.parameters.items()}
    return wrapped


def _overrides(given: dict[str, Any]) -> list[str]:
    """Turn the flags that were given into `key=value` overrides."""
    for name in given.keys() & _REFUSED.keys():
        raise BadInput(f"{name} has no meaning here. {_REFUSED[name]}")
    values = {"cluster.time": f"{given['hours']:f}h"} if "hours" in given else {}
    values |= {flag.key: given[flag.key] for flag in _FLAGS if flag.key in given}
    kind, colon, count = values.get("cluster.gpus_per_node", "").rpartition(":")
    if colon:
        values |= {"cluster.gpu_type": kind, "cluster.gpus_per_node": count}
    if "exclusive" in given:
        values["cluster.exclusive"] = "true"
    if "signal" in given:
        values["cluster.sbatch.signal"] = f"B:USR1@{given['signal']}"
    values |= _directives(given.get("directives", []))
    overrides = [f"{key}={escape(value)}" for key, value in values.items()]
    if "mounts" in given:
        mounts = escape([*filter(None, given["mounts"].split(","))])
        overrides.append(f"cluster.container.mounts={json.dumps(mounts, ensure_ascii=False)}")
    return overrides


def _directives(texts: list[str]) -> dict[str, str]:
    """Turn `--name=value`, `--name value` and `--name` into keys under `cluster.sbatch`."""
    try:
        words = [word for text in texts for word in shlex.split(text)]
    except ValueError as error:
        raise BadInput(f"--extra-sbatch-args: {error}") from None
    values, open_key = {}, None  # the key of a `--name` whose value may be the next word
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            values[key := f"cluster.sbatch.{name}"] = value if equals else "true"
            open_key = None if equals else key
        elif open_key and not word.startswith("-"):
            values[open_key], open_key = word, None
        else:
            raise BadInput(f"--extra-sbatch-args takes long options, as in --nice=5, not {word!r}")
    return values

"""`dashboard`: runs in an MLflow server of our own, or pushed to MLflow, W&B or TensorBoard."""

import getpass
import os
import signal
import socket
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..api import dashboard as api
from ..config.errors import BadInput
from ..protocol.run.directory import Run, distinct
from ..tracking.mirrors.destinations import SYNC_SECONDS
from ..tracking.mlflow.sync import Mirror, chart_link

if TYPE_CHECKING:
    from ..tracking.mlflow.dashboard import Server


def dashboard(
    run_dirs: Annotated[list[Path], typer.Argument(metavar="RUN...")],
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Default: 5000, or any that is free.")
    ] = None,
    push: Annotated[
        bool, typer.Option("--push", help="Serve nothing: update the runs' copies, once.")
    ] = False,
    to: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TOOL",
            help="Push to mlflow, wandb or tensorboard. Default: those in the run's config.",
        ),
    ] = None,
) -> None:
    """Compare runs in MLflow's UI, served on loopback behind a token, until Ctrl-C."""
    runs = distinct(map(Run.open, run_dirs))
    if push and port is not None:
        raise BadInput("--push starts no server, so it takes no --port")
    if to and not push:
        raise BadInput("--to needs --push")
    if push:
        for run, link in api.push(runs, to or ()):
            print(f"{run.root} is up to date: {link}")
    else:
        _serve(runs, port)


def _serve(runs: list[Run], port: int | None) -> None:
    """Keep a private server up to date until a signal comes. Its store is deleted then."""
    from ..tracking.mlflow.dashboard import keep_to_loopback, mlflow_server

    keep_to_loopback()
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        while True:
            with (
                tempfile.TemporaryDirectory(prefix="slurmrl-") as store,
                mlflow_server(Path(store), port) as server,
            ):
                _keep_synced(runs, server)
            print("warning: MLflow's store is lost. Building it again.", file=sys.stderr)
            port = server.port


def _keep_synced(runs: list[Run], server: "Server") -> None:
    """Return only if the server's store is lost or damaged."""
    mirrors = {run: Mirror(run, server.uri, _label(run, runs), is_own=True) for run in runs}
    link, is_first, reported = None, True, list[str]()
    while True:
        server.check()
        problems = api.sync(mirrors)
        new = [problem for problem in problems if problem not in reported]
        if new and not is_first and not server.has_sound_store():
            return
        for problem in new:
            print(f"warning: {problem}", file=sys.stderr)
        if is_first:
            print(f"MLflow is at {server.page}\nFrom your own machine: {_tunnel(server.port)}")
        # The link changes with the first checkpoint, and with a rewind.
        if (newest := chart_link(server.page, list(mirrors.values()))) not in (link, None):
            print(f"Rewards: {newest}")
        sys.stdout.flush()
        link, is_first, reported = newest or link, False, problems
        time.sleep(SYNC_SECONDS)


def _label(run: Run, runs: list[Run]) -> str | None:
    """Runs of one config share its name, so their folders tell them apart."""
    if len(runs) == 1:
        return None
    return os.path.relpath(run.root, os.path.commonpath([other.root.parent for other in runs]))


def _tunnel(port: int) -> str:
    """The command by which a laptop reaches the port on this login node."""
    host, full = socket.gethostname(), socket.getfqdn()
    host = full if full.startswith(f"{host}.") else host
    return f"ssh -N -L {port}:127.0.0.1:{port} {getpass.getuser()}@{host}"

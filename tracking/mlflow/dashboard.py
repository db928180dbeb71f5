"""MLflow's UI on loopback, behind a token, over a store on this machine's own disk."""

import os
import secrets
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ...config.errors import BadInput, Fatal
from ...config.secrets import looks_secret
from ...runtime.children import on_parent_death
from . import token_guard

_USUAL_PORT = 5000
_START_SECONDS = 180


@dataclass(frozen=True)
class Server:
    """A running MLflow server that answers only to its token."""

    port: int
    token: str
    process: subprocess.Popen[bytes]
    log: Path

    @property
    def page(self) -> str:
        """The address for a browser."""
        return f"http://127.0.0.1:{self.port}/?token={self.token}"

    @property
    def uri(self) -> str:
        """The address for MLflow's client. Its login beats any that the user has set elsewhere."""
        return f"http://slurmrl:{self.token}@127.0.0.1:{self.port}"

    def check(self) -> None:
        """Raise if the server has ended, since another user may then have taken its port."""
        if self.process.poll() is not None:
            raise Fatal(f"MLflow's server has ended:\n{self.log.read_text()[-2000:]}")

    def has_sound_store(self) -> bool:
        """False if the database is gone or damaged, as after a cleaner of /tmp has come by."""
        address = f"{self.log.with_name('mlflow.db').as_uri()}?mode=ro"
        try:
            with closing(sqlite3.connect(address, timeout=60, uri=True)) as store:
                store.execute("SELECT 1 FROM runs")
                return store.execute("PRAGMA quick_check").fetchone() == ("ok",)
        except sqlite3.Error:
            return False


def keep_to_loopback() -> None:
    """Keep the site's proxy and the user's MLflow settings from applying to our own server."""
    os.environ.update(no_proxy="*", NETRC=os.devnull)
    for name, value in list(os.environ.items()):
        # Secrets stay, so that they are still known and hidden.
        if name.startswith("MLFLOW_") and not looks_secret(name, value):
            del os.environ[name]


@contextmanager
def mlflow_server(store: Path, port: int | None) -> Iterator[Server]:
    """Run a server for the block. `store` is an empty folder that only this user can enter."""
    port, token, log_path = _free_port(port), secrets.token_hex(24), store / "server.log"
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--host", "127.0.0.1"]
    command += ["--port", str(port), "--workers", "1", "--backend-store-uri", "sqlite:///mlflow.db"]
    # Not uvicorn, under which MLflow adds an assistant that runs shell commands.
    command += ["--gunicorn-opts", f"--threads 4 --config python:{token_guard.__name__}"]
    quiet = {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_ENABLE_AI_GATEWAY": "false",
    }
    with log_path.open("wb") as log:
        process = subprocess.Popen(
            command,
            cwd=store,
            # Every user can read a process's arguments, but not its environment.
            env=os.environ | quiet | {token_guard.TOKEN_VARIABLE: token},
            stdout=log,
            stderr=log,
            process_group=0,
            preexec_fn=lambda: on_parent_death(signal.SIGTERM),
        )
    try:
        server, deadline = Server(port, token, process, log_path), time.monotonic() + _START_SECONDS
        # An answer on the port would prove nothing: another user may have taken it meanwhile.
        while not (store / token_guard.READY).exists():
            server.check()
            if time.monotonic() > deadline:
                raise Fatal(f"MLflow's server did not start:\n{log_path.read_text()[-2000:]}")
            time.sleep(0.3)
        yield server
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _free_port(wanted: int | None) -> int:
    for port in (_USUAL_PORT, 0) if wanted is None else (wanted,):
        with socket.socket() as probe, suppress(OSError):
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(("127.0.0.1", port))
            return int(probe.getsockname()[1])
    raise BadInput(f"--port {wanted} is taken")

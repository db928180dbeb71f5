"""Starting child processes, and making sure that none outlives its parent."""

import ctypes
import logging
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from subprocess import DEVNULL, PIPE
from typing import Any

import psutil

from ..config.schema import Config
from ..protocol.clock import awake_time, wait_until
from .terminal import guard_output

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_OPEN_FILES = 1 << 17
_PARENT = "SLURMRL_PARENT"


def start_child(
    command: list[str], environment: Mapping[str, str] = os.environ, **options: Any
) -> subprocess.Popen[bytes]:
    """Start a process that calls `on_parent_death`, and let it notice if that comes too late."""
    return subprocess.Popen(command, env={**environment, _PARENT: str(os.getpid())}, **options)


def become_child(runs_user_code: bool = False) -> None:
    """Die with the parent, and leave signals to it, since Slurm sends TERM to every process."""
    # An ignored signal would stay so in the user's subprocesses, which they could not terminate.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, (lambda *_: None) if runs_user_code else signal.SIG_IGN)
    if runs_user_code:
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
        guard_output()  # on the login node, it prints to the user's terminal
    on_parent_death(signal.SIGKILL)
    start_logging()


def allow_many_files() -> None:
    """Raise the limit on open files, for this process and its children.

    Slurm passes on the login shell's limit, often 1,024, and each Gloo group costs a rank an open
    file for each of its peers.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))


def start_logging() -> None:
    """Send slurmrl's log to standard error, whatever libraries do to the root logger."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    logger = logging.getLogger("slurmrl")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)


def on_parent_death(send: signal.Signals) -> None:
    """Have the kernel send this process a signal when the thread that started it ends."""
    _prctl(_PR_SET_PDEATHSIG, send)
    if os.environ.pop(_PARENT, None) not in (None, str(os.getppid())):  # it has ended already
        signal.raise_signal(send)


def adopt_orphans() -> None:
    """Make descendants whose parents die our children, so that we can still find them."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def kill_descendants(pid: int) -> list[psutil.Process]:
    """Send KILL to all descendants of a process, and return them without waiting."""
    descendants = []
    with suppress(psutil.NoSuchProcess):
        descendants = psutil.Process(pid).children(recursive=True)
    for descendant in descendants:
        with suppress(psutil.Error):
            descendant.kill()
    return descendants


def output_of(*command: str, timeout: float = 600) -> str:
    """Return what a command prints, or an empty string if it is missing or hangs."""
    with (
        suppress(OSError, subprocess.TimeoutExpired),
        subprocess.Popen(command, stdout=PIPE, stderr=DEVNULL, text=True) as process,
    ):
        try:
            return wait_until(awake_time() + timeout, lambda s: process.communicate(timeout=s))[0]
        finally:
            process.kill()
    return ""


def python_command(module: str, *arguments: object) -> list[str]:
    """Return the command that runs one of slurmrl's modules, such as `rewards.server`."""
    # -P keeps the working directory, with the user's own modules, off the import path.
    return [sys.executable, "-P", "-m", f"slurmrl.{module}", *map(str, arguments)]


def user_environment(config: Config) -> dict[str, str]:
    """The environment variables of a child that runs the user's code."""
    env = {**os.environ, **config.cluster.env, "PYTHONUNBUFFERED": "1"}
    if (path := os.environ.get("PYTHONPATH")) and path.endswith(env["PYTHONPATH"]):
        env["PYTHONPATH"] = path  # a job has put the frozen slurmrl in front
    return env


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, int(value), 0, 0, 0)

"""Starts, checks and stops one of an agent's processes: a rank, worker, teacher or scorer."""

import os
import re
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ...config.schema import Cluster
from ...protocol.clock import awake_time
from ...protocol.exchange.mailbox import Assignment, Mailbox, Status
from ...protocol.files import retried
from ...protocol.run.attempt import Failure
from ...runtime.children import kill_descendants, python_command, start_child

# These are the messages of torch, CUDA, ROCm, NCCL, cuBLAS, and vLLM as it starts.
_OUT_OF_MEMORY = re.compile(
    r"^.*(OutOfMemoryError|(CUDA|HIP|Cuda).{0,40}out of memory|_STATUS_ALLOC_FAILED"
    r"|Free memory on device .* is less than).*",
    re.MULTILINE,
)


class Child:
    """A process that reports through a mailbox. It can be started again after `stop`."""

    def __init__(self, module: str, name: str, scratch: Path, cluster: Cluster) -> None:
        self.name, self._label = name, f"{name} on {os.uname().nodename}"
        self.mailbox = Mailbox(scratch, name)
        self.status = self.mailbox.status()  # what an agent that was killed has left
        self._module, self._cluster = module, cluster
        self._process: subprocess.Popen[bytes] | None = None
        self._log, self._log_start = Path(), 0
        self._last_progress = 0.0

    @property
    def is_started(self) -> bool:
        return self._process is not None

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @property
    def is_stalled(self) -> bool:
        """Whether others should take over its work, although it does not count as hung yet."""
        idle = awake_time() - self._last_progress
        return not self.status.is_loading and idle > self._cluster.node_timeout_seconds

    def start(self, assignment: Assignment, environment: dict[str, str], logs: Path) -> None:
        self.mailbox.assign(assignment)
        self.status, self._last_progress = Status(), awake_time()
        self._log = logs / f"{self.name}.log"
        with retried(self._log.open, "ab") as log:
            self._log_start = log.tell()
            self._process = start_child(
                python_command(self._module, self.mailbox.assignment_path),
                environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def check(self) -> Failure | None:
        """Refresh `status`, and return why the process has failed or hung, if it has."""
        failure = self._failure()
        if failure is None or failure.kind in ("fatal", "memory", "room"):
            return failure
        # An engine's subprocesses say only in the log that they ran out of memory.
        text = f"{failure.message}\n{tail(self._log, 400, self._log_start, 1 << 16)}"
        if found := _OUT_OF_MEMORY.search(text):
            message = f"{self._label} ran out of GPU memory:\n{found[0]}"
            return replace(failure, message=message, kind="memory")
        return failure

    def _failure(self) -> Failure | None:
        if self._process is None:
            return None
        code, status = self._process.poll(), self.mailbox.status()
        if status != self.status:
            self.status, self._last_progress = status, awake_time()
        label = self._label
        if status.failure:
            failure = Failure(**status.failure)
            return replace(failure, message=f"{label} failed:\n{failure.message}")
        if code is not None and code < 0:
            return Failure(f"{label} {describe_exit(code)}", "killed")
        if code:
            return Failure(f"{label} {describe_exit(code)}:\n{tail(self._log)}")
        cluster = self._cluster
        limit = cluster.start_timeout_seconds if status.is_loading else cluster.hang_timeout_seconds
        if code is None and awake_time() - self._last_progress > limit:
            return Failure(f"{label} hung for {limit:g} s. Its stacks are in {self._log}", "killed")
        return None

    def send_signal(self, number: signal.Signals) -> None:
        if self._process:
            self._process.send_signal(number)

    def stop(self) -> None:
        """Kill the process and all of its descendants."""
        if process := self._process:
            if self.status.failure:  # let it finish writing its traceback
                with suppress(subprocess.TimeoutExpired):
                    process.wait(2)
            if process.poll() is None:
                kill_descendants(process.pid)
                process.kill()
            with suppress(subprocess.TimeoutExpired):  # stuck in a driver; nothing more to do
                process.wait(30)
            self._process, self.status = None, self.mailbox.status()


def stop_all(children: list[Child], with_stacks: bool = False) -> None:
    """Stop the children. `with_stacks` first lets those that still run log where they are."""
    running = [child for child in children if child.is_running and not child.status.failure]
    if with_stacks and running:
        # A suspended process must be running again first. Otherwise any of its threads may take
        # the signal, and crash as it reads the main thread's changing stack.
        for number, seconds in ((signal.SIGCONT, 0.1), (signal.SIGUSR2, 0.3)):
            for child in running:
                child.send_signal(number)
            time.sleep(seconds)
    for child in children:
        child.stop()


def describe_exit(code: int) -> str:
    """Return how a process ended, as the rest of a sentence that begins with its name."""
    if code >= 0:
        return f"exited with status {code}"
    hint = ", perhaps for lack of memory" if code == -signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-code).name}{hint}"


def tail(log: Path, lines: int = 15, start: int = 0, most_bytes: int = 8000) -> str:
    """Return the last lines of a log, leaving out what comes before the offset `start`."""
    with log.open("rb") as file:
        file.seek(max(start, file.seek(0, 2) - most_bytes))
        return "\n".join(file.read().decode(errors="replace").splitlines()[-lines:])

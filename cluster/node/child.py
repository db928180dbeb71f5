"""A rank or a worker, seen from its agent."""

import os
import re
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from ...config.schema import Cluster
from ...protocol.exchange.mailbox import Assignment, Mailbox, Status
from ...protocol.run.attempt import Failure
from ...runtime.children import kill_descendants, python_command

# How torch, CUDA, ROCm, NCCL, cuBLAS and a starting vLLM say it.
_OUT_OF_MEMORY = re.compile(
    r"^.*(OutOfMemoryError|(CUDA|HIP|Cuda).{0,40}out of memory|_STATUS_ALLOC_FAILED"
    r"|Free memory on device .* is less than).*",
    re.MULTILINE,
)


class Child:
    def __init__(self, module: str, name: str, scratch: Path, cluster: Cluster) -> None:
        self.name = name
        self.mailbox = Mailbox(scratch, name)
        self.status = self.mailbox.status()  # what an agent that was killed has left
        self._module, self._cluster = module, cluster
        self._process: subprocess.Popen[bytes] | None = None
        self._log, self._log_start = Path(), 0
        self._moved = 0.0

    @property
    def is_started(self) -> bool:
        return self._process is not None

    @property
    def is_stalled(self) -> bool:
        """Too soon to call it hung, but others had better take over its work."""
        still = time.monotonic() - self._moved
        return not self.status.is_loading and still > self._cluster.node_timeout_seconds

    def start(self, assignment: Assignment, environment: dict[str, str], logs: Path) -> None:
        self.mailbox.assign(assignment)
        self.status, self._moved, self._log = Status(), time.monotonic(), logs / f"{self.name}.log"
        with self._log.open("ab") as log:
            self._log_start = log.tell()
            self._process = subprocess.Popen(
                python_command(self._module, self.mailbox.assignment_path),
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def check(self) -> Failure | None:
        """The log is read too, because vLLM's own children say only there that they ran out."""
        failure = self._failure()
        if failure is None or failure.kind in ("fatal", "memory", "room"):
            return failure
        text = f"{failure.message}\n{tail(self._log, 400, self._log_start, 1 << 16)}"
        if found := _OUT_OF_MEMORY.search(text):
            return Failure(
                f"{self._who} ran out of GPU memory:\n{found[0]}", "memory", failure.step
            )
        return failure

    @property
    def _who(self) -> str:
        return f"{self.name} on {os.uname().nodename}"

    def _failure(self) -> Failure | None:
        if self._process is None:
            return None
        code, status = self._process.poll(), self.mailbox.status()
        if status != self.status:
            self.status, self._moved = status, time.monotonic()
        who = self._who
        if status.failure:
            failure = Failure(**status.failure)
            text = f"{who} failed:\n{failure.message}"
            return Failure(text, failure.kind, failure.step)
        if code is not None and code < 0:
            hint = ", perhaps for lack of memory" if code == -signal.SIGKILL else ""
            return Failure(f"{who} was killed by {signal.Signals(-code).name}{hint}", "killed")
        if code:
            return Failure(f"{who} exited with status {code}:\n{tail(self._log)}")
        cluster = self._cluster
        limit = cluster.start_timeout_seconds if status.is_loading else cluster.hang_timeout_seconds
        if code is None and time.monotonic() - self._moved > limit:
            return Failure(f"{who} hung for {limit:g} s. Its stacks are in {self._log}", "killed")
        return None

    def dump_stacks(self) -> bool:
        if self._process is None or self._process.poll() is not None or self.status.failure:
            return False
        self._process.send_signal(signal.SIGUSR2)
        self._process.send_signal(signal.SIGCONT)
        return True

    def stop(self) -> None:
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
    if with_stacks and sum(child.dump_stacks() for child in children):
        time.sleep(0.3)
    for child in children:
        child.stop()


def tail(log: Path, lines: int = 15, start: int = 0, most_bytes: int = 8000) -> str:
    with log.open("rb") as file:
        file.seek(max(start, file.seek(0, 2) - most_bytes))
        return "\n".join(file.read().decode(errors="replace").splitlines()[-lines:])

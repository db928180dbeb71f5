"""Slurm's commands."""

import os
import re
import subprocess
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from ..config.errors import BadInput

_VARIABLES = {"time": "timelimit", "mem": "mem_per_node"}
_WAITING = {"PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD"}
_ENDED_WELL = {"COMPLETED", "CANCELLED", "PREEMPTED", "REVOKED"}
_ENDED_BADLY = {"FAILED", "TIMEOUT", "NODE_FAIL", "BOOT_FAIL", "DEADLINE", "OUT_OF_MEMORY"}


@dataclass(frozen=True)
class Job:
    state: str
    reason: str = ""

    @property
    def is_waiting(self) -> bool:
        return self.state in _WAITING

    @property
    def has_failed(self) -> bool:
        return self.state in _ENDED_BADLY

    @property
    def is_alive(self) -> bool:
        """Every other state, such as SUSPENDED or COMPLETING, can still lead to more work."""
        return self.state not in {*_ENDED_WELL, *_ENDED_BADLY, "FORGOTTEN"}


def submit(script: Path) -> str:
    # sbatch would let a variable in the user's profile beat what their config says.
    named = re.findall(r"^#SBATCH --([a-z-]+)", script.read_text("utf-8"), re.MULTILINE)
    beaten = {f"SBATCH_{_VARIABLES.get(name, name).upper().replace('-', '_')}" for name in named}
    try:
        result = _call("sbatch", "--parsable", str(script), without=beaten)
    except FileNotFoundError:
        raise BadInput("cluster.backend is slurm, but there is no sbatch here") from None
    if result.returncode:
        raise BadInput(f"Slurm refused the job:\n{result.stderr.strip()}")
    return result.stdout.split()[-1].partition(";")[0]


def query(job_id: str) -> Job | None:
    """None means unknown, which is not the same as dead."""
    try:
        result = _call("squeue", "-h", "-t", "all", "-j", job_id, "-o", "%T %r", timeout=30)
    except (FileNotFoundError, subprocess.TimeoutExpired):
        return None
    if result.returncode and "Invalid job id" not in result.stderr:
        return None
    state, _, reason = result.stdout.strip().partition(" ")
    return Job(state or "FORGOTTEN", "" if reason == "None" else reason)


def cancel(job_id: str) -> None:
    _call("scancel", job_id)


def _call(
    *command: str, timeout: float | None = None, without: Collection[str] = ()
) -> subprocess.CompletedProcess[str]:
    # A surrounding job's variables would leak into the new one, and squeue's would filter.
    environment = {
        name: value
        for name, value in os.environ.items()
        if name == "SLURM_CONF" or not name.startswith(("SLURM_", "SRUN_", "SQUEUE_", "SCANCEL_"))
        if name not in without
    }
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout)

"""Slurm's commands."""

import os
import re
import subprocess
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from ....config.durations import parse_duration
from ....config.errors import BadInput

_VARIABLES = {"time": "timelimit", "mem": "mem_per_node", "array": "array_inx"}
_WAITING = {"PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD"}
_ENDED_WELL = {"COMPLETED", "CANCELLED", "PREEMPTED", "REVOKED"}
_ENDED_BADLY = {"FAILED", "TIMEOUT", "NODE_FAIL", "BOOT_FAIL", "DEADLINE", "OUT_OF_MEMORY"}
_FINDS_CONTROLLER = ("SLURM_CONF", "SLURM_CONF_SERVER")  # the second where Slurm is configless
_OF_A_JOB = ("SLURM_", "SRUN_", "SQUEUE_", "SCANCEL_")
_NO_ANSWER = "Unable to contact slurm controller|Socket timed out|configuration source"
_FIELDS = "JobID:40,State:40,StartTime:40,TimeLeft:40,RestartCnt:40,Reason:400"


class NoAnswer(BadInput):
    """Slurm has said nothing of the job itself."""


@dataclass(frozen=True)
class Job:
    state: str
    reason: str = ""
    start: float | None = None
    """In Unix time. While it waits, this is Slurm's estimate."""
    seconds_left: int | None = None
    restarts: int | None = None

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
    return _sbatch("--parsable", script).stdout.split()[-1].partition(";")[0]


def try_out(script: Path) -> str:
    """What Slurm says of when the job would start. Nothing is queued."""
    try:
        return _sbatch("--test-only", script, timeout=30).stderr
    except subprocess.TimeoutExpired:
        raise NoAnswer("Slurm did not answer within 30 s") from None


def _sbatch(
    flag: str, script: Path, timeout: float | None = None
) -> subprocess.CompletedProcess[str]:
    named = re.findall(r"^#SBATCH --([a-z-]+)", script.read_text("utf-8"), re.MULTILINE)
    try:
        result = _call("sbatch", flag, str(script), timeout=timeout, directives=named)
    except FileNotFoundError:
        raise NoAnswer("cluster.backend is slurm, but there is no sbatch here") from None
    if result.returncode and re.search(_NO_ANSWER, result.stderr):
        raise NoAnswer(f"Slurm does not answer: {result.stderr.strip().splitlines()[-1]}")
    if result.returncode:
        raise BadInput(f"Slurm refused the job:\n{result.stderr.strip()}")
    return result


def query(job_id: str) -> Job | None:
    """None means unknown, which is not the same as dead."""
    jobs = _squeue(job_id)
    return None if jobs is None else next(iter(jobs.values()), Job("FORGOTTEN"))


def query_all(job_ids: Collection[str]) -> dict[str, Job | None]:
    """With a single call."""
    jobs = _squeue(",".join(job_ids)) if job_ids else {}
    return {job: None if jobs is None else jobs.get(job, Job("FORGOTTEN")) for job in job_ids}


def accounts(job_ids: Collection[str]) -> dict[str, Job]:
    """How jobs ended, by sacct. Empty where the site keeps no accounts, or they are down."""
    if not job_ids:
        return {}
    try:
        result = _call("sacct", "-nPX", "-j", ",".join(job_ids), "-o", "JobIDRaw,State", timeout=5)
    except (OSError, subprocess.TimeoutExpired):
        return {}
    rows = re.findall(r"^(\d+)\|([A-Z_]+)", result.stdout, re.MULTILINE)
    # The accounts can lag, and still call a job running that squeue has forgotten.
    return {job: Job(state) for job, state in dict(rows).items() if not Job(state).is_alive}


def _squeue(job_ids: str) -> dict[str, Job] | None:
    try:
        result = _call("squeue", "-h", "-t", "all", "-j", job_ids, "-O", _FIELDS, timeout=30)
    except (FileNotFoundError, subprocess.TimeoutExpired):
        return None
    if result.returncode and "Invalid job id" not in result.stderr:
        return None
    rows = [line.split() for line in result.stdout.splitlines() if line.strip()]
    if any(len(row) < 5 for row in rows):
        return None
    return {job: _parse_job(*fields) for job, *fields in rows}


def _parse_job(state: str, start: str, left: str, restarts: str, *reason: str) -> Job:
    starts_at = seconds_left = None
    with suppress(ValueError):  # N/A
        starts_at = datetime.fromisoformat(start).timestamp()
    with suppress(ValueError):  # NOT_SET, or INVALID once it is overdue
        seconds_left = 0 if left == "0:00" else parse_duration(left)
    text = "" if reason == ("None",) else " ".join(reason)
    return Job(state, text, starts_at, seconds_left, int(restarts) if restarts.isdigit() else None)


def cancel(job_id: str) -> None:
    _call("scancel", job_id)


def ask(*command: str) -> str:
    """Empty if there is no answer."""
    try:
        result = _call(*command, timeout=30)
    except (FileNotFoundError, subprocess.TimeoutExpired):
        return ""
    return "" if result.returncode else result.stdout


def environment(directives: Collection[str] = ()) -> dict[str, str]:
    """Ours, less what would mislead Slurm: a surrounding job's variables would leak into a new
    one, squeue's would filter, and sbatch's would beat the script's `directives`."""
    beaten = {f"SBATCH_{_VARIABLES.get(n, n).upper().replace('-', '_')}" for n in directives}
    return {
        name: value
        for name, value in os.environ.items()
        if name in _FINDS_CONTROLLER or not name.startswith(_OF_A_JOB)
        if name not in beaten
    }


def _call(
    *command: str, timeout: float | None = None, directives: Collection[str] = ()
) -> subprocess.CompletedProcess[str]:
    scrubbed = environment(directives)
    return subprocess.run(command, env=scrubbed, capture_output=True, text=True, timeout=timeout)

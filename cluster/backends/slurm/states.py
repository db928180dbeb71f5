"""Finds out how Slurm's jobs stand, and translates Slurm's states into a `JobStatus`."""

import os
import re
import subprocess
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from ....config.durations import parse_duration
from ....protocol.run.submission import JobRef, Submission
from ...node.child import tail
from ..base import SUSPENDED, JobStatus, State
from . import commands

_WAITING = {"PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD"}
# For each state in which a job has ended, the neutral state and the cause in words.
_ENDED: dict[str, tuple[State, str]] = {
    "COMPLETED": ("completed", "ended without a result"),
    "CANCELLED": ("stopped", "was cancelled"),
    "PREEMPTED": ("stopped", "was preempted, and not requeued"),
    "REVOKED": ("stopped", "ended without a result"),
    "FAILED": ("failed", "ended without a result"),
    "TIMEOUT": ("failed", "reached its time limit, and was not requeued"),
    "OUT_OF_MEMORY": ("failed", "ran out of host memory: raise cluster.memory_gb_per_gpu"),
    "NODE_FAIL": ("failed", "lost a node, and was not requeued"),
    "BOOT_FAIL": ("failed", "got a node that did not boot"),
    "DEADLINE": ("failed", "could not finish before its deadline"),
}
_FORGOTTEN = "the job was cancelled or killed, and Slurm no longer lists it"
# JobArrayID is the plain id, or JOB_TASK for a task of an array.
_FIELDS = "JobArrayID:40,State:40,StartTime:40,TimeLeft:40,RestartCnt:40,Reason:400"
# A site's wrapper or the user's directives may change one of these, but hardly all.
_PATHS = "WorkDir:4096,Command:4096,StdOut:4096"


def query(jobs: Collection[JobRef], cluster: str | None) -> dict[JobRef, JobStatus]:
    """Ask squeue about a cluster's jobs at once, and then sacct about those it has forgotten."""
    job_ids = {job: job.job_id for job in jobs if job.job_id}
    options = ("--array", "-t", "all", "-j", ",".join(set(job_ids.values())))
    rows = _ask_squeue(cluster, _FIELDS, *options)
    if rows is None or any(len(fields) < 5 for fields, _ in rows):
        unknown = JobStatus("running", True, reason="cannot ask squeue", is_known=False)
        return {job: replace(unknown, job_id=job_id) for job, job_id in job_ids.items()}
    listed = {fields[0]: (_parse_row(*fields), paths) for fields, paths in rows}
    missing = set(job_ids.values()) - listed.keys()
    ended, found = _ask_sacct(cluster, missing) if missing else {}, {}
    for job, job_id in job_ids.items():
        status, paths = listed.get(job_id) or (ended.get(job_id), "")
        if paths and not _lead_into(paths, job.folder):  # Slurm has given the id to another job
            status = None
        found[job] = status or JobStatus("stopped", False, job_id, _FORGOTTEN)
    return found


def find(folder: str, clusters: str | None) -> tuple[str, str | None] | None:
    """Return the id and the cluster of the user's live job whose script is in `folder`."""
    if (rows := _ask_squeue(clusters, "JobID:40,Cluster:200", "-u", str(os.getuid()))) is None:
        raise commands.NoAnswer("cannot ask squeue")
    for fields, paths in reversed(rows):
        if folder and re.search(rf"{re.escape(folder)}/(job\.sbatch|slurm-)", paths):
            return fields[0], fields[1] if clusters else None
    return None


def _lead_into(paths: str, folder: str) -> bool:
    """Return whether one of a job's paths is in the folder, in any way that Slurm spells it."""
    spellings = folder, folder.replace("%", "%%"), os.path.realpath(folder)
    return any(f"{spelling}/" in paths for spelling in spellings)


def translate(job_id: str, state: str) -> JobStatus:
    """Return the neutral status for one of Slurm's states."""
    if state in _ENDED:
        neutral, cause = _ENDED[state]
        return JobStatus(neutral, False, job_id, f"the job {cause} ({state})")
    # Every other state, such as SUSPENDED or COMPLETING, can still lead to more work.
    reason = SUSPENDED if state in ("SUSPENDED", "STOPPED") else None
    return JobStatus("pending" if state in _WAITING else "running", True, job_id, reason)


def explain_end(submission: Submission, status: JobStatus) -> JobStatus:
    """Read the job's log for its state if Slurm has forgotten it, and for a failure's cause."""
    assert status.job_id
    logs = [log for log in submission.job_logs() if log.stem.endswith(f"-{status.job_id}")]
    if status.reason == _FORGOTTEN:
        status = translate(status.job_id, _state_by_log(submission, status.job_id, logs))
    if status.state != "failed":
        return status
    end = "".join(f" The end of {log}:\n{tail(log)}" for log in logs)
    return replace(status, reason=None, error=f"{status.reason}.{end}")


def _ask_squeue(
    cluster: str | None, fields: str, *options: str
) -> list[tuple[list[str], str]] | None:
    """Return the words of each job's fields, and its paths. It is None if squeue fails."""
    options = ("-h", *commands.on_cluster(cluster), *options, "-O", f"{fields},{_PATHS}")
    try:
        result = commands.call("squeue", *options, timeout=30)
    except (FileNotFoundError, subprocess.TimeoutExpired):
        return None
    if result.returncode and "Invalid job id" not in result.stderr:
        return None
    lines = [line for line in result.stdout.split("\n") if line.strip()]
    rows = (line.partition(" /") for line in lines if not line.startswith("CLUSTER:"))
    return [(words.split(), slash + paths) for words, slash, paths in rows]


def _parse_row(
    job_id: str, state: str, start: str, left: str, restarts: str, *reason: str
) -> JobStatus:
    if not (status := translate(job_id, state)).is_alive:
        return status
    starts_at = seconds_left = None
    with suppress(ValueError):  # N/A
        starts_at = datetime.fromisoformat(start).timestamp()
    with suppress(ValueError):  # NOT_SET, or INVALID once it is overdue
        seconds_left = 0 if left == "0:00" else parse_duration(left)
    return replace(
        status,
        reason=status.reason or (None if reason in ((), ("None",)) else " ".join(reason)),
        start=starts_at,
        seconds_left=seconds_left,
        launch=f"{job_id}-{restarts}" if restarts.isdigit() else None,  # as in the batch script
    )


def _ask_sacct(cluster: str | None, job_ids: Collection[str]) -> dict[str, JobStatus]:
    """Return how jobs ended. It is empty where the site keeps no accounts, or they are down."""
    options = ("-nPX", *commands.on_cluster(cluster), "-j", ",".join(job_ids), "-o", "JobID,State")
    table = commands.ask("sacct", *options, timeout=5)
    # An array's task that never started shows as JOB_[TASK].
    rows = dict(re.findall(r"^([\d_]+)\|([A-Z_]+)", re.sub(r"[][]", "", table), re.MULTILINE))
    found = {job_id: translate(job_id, state) for job_id, state in rows.items()}
    # The accounts can lag, and still call a job running that squeue has forgotten.
    return {job_id: status for job_id, status in found.items() if not status.is_alive}


def _state_by_log(submission: Submission, job_id: str, logs: list[Path]) -> str:
    """Return the job's last state, from the note that Slurm logs when it ends a job."""
    if not logs:  # it never left the queue, or the user has its log written elsewhere
        return "FAILED" if submission.marked("stillborn") else "CANCELLED"
    # What ended an earlier launch of the same job says nothing of the last.
    text = tail(logs[0], lines=200).rpartition(" begins from step ")[2]
    notes = re.findall(rf"\*\*\* JOB {job_id} ON \S+ CANCELLED AT \S+ (?:DUE TO (\w+))?", text)
    if not notes:
        return "OUT_OF_MEMORY" if re.search("oom.kill", text) else "FAILED"
    if notes[-1] == "JOB" and submission.marked("stillborn"):  # it requeued itself, and gave up
        return "FAILED"
    return {"TIME": "TIMEOUT", "NODE": "NODE_FAIL"}.get(notes[-1], "CANCELLED")

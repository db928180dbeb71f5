"""A submission is one `run` or `resume` command: its frozen config, its jobs and its ending.

A *launch* is one start of the agents. A requeue is a new launch of the same submission.
"""

import errno
import os
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import psutil

from ...config.load import dump_config, load_saved
from ...config.schema import Config
from .. import files
from .memory import MemoryPlan, Shortage

# Markers are empty files named `<marker>-<launch or job id>`. The batch script knows them too.
#   job        A job with this id was submitted.
#   cluster    Its jobs are on the Slurm cluster of this name, which may not be the default one.
#   began      The launch got as far as an attempt.
#   leave      The launch must save and end soon, because of the time limit or a preemption.
#   over       The first node's agent has ended the launch, so the other nodes should end too.
#   stillborn  The launch ended before any agent began.
#   waits      As `waits-parent`: the run is a stage, and this job starts after its parent's end.
#              With `waits-completion` too, it is of no use unless the parent completes.
#   queued     As `queued-locally`: other local runs come first, so it is pending until its launch.
Marker = Literal["job", "cluster", "began", "leave", "over", "stillborn", "waits", "queued"]
Place = Literal["here", "copied", "moved"]
FIRST_DATA = "data"


@dataclass(frozen=True)
class CommandProcess:
    """The process of a `dispatch_job` command. On the local back end, that process is the job."""

    host: str
    pid: int
    process_started: float


@dataclass(frozen=True)
class JobRef(CommandProcess):
    """Names a job by the id that its queue gave it, or else by the command that started it."""

    job_id: str | None
    cluster: str | None = None
    folder: str = ""
    """Where the job was told to work, which tells it from a later job that got the same id."""
    place: Place = "here"
    """How the folder that we read relates to `folder`. A copy has no job, and so no `job_id`."""


def place_of(record: Path, folder: str) -> Place:
    """Tell whether a job's record, which was written in `folder`, has been copied or moved."""
    if not folder or Path(folder) == record.parent:
        return "here"
    try:
        if files.retried(os.path.samefile, folder, record.parent):
            return "here"
        original = files.read_listed(Path(folder, record.name))
    except (FileNotFoundError, NotADirectoryError):
        return "moved"
    except PermissionError:
        # The path may lead here through its owner's private home. A copy belongs to its maker.
        return "copied" if files.retried(os.stat, record).st_uid == os.getuid() else "here"
    return "copied" if original == files.read_listed(record) else "moved"


def this_process(child: int | None = None) -> tuple[str, int, float]:
    """Return the fields of `CommandProcess` for this process, or for its child with that pid."""
    process = psutil.Process(child)
    return socket.gethostname(), process.pid, process.create_time()


@dataclass(frozen=True)
class Origin(CommandProcess):
    """Where the submission's command was typed."""

    cwd: str
    code: dict[str, str]
    """For each of the user's files, its frozen copy, relative to the run directory."""
    folder: str = ""
    """The submission's folder at that time. Format 1 lacks this field and the next."""
    token: str = ""
    """The batch script has it too, and does nothing if it finds another submission in `folder`."""
    data: str = FIRST_DATA
    """The folder with the prepared rows that it trains on, relative to the run directory."""
    facts: dict[str, Any] = field(default_factory=dict)
    """If the run began with other rows, the fields of `Facts` that describe these."""


@dataclass(frozen=True)
class Ending:
    """How a submission ended. Nothing is launched or requeued once this is written."""

    state: Literal["completed", "stopped", "failed"]
    error: str | None = None


class Submission:
    """The folder of a submission, or of one of its extra rollout nodes."""

    def __init__(self, folder: Path, number: int, requests: Path) -> None:
        self.folder = folder
        self.number = number
        self.config_path = folder / "config.yaml"
        self.script_path = folder / "job.sbatch"
        self.run_dir, self._requests = requests.parent, requests

    def freeze(self, config: Config, origin: Origin, script: str | None) -> None:
        """Write the submission. The origin comes last, since it marks the rest as complete."""
        files.create_folder(self.folder)
        files.write_atomic(self.config_path, dump_config(config).encode())
        if script is not None:
            files.write_atomic(self.script_path, script.encode())
        files.write_json(self.folder / "origin.json", origin)

    def draft(self) -> "Submission":
        """Create a hidden folder in which to write this submission, before `publish`."""
        folder = files.hidden_name(self.folder)
        for each in (folder.parent, folder):
            files.create_folder(each)
        return Submission(folder, self.number, self._requests)

    def publish(self, draft: "Submission") -> bool:
        """Move a frozen draft into place. Of all the commands that try, one gets True.

        No lock is needed, and none can be left behind: a rename never replaces a folder that has
        files in it.
        """
        try:
            files.rename(draft.folder, self.folder)
        except OSError as error:
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
                return False
            raise
        for beaten in self.folder.parent.glob(f".{int(self.folder.name) - 1}.*"):
            files.remove(beaten)  # the drafts of commands that were killed
        return True

    def withdraw(self) -> None:
        """Remove a submission that was not queued. Other commands see all of it or nothing."""
        hidden = files.hidden_name(self.folder)
        files.rename(self.folder, hidden)
        files.remove(hidden)
        if self.folder.parent.name != "extra":  # or they would stop the next of this number
            for request in ("stop", "abort"):
                files.remove(self._requests / f"{request}-{self.number}")

    def is_frozen(self) -> bool:
        return files.exists(self.folder / "origin.json")

    @cached_property
    def config(self) -> Config:
        return files.retried(load_saved, self.config_path)

    @cached_property
    def origin(self) -> Origin:
        return files.read_required(self.folder / "origin.json", Origin)

    def mark(self, marker: Marker, name: str) -> None:
        files.create_marker(self.folder / f"{marker}-{name}")

    def marked(self, marker: Marker) -> list[str]:
        """Return the launches, or the job ids, that have this marker."""
        names, prefix = files.list_names(self.folder), f"{marker}-"
        return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]

    def job_ids(self) -> list[str]:
        """Return the ids, oldest first. There are several where the site forbids requeue."""
        return sorted(self.marked("job"), key=lambda job: (len(job), job))

    def job_ref(self) -> JobRef:
        """Return the newest of the submission's jobs."""
        origin = self.origin
        place = place_of(self.folder / "origin.json", origin.folder)
        job_id = None if place == "copied" else next(reversed(self.job_ids()), None)
        cluster = next(iter(self.marked("cluster")), None) if job_id else None
        command = origin.host, origin.pid, origin.process_started
        return JobRef(*command, job_id, cluster, origin.folder, place)

    def record_job(self, job_id: str, cluster: str | None) -> None:
        if cluster:  # first, since the id means another job without it
            self.mark("cluster", cluster)
        self.mark("job", job_id)

    def record_keeper(self, keeper: CommandProcess) -> None:
        files.write_json(self.folder / "keeper.json", keeper, durable=False)

    def keeper(self) -> CommandProcess | None:
        """Return a local job's first keeper. It outlives the command while the trainer saves."""
        with suppress(files.Damaged):  # by a power cut, which the keeper did not survive
            return files.read_record(self.folder / "keeper.json", CommandProcess)
        return None

    def job_logs(self) -> list[Path]:
        names = files.list_names(self.folder)
        return [self.folder / name for name in names if name.endswith(".log")]

    def end(self, ending: Ending) -> None:
        files.write_json(self.folder / "end.json", ending)

    def ending(self) -> Ending | None:
        return files.read_record(self.folder / "end.json", Ending, polling=True)

    def record_memory_plan(self, plan: MemoryPlan) -> None:
        files.write_json(self.folder / "memory.json", plan)

    def memory_plan(self) -> MemoryPlan | None:
        """Return the login node's plan, if it knew the GPUs. Each attempt records another."""
        return files.read_record(self.folder / "memory.json", MemoryPlan.from_fields)

    def record_shortage(self, shortage: Shortage) -> None:
        files.create_folder(folder := self.folder / "shortages")
        name = f"{shortage.attempt}-{shortage.role}-{shortage.node}-{shortage.peak_bytes}.json"
        files.write_json(folder / name, shortage)

    def shortages(self) -> list[Shortage]:
        """Return the shortages, oldest first. Within an attempt, a later plan is a leaner one."""
        if "shortages" not in files.list_names(self.folder):
            return []
        folder = self.folder / "shortages"
        found = (files.read_record(folder / name, Shortage) for name in files.list_names(folder))
        return sorted(filter(None, found), key=lambda each: (each.attempt, -each.peak_bytes))

    def request_stop(self, now: bool) -> None:
        files.create_marker(self._requests / f"{'abort' if now else 'stop'}-{self.number}")

    def stop_request(self) -> Literal["abort", "stop"] | None:
        """Return what the user has asked for: `stop` saves first, and `abort` does not."""
        names = files.list_names(self._requests)
        if f"abort-{self.number}" in names:
            return "abort"
        return "stop" if f"stop-{self.number}" in names else None

    def extra(self, index: int) -> "Submission":
        """Return the job of one extra rollout node, which has a separate config and markers."""
        return Submission(self.folder / "extra" / str(index), self.number, self._requests)

    def job(self, extra: int | None) -> "Submission":
        """Return the job of the extra node with that number, or for None this main job."""
        return self if extra is None else self.extra(extra)

    def extras(self) -> dict[int, "Submission"]:
        if "extra" not in files.list_names(self.folder):
            return {}
        return {index: self.extra(index) for index in files.list_numbers(self.folder / "extra")}

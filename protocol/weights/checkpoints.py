"""Which checkpoint to continue, how a new one is committed, and which ones are kept."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ...config.errors import Fatal
from ...config.schema import Checkpoint
from .. import files
from ..run.attempt import Attempt, Start
from ..run.directory import Run
from .manifest import is_sealed, link_folder
from .versions import remove_unneeded, show_latest

_NAME = re.compile(r"\d+-step-\d+")


def step_of(name: str) -> int:
    """The step of a checkpoint's name, such as `2-step-000040`."""
    return int(name.rpartition("-")[2])


def _attempt_of(name: str) -> int:
    return int(name.partition("-")[0])


@dataclass(frozen=True)
class Lineage:
    """The checkpoints that one attempt inherited or saved, oldest first."""

    attempt: Attempt
    checkpoints: list[str]
    history: list[list[int]]
    """Each earlier attempt that led here, with the last of its steps that counts."""
    warning: str | None = None


def find_lineage(run: Run, before: int | None = None) -> Lineage | None:
    """The lineage of the newest attempt, below the number `before`, that chose where to start.

    Returns None if that attempt has no checkpoint.
    """
    on_disk = files.list_names(run.checkpoints)
    for attempt in map(run.attempt, range((before or run.highest_attempt() + 1) - 1, 0, -1)):
        saved = [name for name in on_disk if name.startswith(f"{attempt.number}-step-")]
        names = [name for name in saved if is_sealed(run.checkpoints / name)]
        start, warning = attempt.start(), None
        try:
            pointed = files.read_record(attempt.checkpoint_pointer, lambda kept: kept)
        except files.Damaged as error:
            pointed, warning = None, f"{error}; going by the checkpoints' own manifests"
        if start is None and (pointed or warning):
            raise Fatal(f"{attempt.folder} has a checkpoint, but its start.json is missing")
        names += pointed or (start.checkpoints if start else [])
        if start and not (names or warning):
            return None  # it began afresh; what an older attempt saved since does not count
        if start:
            return Lineage(attempt, sorted(set(names), key=step_of), start.history, warning)
    if "LATEST" in on_disk or any(is_sealed(run.checkpoints / name) for name in on_disk):
        raise Fatal(f"{run.checkpoints} has checkpoints, but their folder in attempts/ is missing")
    return None


def saved_step(run: Run) -> int:
    """The step from which the run would continue."""
    lineage = find_lineage(run)
    return step_of(lineage.checkpoints[-1]) if lineage and lineage.checkpoints else 0


def sealed_checkpoints(run: Run) -> list[str]:
    """The names of all whole checkpoints, also of steps that the run has gone back from."""
    names = [name for name in files.list_names(run.checkpoints) if _NAME.fullmatch(name)]
    return [name for name in names if is_sealed(run.checkpoints / name)]


def checkpoints_by_step(run: Run) -> dict[int, str]:
    """The name of each step's checkpoint.

    If a step was trained more than once, it is that of the run's lineage, or else the newest.
    """
    lineage, sealed = find_lineage(run), sorted(sealed_checkpoints(run), key=_attempt_of)
    present = [name for name in lineage.checkpoints if name in sealed] if lineage else []
    return dict(sorted({step_of(name): name for name in (*sealed, *present)}.items()))


def lineage_of(run: Run, name: str) -> Lineage:
    """The history that led to a checkpoint, which may be one that the run has gone back from."""
    for before in (None, _attempt_of(name) + 1):
        if (lineage := find_lineage(run, before)) and name in lineage.checkpoints:
            return lineage
    raise Fatal(f"{run.checkpoints / name} has lost the record of its attempt")


def newest_whole(
    run: Run, lineage: Lineage, find_damage: Callable[[Path], str | None]
) -> tuple[str, list[str]]:
    """The newest checkpoint that passes its checks, and what is wrong with the newer ones."""
    problems = [lineage.warning] if lineage.warning else []
    for name in reversed(lineage.checkpoints):
        if (damage := find_damage(run.checkpoints / name)) is None:
            return name, problems
        problems.append(damage)
    raise Fatal("no whole checkpoint is left to continue from:\n" + "\n".join(problems))


class Checkpoints:
    """One attempt's checkpoints. Only its first rank uses this."""

    def __init__(self, run: Run, attempt: Attempt, policy: Checkpoint) -> None:
        self.policy = policy
        self.run = run
        self.attempt = attempt
        self.kept: list[str] = []

    def folder(self, step: int) -> Path:
        return self.run.checkpoints / f"{self.attempt.number}-step-{step:06}"

    def start_afresh(self) -> None:
        self.attempt.record_start(Start(0, [], []))

    def continue_from(self, lineage: Lineage, name: str) -> Path:
        """Starts this attempt from `name`, and inherits older ones. Returns the folder to load."""
        step = step_of(name)
        spares = [older for older in lineage.checkpoints if step_of(older) < step]
        spares = [older for older in spares if is_sealed(self.run.checkpoints / older)]
        inherited, awaiting = [*spares, name], self.awaiting_hook()
        self.kept = [self._adopt(old) for old in inherited]
        moved = {old: new for old, new in zip(inherited, self.kept, strict=True) if old != new}
        for old in moved.keys() & awaiting:
            self.await_hook(moved[old])
        history = [*lineage.history, [lineage.attempt.number, step]]
        capped = [[number, min(last, step)] for number, last in history]
        self.attempt.record_start(Start(step, self.kept, capped))
        self._write_pointer()
        for old in moved.keys() & awaiting:
            self.release_from_hook(old)
        return self.run.checkpoints / self.kept[-1]

    def await_hook(self, name: str) -> None:
        """Marks it, so that no attempt prunes it until `checkpoint.hook` has succeeded on it."""
        files.create_folder(self.run.awaiting_hook)
        files.write_atomic(self.run.awaiting_hook / name, b"")

    def release_from_hook(self, name: str) -> None:
        files.remove(self.run.awaiting_hook / name)

    def awaiting_hook(self) -> list[str]:
        """The marked checkpoints, oldest first."""
        marked = files.list_names(self.run.awaiting_hook)
        return sorted((n for n in marked if is_sealed(self.run.checkpoints / n)), key=step_of)

    def commit(self, step: int, protected_steps: Collection[int]) -> None:
        """Adds the checkpoint of `step`, whose folder must be sealed, and prunes the others."""
        self.kept.append(self.folder(step).name)
        self.prune(protected_steps)

    def prune(self, protected_steps: Collection[int]) -> None:
        """Record which checkpoints are kept, and only then delete the rest.

        One that is permanent or awaits the hook stays even if the run has gone back to before it.
        """
        names, on_disk = self.kept, sealed_checkpoints(self.run)
        lasting = {*self.awaiting_hook(), *filter(self._is_permanent, on_disk)}
        self.kept = [
            name
            for name in names
            if name in names[-self.policy.keep :]
            or step_of(name) in protected_steps
            or name in lasting
        ]
        self._write_pointer()
        remove_unneeded(self.run, self.attempt, self.run.checkpoints, {*self.kept, *lasting})

    def remove_unfinished(self) -> None:
        """Free what earlier attempts left half written."""
        with suppress(OSError):
            whole = sealed_checkpoints(self.run)
            remove_unneeded(self.run, self.attempt, self.run.checkpoints, [*whole, *self.kept])

    def _is_permanent(self, name: str) -> bool:
        """Whether `checkpoint.keep_every_steps` has covered it at any time since it was saved."""
        earlier = [every for attempt, every in self._intervals if attempt >= _attempt_of(name)]
        intervals = {self.policy.keep_every_steps, *earlier}
        return any(every and step_of(name) % every == 0 for every in intervals)

    @cached_property
    def _intervals(self) -> list[tuple[int, int | None]]:
        """The number and the `checkpoint.keep_every_steps` of earlier submissions' attempts."""
        submissions, intervals = {job.number: job for job in self.run.submissions()[:-1]}, []
        for attempt in map(self.run.attempt, range(1, self.attempt.number)):
            with suppress(files.Damaged):
                if (record := attempt.record()) and (job := submissions.get(record.submission)):
                    intervals.append((attempt.number, job.config.checkpoint.keep_every_steps))
        return intervals

    def _adopt(self, name: str) -> str:
        """Links it under this attempt's number, where no older attempt can delete it."""
        link = self.folder(step_of(name))
        if not self._is_permanent(name) and link_folder(self.run.checkpoints / name, link):
            return link.name
        return name

    def _write_pointer(self) -> None:
        files.write_json(self.attempt.checkpoint_pointer, {"kept": self.kept})
        show_latest(self.run, self.attempt, self.run.checkpoints / self.kept[-1])

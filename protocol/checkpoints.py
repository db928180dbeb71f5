"""Which checkpoint to continue, how a new one is committed, and which ones are kept."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..config.errors import Fatal
from ..config.schema import Checkpoint
from . import files
from .attempt import Attempt, Start
from .manifest import is_sealed, link_folder
from .run import Run
from .weights import remove_unneeded, show_latest


def step_of(name: str) -> int:
    return int(name.rpartition("-")[2])


@dataclass(frozen=True)
class Lineage:
    """The checkpoints that one attempt stood on or saved, oldest first."""

    attempt: Attempt
    checkpoints: list[str]
    history: list[list[int]]
    warning: str | None = None


def find_lineage(run: Run, before: int | None = None) -> Lineage | None:
    """That of the newest attempt that got as far as to choose. None if it has no checkpoint."""
    on_disk = files.list_names(run.checkpoints)
    for attempt in map(run.attempt, range((before or run.highest_attempt() + 1) - 1, 0, -1)):
        own = [name for name in on_disk if name.startswith(f"{attempt.number}-step-")]
        names = [name for name in own if is_sealed(run.checkpoints / name)]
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
    lineage = find_lineage(run)
    return step_of(lineage.checkpoints[-1]) if lineage and lineage.checkpoints else 0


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
        step = step_of(name)
        spares = [older for older in lineage.checkpoints if step_of(older) < step]
        spares = [older for older in spares if is_sealed(self.run.checkpoints / older)]
        self.kept = [self._adopt(each) for each in (*spares, name)]
        history = [*lineage.history, [lineage.attempt.number, step]]
        capped = [[number, min(last, step)] for number, last in history]
        self.attempt.record_start(Start(step, self.kept, capped))
        self._point()
        return self.run.checkpoints / self.kept[-1]

    def commit(self, step: int, protected_steps: Collection[int]) -> None:
        """Call this once the folder of `step` is sealed."""
        self.kept.append(self.folder(step).name)
        self.prune(protected_steps)

    def prune(self, protected_steps: Collection[int]) -> None:
        """Point at what is kept, and only then delete the rest."""
        names = self.kept
        self.kept = [
            name
            for name in names
            if name in names[-self.policy.keep :]
            or step_of(name) in protected_steps
            or self._is_for_good(name)
        ]
        self._point()
        remove_unneeded(self.run, self.attempt, self.run.checkpoints, self.kept)

    def remove_unfinished(self) -> None:
        """Free what earlier attempts left half written."""
        with suppress(OSError):
            names = files.list_names(self.run.checkpoints)
            folders = [name for name in names if "-step-" in name]
            whole = [name for name in folders if is_sealed(self.run.checkpoints / name)]
            remove_unneeded(self.run, self.attempt, self.run.checkpoints, [*whole, *self.kept])

    def _is_for_good(self, name: str) -> bool:
        every = self.policy.keep_every_steps
        return every is not None and step_of(name) % every == 0

    def _adopt(self, name: str) -> str:
        """Link it under our own number, where no older attempt can delete it."""
        own = self.folder(step_of(name))
        if not self._is_for_good(name) and link_folder(self.run.checkpoints / name, own):
            return own.name
        return name

    def _point(self) -> None:
        files.write_json(self.attempt.checkpoint_pointer, {"kept": self.kept})
        show_latest(self.run, self.attempt, self.run.checkpoints / self.kept[-1])

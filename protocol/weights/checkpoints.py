"""Which checkpoint to continue, how a new one is committed, and which ones are kept."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ...config.errors import BadInput, Fatal
from ...config.schema import Checkpoint
from .. import files
from ..run.attempt import Attempt, Start
from ..run.directory import Run
from ..run.inventory import Inventory
from .manifest import MANIFEST, find_loss, is_sealed, link_folder, read_manifest
from .versions import remove_folders, show_latest

_NAME = re.compile(r"\d+-step-\d+")
_HOOK, _PENDING, _DONE = "hook", b"pending\n", b"done\n"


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


def _names(run: Run) -> list[str]:
    """The folders of checkpoints, whether whole or not."""
    return [name for name in files.list_names(run.checkpoints) if _NAME.fullmatch(name)]


def _saved_by(run: Run, attempt: Attempt) -> list[str]:
    own = [name for name in _names(run) if _attempt_of(name) == attempt.number]
    return [name for name in own if is_sealed(run.checkpoints / name)]


def _pointed_at(attempt: Attempt) -> list[str] | None:
    return files.read_record(attempt.checkpoint_pointer, lambda kept: kept)


def _history_to(step: int, attempt: int, earlier: list[list[int]]) -> list[list[int]]:
    """The history of a run that continues from this step of an attempt."""
    return [[number, min(last, step)] for number, last in (*earlier, [attempt, step])]


def find_start(run: Run, attempt: Attempt) -> Start | None:
    """Where an attempt began, or None if it never chose. Its checkpoints replace a lost record."""
    has_pointer = files.exists(attempt.checkpoint_pointer)  # which is written after the record
    with suppress(files.Damaged):
        if start := attempt.start():
            return start
    names = _saved_by(run, attempt)
    with suppress(files.Damaged):
        names += _pointed_at(attempt) or []
    # Otherwise the names may be just the first links of an attempt that died as it inherited them.
    has_chosen = has_pointer or bool(names and not files.exists(attempt.folder))
    for name in sorted(names, key=step_of, reverse=True):
        with suppress(FileNotFoundError, files.Damaged):
            state, step = read_manifest(run.checkpoints / name).state, step_of(name)
            if state.get("attempt") == attempt.number:
                return Start(**state["start"])
            if has_chosen and "start" in state:
                history = _history_to(step, state["attempt"], state["start"]["history"])
                return Start(step, sorted(set(names), key=step_of), history)
    if has_chosen:
        raise Fatal(f"{attempt.start_path} is missing or damaged, and no checkpoint repeats it")
    return None


def find_lineage(run: Run, before: int | None = None) -> Lineage | None:
    """The lineage of the newest attempt, below the number `before`, that chose where to start.

    Returns None if that attempt has no checkpoint.
    """
    on_disk = files.list_names(run.checkpoints)
    for attempt in map(run.attempt, range(before - 1 if before else run.attempts_begun(), 0, -1)):
        if (start := find_start(run, attempt)) is None:
            continue
        names, warning = _saved_by(run, attempt), None
        try:
            pointed = _pointed_at(attempt)
        except files.Damaged as error:
            pointed, warning = None, f"{error}; going by the checkpoints' own manifests"
        # What the attempt inherited, it may have pruned since.
        inherited = [n for n in start.checkpoints if not names or is_sealed(run.checkpoints / n)]
        names += pointed or inherited
        if not (names or warning):
            return None  # it began afresh; what an older attempt saved since does not count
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
    return [name for name in _names(run) if is_sealed(run.checkpoints / name)]


def checkpoints_by_step(run: Run) -> dict[int, str]:
    """The name of each step's checkpoint.

    If a step was trained more than once, it is that of the run's lineage, or else the newest.
    """
    sealed, present = sorted(sealed_checkpoints(run), key=_attempt_of), []
    with suppress(Fatal):  # a checkpoint can be exported without its history
        if lineage := find_lineage(run):
            present = [name for name in lineage.checkpoints if is_sealed(run.checkpoints / name)]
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


class CheckpointGone(files.Damaged):
    """A checkpoint is damaged, or a live run has pruned it since it was chosen."""


def share(source: Path, target: Path) -> None:
    """Give a checkpoint a name in another run, or copy it where hard links do not reach."""
    files.create_folder(target)
    try:
        for name in (*read_manifest(source).shards, MANIFEST):
            files.link_or_copy(source / name, target / name)
    except (FileNotFoundError, files.Damaged) as error:
        raise CheckpointGone(find_loss(source) or str(error)) from None
    files.sync_folder(target)
    if loss := find_loss(target):
        raise CheckpointGone(loss.replace(str(target), str(source)))


def begin_with(run: Run, attempt: Attempt, source: Path) -> None:
    """Make another run's checkpoint the only one that `attempt` has kept."""
    own = Checkpoints(run, attempt, Checkpoint())
    share(source, folder := own.folder(step_of(source.name)))
    own.release_from_hook(folder.name)  # that call is the other run's to make
    files.create_folder(attempt.folder)
    files.write_json(attempt.checkpoint_pointer, {"kept": [folder.name]})
    show_latest(run, attempt, folder)


class Checkpoints:
    """One attempt's checkpoints. Only its first rank uses this.

    It deletes one only if every reason to keep it is known not to hold.
    """

    def __init__(self, run: Run, attempt: Attempt, policy: Checkpoint) -> None:
        self.policy = policy
        self.run = run
        self.attempt = attempt
        self.kept: list[str] = []
        self._start = Start(0, [], [])

    def folder(self, step: int) -> Path:
        return self.run.checkpoints / f"{self.attempt.number}-step-{step:06}"

    def provenance(self) -> dict[str, Any]:
        """What each checkpoint's manifest repeats, should the records outside it be lost."""
        has_hook = bool(self.policy.hook)
        return {"attempt": self.attempt.number, "start": vars(self._start), "has_hook": has_hook}

    def start_afresh(self) -> None:
        self.attempt.record_start(self._start)

    def continue_from(self, lineage: Lineage, name: str) -> Path:
        """Starts this attempt from `name`, and inherits older ones. Returns the folder to load."""
        step = step_of(name)
        spares = [older for older in lineage.checkpoints if step_of(older) < step]
        inherited = [*(older for older in spares if is_sealed(self.run.checkpoints / older)), name]
        self.kept = [self._adopt(old) for old in inherited]
        history = _history_to(step, lineage.attempt.number, lineage.history)
        self._start = Start(step, list(self.kept), history)
        self.attempt.record_start(self._start)
        self._write_pointer()
        for old in inherited:
            if old not in self.kept and self._awaits_hook(old):  # its new name awaits it instead
                self.release_from_hook(old)
        return self.run.checkpoints / self.kept[-1]

    def await_hook(self, name: str) -> None:
        """Marks it, so that no attempt prunes it until `checkpoint.hook` has succeeded on it."""
        files.write_atomic(self.run.checkpoints / name / _HOOK, _PENDING)

    def release_from_hook(self, name: str) -> None:
        with suppress(FileNotFoundError):  # the hook may have moved it away
            files.write_atomic(self.run.checkpoints / name / _HOOK, _DONE)

    def awaiting_hook(self) -> list[str]:
        """The checkpoints on which the hook has yet to succeed, oldest first."""
        return sorted(filter(self._awaits_hook, _names(self.run)), key=step_of)

    def commit(self, step: int, protected_steps: Collection[int]) -> None:
        """Adds the checkpoint of `step`, whose folder must be sealed, and prunes the others."""
        self.kept.append(self.folder(step).name)
        self.prune(protected_steps)

    def prune(self, protected_steps: Collection[int]) -> None:
        """Record which checkpoints are kept, and only then delete the rest.

        One that is permanent or awaits the hook stays even if the run has gone back to before it.
        """
        newest = self.kept[-self.policy.keep :]
        self.kept = [
            name
            for name in self.kept
            if name in newest or step_of(name) in protected_steps or self._is_lasting(name)
        ]
        self._write_pointer()
        others = sorted(set(_names(self.run)) - set(self.kept))
        self._remove([name for name in others if not self._is_lasting(name)])

    def remove_unfinished(self) -> None:
        """Free what earlier attempts left half written."""
        with suppress(OSError):
            self._remove(list(filter(self._is_unfinished, _names(self.run))))

    def _remove(self, names: list[str]) -> None:
        remove_folders(self.run, self.attempt, self.run.checkpoints, names)

    def _is_unfinished(self, name: str) -> bool:
        """One that its attempt has pointed at was whole once, and has only lost its manifest."""
        if is_sealed(self.run.checkpoints / name):
            return False
        attempt = self.run.attempt(_attempt_of(name))
        with suppress(files.Damaged):
            return files.exists(attempt.folder) and name not in (_pointed_at(attempt) or ())
        return False

    def _is_lasting(self, name: str) -> bool:
        return self._is_permanent(name) or self._awaits_hook(name)

    def _awaits_hook(self, name: str) -> bool:
        folder = self.run.checkpoints / name
        if not is_sealed(folder):
            return False
        if (mark := files.read_bytes(folder / _HOOK)) is not None:
            return mark != _DONE
        with suppress(FileNotFoundError, files.Damaged):  # then it is of no use to a hook
            return read_manifest(folder).state.get("has_hook", False)
        return False

    def _is_permanent(self, name: str) -> bool:
        """Whether `checkpoint.keep_every_steps` has covered it at any time since it was saved."""
        earlier = [every for every, last in self._intervals.items() if last >= _attempt_of(name)]
        intervals = (self.policy.keep_every_steps, *earlier)
        return any(every and step_of(name) % every == 0 for every in intervals)

    @cached_property
    def _intervals(self) -> dict[int | None, int]:
        """Each earlier submission's `checkpoint.keep_every_steps`, and the last attempt with it.

        One that cannot be read counts as 1, which keeps whatever was there at the time.
        """
        intervals: dict[int | None, int] = {}
        *earlier, current = self.run.submissions()
        configs = {submission.number: submission for submission in earlier}
        for attempt in map(self.run.attempt, range(1, self.attempt.number)):
            try:
                if (record := attempt.record()) is None:
                    if files.exists(attempt.start_path) or not files.exists(attempt.folder):
                        intervals[1] = attempt.number
                elif record.submission != current.number:
                    Inventory(self.run.root, configs[record.submission].folder).require()
                    every = configs[record.submission].config.checkpoint.keep_every_steps
                    intervals[every] = attempt.number
            except (files.Damaged, BadInput, KeyError):
                intervals[1] = attempt.number
        return intervals

    def _adopt(self, name: str) -> str:
        """Links it under this attempt's number, where no older attempt can delete it."""
        source, link = self.run.checkpoints / name, self.folder(step_of(name))
        if self._is_permanent(name) or not link_folder(source, link):
            return name
        if (mark := files.read_bytes(source / _HOOK)) is not None:
            files.write_atomic(link / _HOOK, mark)
        return link.name

    def _write_pointer(self) -> None:
        files.write_json(self.attempt.checkpoint_pointer, {"kept": self.kept})
        show_latest(self.run, self.attempt, self.run.checkpoints / self.kept[-1])

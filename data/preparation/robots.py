"""The rows of a robot policy: where its episodes begin, or for SFT the frames of demonstrations."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, fields
from itertools import product
from pathlib import Path
from typing import Any, TypeVar

import xxhash

from ...config.errors import BadInput, suggest
from ...config.schema import Config
from ...models.hub import fetch_data_set
from ...models.robots import PolicyFolder
from ...protocol import files
from ..columns import is_empty, optional
from ..readers.files import is_lerobot
from ..robots.excerpt import Excerpt
from ..robots.lerobot import LeRobotSet
from ..robots.rows import Frame, TaskStart
from ..sets import DataSet
from ..store import Prompt, Row
from .earlier import FrozenSet
from .own_rows import sets_by_key
from .splits import StoredSet, identity
from .storing import Preparation

S = TypeVar("S", bound=DataSet)
_STATES = 2**31
_ARGUMENTS = ("observations", "revision")


class StartSet(DataSet):
    """Its rows are `TaskStart`s, from a file or from `tasks` and `initial_states`."""

    def stored_rows(self) -> Iterator[tuple[str, dict[str, Any]]]:
        if is_lerobot(self.source.path):
            raise BadInput(
                f"{self.key}: {self.source.path} is a LeRobot data set, from which only sft "
                f"learns. To play episodes, set '{self.key}={{tasks: [NAME], initial_states: 50}}'."
            )
        if self.source.path:
            return super().stored_rows()
        starts = product(self.source.states, self.source.tasks)  # so that the first have all tasks
        return ((self.key, {"task": task, "initial_state": state}) for state, task in starts)

    @property
    def reads_files(self) -> bool:
        return super().reads_files and not is_lerobot(self.source.path)

    def header_names(self) -> set[str]:
        return set() if self.transform else set(TaskStart._fields)

    def shape(self, stored: dict[str, Any], prompt: Prompt | None = None) -> Row:
        task, state, instruction = (optional(stored, name) for name in TaskStart._fields)
        for name in ("task", "initial_state"):
            if is_empty(optional(stored, name)):
                raise BadInput(f"the row has no {name!r}. Its columns are: {', '.join(stored)}.")
        digits = str(state).strip().removesuffix(".0")
        if not (digits.isdecimal() and len(digits) < 20 and int(digits) < _STATES):
            raise BadInput(f"initial_state must be a whole number below 2^31, not {state!r:.80}")
        start = TaskStart(str(task).strip(), int(digits), str(instruction or "").strip() or None)
        # With a `data_source`, each task gets a curve of its own.
        columns = start._asdict() | {"data_source": optional(stored, "data_source") or start.task}
        hashes = [xxhash.xxh3_64_intdigest(repr(part).encode()) for part in (start[:2], start[:])]
        shown = f"{start.task}, from initial state {start.initial_state}"
        shown += f": {start.instruction}" if start.instruction else ""
        return Row(shown, None, columns, self.name, hashes=hashes)


class DemonstrationSet(DataSet):
    """A LeRobot data set, in a folder or on the hub."""

    @property
    def reads_files(self) -> bool:
        return False

    def open(self) -> LeRobotSet:
        source, args = self.source, self.source.args
        for name in (each for each in args if each not in _ARGUMENTS):
            raise BadInput(f"{self.key}.args: there is no {name!r}. {suggest(name, _ARGUMENTS)}")
        unread = {"transform": self.transform, "subset": source.subset, "split": source.split}
        for name in filter(unread.get, unread):
            raise BadInput(f"{self.key}: a LeRobot data set takes no {name}")
        names = args.get("observations") or {}
        if not isinstance(names, dict) or not all(isinstance(n, str) for n in names.values()):
            raise BadInput(f"{self.key}.args.observations has the form {{POLICY'S KEY: ITS KEY}}")
        if os.path.isabs(source.path):
            return LeRobotSet(Path(source.path), names)
        revision = str(args.get("revision") or "main")
        return LeRobotSet(fetch_data_set(source.path, revision, self.key, LeRobotSet), names)


def robot_sets(config: Config, kind: type[S]) -> dict[str, S]:
    """The config's data sets by `Row.set_key`."""
    return {
        key: kind(**{field.name: getattr(each, field.name) for field in fields(DataSet)})
        for key, each in sets_by_key(config, accepts_images=False).items()
    }


class LastStates(dict[str, tuple[int, str]]):
    """Each task's highest initial state, and where its row is."""

    def add(self, where: str, row: Row) -> None:
        task, state, _ = TaskStart.of(row)
        self[task] = max((state, where), self.get(task, (0, "")))


@dataclass
class StartPreparation(Preparation):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.last_states = LastStates()

    def add(self, key: str, data_set: DataSet, most_rows: int | None) -> StoredSet:
        part = StoredSet(data_set, key, len(self.writer))
        for where, row in self.read(part):
            if data_set.source.tasks and row.columns["task"] not in data_set.source.tasks:
                continue
            part.add(identity(row), 0)
            self.write(where, row)
            if len(part.prompts) == most_rows:
                break
        part.require_rows()
        return part

    def write(self, where: str, row: Row) -> None:
        self.last_states.add(where, row)
        super().write(where, row)


@dataclass
class FramePreparation(Preparation):
    """A frame's identity is its episode's, so that no episode is both trained and evaluated on."""

    policy: PolicyFolder

    def add(self, key: str, data_set: DataSet, most_rows: int | None) -> StoredSet:
        assert isinstance(data_set, DemonstrationSet)
        part, source = StoredSet(data_set, key, len(self.writer)), data_set.open()
        try:
            excerpt = Excerpt(source, self._keys_read(source, data_set.key), data_set.source.tasks)
            if not (self.target / f"{excerpt.name}.json").exists():
                excerpt.write(self.target)
        except BadInput as error:
            raise BadInput(f"{data_set.key}: {error}") from None
        except OSError as error:
            if not files.is_disk_full(error):
                raise
            advice = "Set TMPDIR to a folder with room for its images."
            raise BadInput(f"{data_set.key}: {self.target} is full. {advice}") from None
        for episode in excerpt.episodes():
            for number, instruction in enumerate(episode.instructions):
                columns = Frame(excerpt.name, episode.number, number)._asdict()
                row = Row(instruction, None, columns, data_set.name, self.rows_read[data_set.split])
                row.hashes = [episode.hash] * 2
                self.rows_read[data_set.split] += 1
                part.add(identity(row), 0)
                self.write(data_set.key, row)
        part.require_rows()
        return part

    def copy(self, key: str, data_set: DataSet, frozen: FrozenSet) -> StoredSet:
        first, _ = next(frozen.rows())
        for path in frozen.folder.glob(f"{Frame.of(first).recording}.*"):
            if not (self.target / path.name).exists():
                (self.target / path.name).symlink_to(path)
        return super().copy(key, data_set, frozen)

    def _keys_read(self, source: LeRobotSet, key: str) -> list[str]:
        """Refuses a data set that does not suit the policy."""
        advice = f"If it calls a feature otherwise, say so in {key}.args.observations."
        try:
            self.policy.check_shapes(source.shapes)
        except BadInput as error:
            raise BadInput(f"{source.folder} does not suit model.path: {error}. {advice}") from None
        keys = self.policy.keys_read([*source.shapes])
        if blind := unseen_cameras(self.policy, keys):
            self.warnings.append(f"{key} lacks {blind}, which the policy does without. {advice}")
        return keys


def unseen_cameras(policy: PolicyFolder, keys: list[str]) -> str:
    """Names those of the policy's cameras that are not among a simulator's or a data set's keys."""
    return ", ".join(key for key in policy.blank_observation() if key not in keys)

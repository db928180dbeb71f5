"""The stored rows of a robot policy: where an episode begins, or a frame of a demonstration."""

from typing import NamedTuple

from ..store import Row


class TaskStart(NamedTuple):
    """Where all episodes of a group begin. The fields are the row's columns."""

    task: str
    initial_state: int
    """A seed, or an index where the simulator has a list."""
    instruction: str | None = None
    """It replaces the simulator's own for the task."""

    @classmethod
    def of(cls, row: Row) -> "TaskStart":
        columns = row.columns
        return cls(columns["task"], columns["initial_state"], columns.get("instruction"))


class Frame(NamedTuple):
    """One moment of a demonstration, which `Demonstrations` reads. The fields are its columns."""

    recording: str
    """What the files of its data set are called in the folder of prepared rows."""
    episode: int
    frame: int

    @classmethod
    def of(cls, row: Row) -> "Frame":
        return cls(*(row.columns[name] for name in cls._fields))

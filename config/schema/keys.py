"""What a key can declare beside its type, and a way to walk the schema by those declarations.

A key is a field of a frozen dataclass, and its docstring is its entry in docs/config.md:

    steps: Annotated[int, Bounds(ge=1), RESUME] = 100

A key that declares no bounds or no later jobs has those of the section or list that holds it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, is_dataclass
from enum import Flag, auto
from typing import Annotated, Any, get_args, get_origin

from .. import limits

REQUIRED: Any = "???"
"""The default of a key that the user must give. It is OmegaConf's mark for a missing value."""


class LaterJob(Flag):
    """The jobs that start from a run's saved config. A key names those that may change it."""

    RESUME = auto()
    SCALE = auto()
    EVAL = auto()
    EXPORT = auto()
    FORK = auto()
    """A fork may also change all that a resume may."""


RESUME, SCALE, EVAL, EXPORT, FORK = LaterJob
FIXED = LaterJob(0)


@dataclass(frozen=True)
class Bounds:
    """The range of a number, in pydantic's terms. A message about it ends with `why`."""

    ge: float | None = None
    gt: float | None = None
    le: float | None = None
    lt: float | None = None
    why: str = ""

    def describe(self) -> str:
        if self.ge is not None and self.le is not None:
            return f"from {self.ge:g} to {self.le:,}"
        limits = {"at least": self.ge, "above": self.gt, "at most": self.le, "below": self.lt}
        return " and ".join(f"{word} {n:g}" for word, n in limits.items() if n is not None)


NODES = Bounds(ge=1, le=limits.NODES)
PER_NODE = Bounds(ge=1, le=256)
"""A count of a node's GPUs or processes. The login node lists them all, to plan the job."""
TOKENS = Bounds(ge=1, le=100_000_000)


@dataclass(frozen=True)
class Key:
    """A place in the schema: a section, a list, a dict or a single value."""

    name: str
    """With dots, as in an override: `rewards.0.weight`."""
    kind: Any
    """The declared type, without `Annotated`."""
    bounds: Bounds = Bounds()
    changed_by: LaterJob = FIXED

    @property
    def is_section(self) -> bool:
        return is_dataclass(self.kind)

    @property
    def is_list(self) -> bool:
        return get_origin(self.kind) is list

    @property
    def is_scalar(self) -> bool:
        return not self.is_section and get_origin(self.kind) not in (list, dict)

    @property
    def has_entries(self) -> bool:
        """Whether it is a list of sections, as `rewards` is."""
        return self.is_list and self.child(0).is_section

    @property
    def fields(self) -> dict[str, Any]:
        """A section's annotations by name. Anything else has none."""
        return self.kind.__annotations__ if self.is_section else {}

    def child(self, name: str | int) -> "Key":
        """The key of a section's field, of a list's item or of a dict's value."""
        if self.is_section:
            hint = self.fields[str(name)]
        else:
            hint = Any if self.is_scalar else get_args(self.kind)[-1]
        kind, *marks = get_args(hint) if get_origin(hint) is Annotated else (hint,)
        jobs = next((mark for mark in marks if isinstance(mark, LaterJob)), self.changed_by)
        if self.name.startswith("data.eval."):  # an evaluation may bring whole sets of its own
            jobs |= EVAL
        return Key(
            f"{self.name}.{name}" if self.name else str(name),
            kind,
            next((mark for mark in marks if isinstance(mark, Bounds)), self.bounds),
            jobs,
        )

    def walk(self) -> Iterator["Key"]:
        """This key and all that are declared below it. Entry 0 stands for a list's entries."""
        yield self
        for name in ["0"] if self.has_entries else self.fields:
            yield from self.child(name).walk()

    def leaves(self, value: Any) -> Iterator[tuple[str, Any]]:
        """The values within this key's plain `value`, by dotted name. A list of scalars is one."""
        if isinstance(value, dict) or self.has_entries:
            for name, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from self.child(name).leaves(item)
        else:
            yield self.name, value

"""What the trainer asks for (blocks of tickets, in its pointer) and what comes back (outcomes)."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

BlockKind = Literal["train", "evaluate"]


@dataclass(frozen=True)
class Block:
    """Consecutive tickets that one worker claims together."""

    attempt: int
    kind: BlockKind
    first: int
    count: int
    version: int
    """The version that opened it. An older one must not serve it."""
    tries: int = 0
    pinned: str | None = None
    """The only weights that may serve it, if any."""
    meant_for: str | None = None
    """The worker that it is reserved for, so that a thousand do not race for the same blocks."""
    rows: Sequence[int] = field(default=(), compare=False)
    """The row that each ticket stands for. Without them, as in an evaluation, it is its number."""

    def row_of(self, ticket: int) -> int:
        return self.rows[ticket - self.first] if self.rows else ticket

    @property
    def name(self) -> str:
        return f"{self.attempt}-{self.kind}-v{self.version}-{self.first}+{self.count}-{self.tries}"

    @property
    def tickets(self) -> range:
        return range(self.first, self.first + self.count)

    @property
    def cache_scope(self) -> str:
        """Blocks of one scope accept the same weights, and so each other's KV cache too."""
        return self.pinned or f"{self.attempt}-since-v{self.version}"


@dataclass(frozen=True)
class Pointer:
    """An attempt's `LATEST` file: the weights to sample with, and the tickets to work on."""

    attempt: int
    sequence: int
    version: int
    weights: str
    turn: Literal["rollout", "trainer"]
    """Whose turn it is on shared GPUs where vLLM sleeps."""
    share: int
    """How many of a step's tickets each worker should take."""
    blocks: list[Block]
    """Open blocks that nobody is known to have claimed, most urgent first."""

    @classmethod
    def from_fields(cls, blocks: list[dict[str, Any]] | None = None, **fields: Any) -> "Pointer":
        return cls(blocks=[Block(**block) for block in blocks or []], **fields)


@dataclass
class Outcome:
    """The result of one ticket: named arrays and JSON, whose meaning the protocol does not know."""

    ticket: int
    arrays: dict[str, Any] = field(default_factory=dict)
    info: dict[str, Any] = field(default_factory=dict)
    oldest_version: int | None = None
    dropped: str | None = None
    """Why there is nothing to train on."""
    usage: dict[str, float] | None = None
    """One outcome of each block says how the worker has spent its time since the block before."""
    bulk: dict[str, Any] = field(default_factory=dict)
    """More arrays, which stay on disk. The trainer gets a `StoredArray` for each."""


def end_of(block_name: str) -> int:
    """The ticket after the block's last."""
    return sum(map(int, block_name.split("-")[3].split("+")))


def attempt_of(block_name: str) -> int:
    return int(block_name.partition("-")[0])

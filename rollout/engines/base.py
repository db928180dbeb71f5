"""The seam between the worker loop and what generates: token ids in, ids and log-probs out."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from ...models.images import Picture


@dataclass(frozen=True)
class Request:
    key: Any
    """Comes back with the completions."""
    prompt_ids: list[int]
    seeds: list[int]
    """One for each completion."""
    temperature: float
    """0 is greedy."""
    top: int = 0
    """How many of the likeliest tokens to record at each place."""
    pictures: list[Picture] = field(default_factory=list)
    """What the prompt's negative ids stand for."""
    max_tokens: int | None = None
    """Default: `rollout.max_new_tokens`."""
    penalties: tuple[float, float] = (0.0, 0.0)
    """On a token's presence, and on its frequency."""
    is_done: Callable[[list[int]], bool] | None = None
    """Ends a completion before its stop token."""
    row: dict[str, Any] | None = None
    """For an episode, what its environment is told."""
    chat_defaults: tuple[str | None, dict[str, Any]] = (None, {})
    """For an episode, its row's system prompt and variables of the chat template."""


@dataclass(slots=True)
class Completion:
    token_ids: list[int] = field(default_factory=list)
    """With the stop token, if it came."""
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    top: list[tuple[Any, Any]] = field(default_factory=list)
    """Their ids and log-probs."""

    def extend(self, other: "Completion") -> None:
        for name in self.__slots__:
            getattr(self, name).extend(getattr(other, name))


Finished = list[tuple[Any, list[Any]]]
"""Each request's key, with its completions or its episodes."""


class Engine(Protocol):
    def add(self, request: Request) -> None: ...

    def step(self) -> Finished:
        """Generate a little. Between two steps the weights may change."""

    def has_room(self) -> bool:
        """Would another request start soon?"""

    def is_busy(self) -> bool:
        """Is there a token to generate?"""

    def cancel(self, key: Any) -> None:
        """Forget one request."""

    def abort(self) -> None:
        """Forget every request."""

    def on_replicas(self, method: str, *arguments: Any) -> list[Any]:
        """Call a method of the `Replica` on each of the engine's devices."""

    def use_adapter(self, folder: Path) -> None:
        """In peft's format, on top of the run's model. Requests under way may keep theirs."""

    def set_version(self, name: str, version: int) -> None:
        """The weights that it now holds."""

    def sleep(self) -> bool:
        """Free the GPU. Returns whether `wake` will bring the weights back."""

    def wake(self) -> None: ...

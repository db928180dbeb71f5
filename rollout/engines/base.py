"""The Engine seam: generating tokens and, apart from that, taking new weights.

A producer sees only the first half, and a follower only the second. `table.py` lists the engines.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np

from ...data.group import KEPT
from ...data.store import Row
from ...models.images import Picture

T = TypeVar("T")


@dataclass(frozen=True)
class Request:
    """One prompt, and how to sample its completions."""

    key: Any
    """Comes back with the completions."""
    prompt_ids: list[int]
    seeds: list[int]
    """One for each completion. An engine may use only their number."""
    temperature: float
    """0 is greedy."""
    top: int = 0
    """How many of the likeliest tokens to record at each position."""
    pictures: list[Picture] = field(default_factory=list)
    """What the prompt's negative ids stand for."""
    max_tokens: int | None = None
    """Default: `rollout.max_new_tokens`."""
    penalties: tuple[float, float] = (0.0, 0.0)
    """The presence penalty and the frequency penalty."""
    is_done: Callable[[list[int]], bool] | None = None
    """Given the tokens so far, ends a completion before its stop token. It is called after each
    token but the last, so it can also pass them on as they come."""
    top_k: int = 0
    """Sample among this many likeliest tokens, and record which were kept. 0 keeps all."""
    top_p: float = 1.0
    """Of the `top_k`, keep the fewest that have this share of their probability."""
    experts_from: int | None = None
    """Record the routers' choices, from this position of the prompt on."""
    cache_scope: str | None = None
    """Requests of one scope may reuse each other's KV cache, whichever weights made it. By default
    a request reuses only what began under the weights that it begins with."""
    row: Row | None = None
    """The row that it is for, which only a server that renders the messages itself needs."""


@dataclass(slots=True)
class Completion:
    """The sampled tokens, with the stop token if it came. Each list has an entry for each token."""

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    """The version of the weights that sampled the token."""
    extras: dict[str, list[np.ndarray]] = field(default_factory=dict)
    """What else the request asked for, by its name in `Sample.extras`, in blocks of rows."""
    prompt_experts: np.ndarray | None = None
    """In a request's first completion, the routers' choices from `Request.experts_from` up to the
    prompt's last token. That one predicts the first token, and so is in `extras`."""

    def record(self, name: str, rows: np.ndarray) -> None:
        """Adds a row for each new token. It keeps `rows`, which should be no view of a batch."""
        self.extras.setdefault(name, []).append(rows)

    def record_top(self, ids_TK: np.ndarray, logprobs_TK: np.ndarray, request: Request) -> None:
        """Records what the request needs of the likeliest tokens, which come in order. Those that
        top-p or top-k has removed have a log-prob of minus infinity."""
        if request.top:
            self.record("top_ids", ids_TK[:, : request.top].astype(np.int32))
            self.record("top_logprobs", logprobs_TK[:, : request.top].astype(np.float32))
        if request.top_k:
            kept_TK = np.where(logprobs_TK > -np.inf, ids_TK, -1)
            self.record(KEPT, kept_TK[:, : request.top_k].astype(np.int32))

    def arrays(self) -> dict[str, np.ndarray]:
        """The `extras` as arrays with a row for each token."""
        return {name: np.concatenate(blocks) for name, blocks in self.extras.items()}

    def extend(self, other: "Completion") -> None:
        self.token_ids += other.token_ids
        self.logprobs += other.logprobs
        self.versions += other.versions
        for name, blocks in other.extras.items():
            self.extras.setdefault(name, []).extend(blocks)


Finished = list[tuple[Any, list[Completion]]]
"""The key of each finished request, with its completions."""


class RequestQueue(Protocol):
    """What the generating half of an engine has for every kind of policy."""

    def has_room(self) -> bool:
        """Whether another request would start soon."""

    def is_busy(self) -> bool:
        """Whether there is anything to generate."""

    def take_usage(self) -> dict[str, float]:
        """What it has counted since the last call, such as drafted and accepted tokens."""

    def abort(self) -> None:
        """Forgets every request."""


class TokenGenerator(RequestQueue, Protocol):
    """The half of an engine that turns prompts into completions."""

    def add(self, request: Request) -> None: ...

    def step(self) -> Finished:
        """Generates about one token of each running sequence. Call it only while `is_busy`."""

    def cancel(self, key: Any) -> None:
        """Forgets one request."""


class WeightHolder(Protocol):
    """The half of an engine that holds the weights. They may change between any two steps."""

    def on_replicas(self, method: Callable[..., T], *arguments: Any) -> list[T]:
        """Calls a method of `Replica`, such as `Replica.load`, on each of the engine's devices.

        These may be in other processes, so the arguments and the results must pickle."""

    def use_adapter(self, folder: Path) -> None:
        """Puts an adapter in peft's format on the run's model. Running requests may keep theirs."""

    def set_version(self, name: str, version: int) -> None:
        """Names the weights that it has just taken, so that it can label each token."""

    def sleep(self) -> bool:
        """Frees the GPU, and returns whether `wake` will bring the weights back."""

    def wake(self) -> None: ...


class Engine(RequestQueue, WeightHolder, Protocol):
    """Both halves, as the worker's loop sees them. Only the kind's producer makes requests."""

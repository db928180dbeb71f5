"""The seam between the worker loop and what generates: token ids in, ids and log-probs out."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol


@dataclass(frozen=True)
class Request:
    prompt_ids: list[int]
    seeds: list[int]
    """One for each completion."""


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]
    """With the stop token, if it came."""
    logprobs: list[float]
    truncated: bool


class Engine(Protocol):
    def load(self, weights: Path) -> None:
        """Replace every parameter with those of a published version."""

    def generate(
        self, requests: list[Request], temperature: float, tick: Callable[[], None]
    ) -> list[list[Completion]]:
        """Temperature 0 is greedy. `tick` is called often, and raises to abandon the requests."""

    def sleep(self) -> None:
        """Free the GPU. The weights are lost; `load` wakes the engine."""

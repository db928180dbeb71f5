"""One prompt's scored images or videos, as they travel from a worker to the trainer.

`Drawings.to_outcome` and `Drawings.from_outcome` define the form that docs/protocol.md describes.
A worker gives latents and conditioning as arrays, and the trainer gets a `StoredArray` for each.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..models.images import Picture
from ..protocol.exchange.tickets import Outcome
from .group import Failures, GroupScores, SampleScores

_PROMPT = "prompt/"


@dataclass(frozen=True)
class Drawing:
    """One sample that has a reward."""

    latents: Sequence[Any]
    """Before each noisy step, and after the last, in float32. Without any, only the result."""
    logprobs: np.ndarray
    """The sampler's, of each noisy step."""
    preview: Picture
    """For the log of samples."""
    version: int
    reward: float
    rewards: dict[str, float | None]
    details: dict[str, Any]


@dataclass(frozen=True)
class Drawings:
    """The samples of the row at the index `row`. They share their noisy steps."""

    row: int
    curves: list[str]
    prompt: dict[str, Any]
    """Its conditioning, so that the trainer needs no text encoder."""
    first_step: int
    """The first of the noisy steps."""
    samples: list[Drawing]
    example: Any = None
    """The latent of the row's own picture, for a method that learns from that too."""

    @property
    def scores(self) -> GroupScores:
        scored = [SampleScores(s.reward, s.rewards, s.details, False, 0) for s in self.samples]
        return GroupScores(self.row, self.curves, scored)

    @property
    def is_flat(self) -> bool:
        return len({sample.reward for sample in self.samples}) == 1

    def to_outcome(self, ticket: int, failures: Failures) -> Outcome:
        """A group without any reward is dropped."""
        info: dict[str, Any] = {"failures": vars(failures)}
        if not self.samples:
            return Outcome(ticket, info=info, dropped=failures.error)
        arrays, bulk = {}, {_PROMPT + name: array for name, array in self.prompt.items()}
        bulk |= {} if self.example is None else {"example": self.example}
        for number, sample in enumerate(self.samples):
            bulk |= {f"latents/{number}/{i}": latent for i, latent in enumerate(sample.latents)}
            arrays[f"logprobs/{number}"] = sample.logprobs
            arrays[f"image/{number}"] = np.frombuffer(sample.preview.content, np.uint8)
        names = "version", "reward", "rewards", "details"
        info["samples"] = [{name: getattr(each, name) for name in names} for each in self.samples]
        info |= {"row": self.row, "curves": self.curves, "first_step": self.first_step}
        return Outcome(
            ticket, arrays, info, min(sample.version for sample in self.samples), bulk=bulk
        )

    @classmethod
    def from_outcome(cls, outcome: Outcome) -> "Drawings":
        arrays, info, bulk = outcome.arrays, outcome.info, outcome.bulk
        prompt = {n.removeprefix(_PROMPT): a for n, a in bulk.items() if n.startswith(_PROMPT)}
        samples = [
            Drawing(
                [stored for n, stored in bulk.items() if n.startswith(f"latents/{number}/")],
                arrays[f"logprobs/{number}"],
                Picture(arrays[f"image/{number}"].tobytes()),
                **fields,
            )
            for number, fields in enumerate(info["samples"])
        ]
        return cls(
            info["row"], info["curves"], prompt, info["first_step"], samples, bulk.get("example")
        )

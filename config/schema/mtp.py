"""The `mtp` section."""

from dataclasses import dataclass
from typing import Annotated

from .keys import EVAL, FIXED, RESUME, SCALE, Bounds


@dataclass(frozen=True)
class Mtp:
    """Training the model's [multi-token head](mtp.md), and speculating with it."""

    train: Annotated[bool, FIXED] = False
    """Train the head beside the policy, whose own updates stay as they would be without it."""
    lr_scale: Annotated[float, Bounds(ge=0)] = 10.0
    """The head's learning rate, as a multiple of `trainer.lr`."""
    draft_tokens: Annotated[int, Bounds(ge=0, le=8), RESUME | SCALE | EVAL] = 2
    """How many tokens the head drafts for each decoding step. With 0 it only trains."""
    max_sequences: Annotated[int, Bounds(ge=1, le=1024), RESUME | SCALE | EVAL] = 32
    """A worker speculates only while it decodes at most this many sequences."""

    @property
    def drafts(self) -> int:
        """`draft_tokens`, or 0 in a run without the head."""
        return self.draft_tokens if self.train else 0

"""SFT: the policy's own loss on the chunk of actions that follows each frame of a data set."""

from collections.abc import Iterable, Sequence
from functools import cache, partial
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ...data.robots.demonstrations import Demonstration, Demonstrations
from ...data.robots.rows import Frame
from ...data.store import Row
from ...tracking.log import Record
from ..metrics.sums import LossSums, summed
from ..uniform import UniformRows
from .learner import RobotLearner

EVALUATED_FRAMES = 2048
_demonstrations = cache(Demonstrations)


class SeededFrame(NamedTuple):
    data: Path
    """The run's prepared rows."""
    frame: Frame
    seed: int
    """It fixes a flow's time and its noise."""


class RobotRows(UniformRows):
    def example(self, row: Row, seed: int) -> SeededFrame:
        return SeededFrame(self.recorder.run.data, Frame.of(row), seed)

    def evaluate(self, step: int, items: Iterable[Row]) -> Record:
        """Neighbouring frames are much alike, so a sample will do. It is the same at each step."""
        order = np.random.default_rng(0).permutation(self.recorder.run.facts.rows["eval"])
        return super().evaluate(step, compress(items, order < EVALUATED_FRAMES))


class ImitatingLearner(RobotLearner):
    """Each rank reads and decodes its own frames."""

    def _loss(self, batch: list[SeededFrame], divisor: int) -> tuple[torch.Tensor, LossSums]:
        folder = self.model.folder
        if not batch:
            actions = np.zeros((folder.chunk, folder.action_size), np.float32)
            seen, is_padding = dict(folder.blank_observation()), np.zeros(folder.chunk, bool)
            blank = Demonstration(seen, "", actions, is_padding)
            return 0 * self._imitate([blank], [0]).sum(), LossSums()
        (data, *_), frames, seeds = zip(*batch, strict=True)
        shown = _demonstrations(data).read(frames, folder.chunk)
        return summed(self._imitate(shown, seeds), divisor)

    def _imitate(self, shown: list[Demonstration], seeds: Sequence[int]) -> torch.Tensor:
        observations, instructions, actions, is_padding = zip(*shown, strict=True)
        inputs = self.model.inputs(observations, instructions)
        loss = partial(self.model.imitation_loss, inputs, np.stack(actions), np.stack(is_padding))
        return self.engine(partial(loss, seeds))

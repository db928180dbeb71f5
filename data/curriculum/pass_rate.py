"""The order that prefers prompts which the policy sometimes passes and sometimes fails."""

import base64
import zlib
from typing import Any

from ...config.schema import Config
from ..order import derive_seed, row_of
from .orders import Place, RowOrder

_UNSEEN, _WORTHLESS, _FULL = 0, 1, 255
_FULL_FROM = 0.5  # of the typical deviation
_FADING = 0.75  # what a flat group leaves of the worth, since a useful row has some by chance
_USEFUL_FROM = 0.1
_GAP_STEPS = 8
_SCALE_DECAY = 0.99
_MOST_OVER_SCALE = 4


class ByPassRate(RowOrder):
    """Goes through the shuffled epochs, and skips most of the rows that teach nothing.

    A row takes its turn with its *worth* as the chance. That goes by the standard deviation of its
    groups' rewards, which for rewards of 0 and 1 and a pass rate p is sqrt(p (1 - p)), and which
    unlike a pass rate also means something for other rewards. All rows with a clear gradient have
    the full worth, since favouring p = 1/2 would starve the hardest rows that can be learnt.

    A row may also get chances to return within its epoch, for sets too large for a second one. A
    draw costs the same for any number of rows, and a row costs one byte.
    """

    def __init__(self, config: Config, rows: int, seed: int, memory: Any) -> None:
        super().__init__(config, rows, seed, memory)
        self._settings = config.data.pass_rate
        # By the time that a row may return, the outcome of its last ticket has come in.
        steps = max(_GAP_STEPS, config.rollout.max_staleness + 2)
        self._gap = steps * config.trainer.prompts_per_step
        self._levels, self._sum, self._sum_of_squares = bytearray(rows), 0.0, 0.0
        if memory:
            self._levels = bytearray(zlib.decompress(base64.b64decode(memory["levels"])))
            self._sum, self._sum_of_squares = memory["sums"]
        self._repeated = 0

    def next(self, place: Place) -> tuple[int | None, Place]:
        passed, returns = place
        if returns:
            turn, after = passed - 1 - returns * self._gap, Place(passed, returns - 1)
        else:
            turn, after = (
                passed,
                Place(passed + 1, min(self._settings.returns, passed // self._gap)),
            )
        if turn < 0:  # a resume has widened the gap
            return None, after
        worth = self._worth(row := row_of(turn, self.rows, self.seed))
        if returns:
            chance = worth or 0.0
        else:
            chance = 1.0 if worth is None else max(worth, self._settings.least_chance)
        coin = derive_seed("pass_rate", self.seed, passed, returns) / (1 << 62)
        return (row if coin < chance else None), after

    def observe(self, row: int, spread: float) -> None:
        worth = 0.0
        if spread * spread:
            # The typical deviation is the mean weighted by itself, so that groups which differ only
            # by a small penalty hardly count. One huge reward must not make all others look small.
            if self._sum:
                spread = min(spread, _MOST_OVER_SCALE * self._sum_of_squares / self._sum)
            self._sum = _SCALE_DECAY * self._sum + spread
            self._sum_of_squares = _SCALE_DECAY * self._sum_of_squares + spread * spread
            worth = min(1.0, spread / (_FULL_FROM * self._sum_of_squares / self._sum))
        if (before := self._worth(row)) is not None:
            worth = max(worth, _FADING * before)
            self._repeated += 1
        self._levels[row] = _level(worth)

    def take_metrics(self) -> dict[str, float]:
        seen = self.rows - self._levels.count(_UNSEEN)
        useful = len(self._levels.translate(None, bytes(range(_level(_USEFUL_FROM)))))
        repeated, self._repeated = self._repeated, 0
        return {"seen_rows": seen, "useful_rows": useful, "repeated_prompts": repeated}

    def memory(self) -> Any:
        levels = base64.b64encode(zlib.compress(self._levels, 1)).decode()
        return {"levels": levels, "sums": [self._sum, self._sum_of_squares]}

    def _worth(self, row: int) -> float | None:
        level = self._levels[row]
        return None if level == _UNSEEN else (level - _WORTHLESS) / (_FULL - _WORTHLESS)


def _level(worth: float) -> int:
    """It rounds down, so that a worth which keeps fading reaches 0."""
    return _WORTHLESS + int(worth * (_FULL - _WORTHLESS))

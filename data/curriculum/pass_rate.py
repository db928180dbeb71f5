"""The order that prefers prompts which the policy sometimes passes and sometimes fails."""

import base64
import zlib
from typing import Any

from ...config.schema import Config
from ..order import derive_seed, row_of
from .orders import Place, RowOrder

_UNSEEN, _WORTHLESS, _FULL = 0, 1, 255
_FULL_FROM, _FADING, _FLAT_BELOW = 0.5, 0.75, 0.1
_GAP_STEPS = 8
_SCALE_DECAY = 0.99
_MOST_OVER_SCALE = 4


class ByPassRate(RowOrder):
    """Goes through the shuffled epochs, skips rows that teach nothing, and repeats those that do.

    A row's *worth*, from 0 to 1, is the recent standard deviation of its groups' rewards, over that
    of the set's typical group. With rewards of 0 and 1 and a pass rate p, that deviation is
    sqrt(p (1 - p)). Unlike a pass rate, it also means something for any other rewards.

    A row takes its turn with its worth as the chance. It then has some chances to return within the
    epoch, or a set too large for a second epoch would gain nothing. A draw costs the same for any
    number of rows, and a row costs one byte.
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
        self._observed = self._new = 0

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
        self._levels[row] = _level(worth)
        self._observed, self._new = self._observed + 1, self._new + (before is None)

    def take_metrics(self) -> dict[str, float]:
        seen = self.rows - self._levels.count(_UNSEEN)
        useful = len(self._levels.translate(None, bytes(range(_level(_FLAT_BELOW)))))
        metrics = {"seen_rows": seen, "useful_rows": useful}
        repeated = {"repeated_prompts": self._observed - self._new}
        self._observed = self._new = 0
        return {**metrics, **repeated}

    def memory(self) -> Any:
        levels = base64.b64encode(zlib.compress(self._levels, 1)).decode()
        return {"levels": levels, "sums": [self._sum, self._sum_of_squares]}

    def _worth(self, row: int) -> float | None:
        level = self._levels[row]
        return None if level == _UNSEEN else (level - _WORTHLESS) / (_FULL - _WORTHLESS)


def _level(worth: float) -> int:
    """It rounds down, so that a worth which keeps fading reaches 0."""
    return _WORTHLESS + int(worth * (_FULL - _WORTHLESS))

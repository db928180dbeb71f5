"""Which row each ticket stands for: `mixture` chooses a data set, and a `RowOrder` its next row.

Only the trainer's first rank draws rows. It names them in the blocks that it opens, and each
checkpoint records where the curriculum stood after the last ticket that was consumed.
"""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from ...config.schema import Config
from ..order import derive_seed
from ..store import Summary
from . import mixture
from .orders import FileOrder, Place, RowOrder, Shuffled
from .pass_rate import ByPassRate

_ORDERS: dict[str, type[RowOrder]] = {
    "shuffled": Shuffled,
    "file": FileOrder,
    "pass_rate": ByPassRate,
}


@dataclass(frozen=True)
class _Position:
    """Where the curriculum stands once it has drawn `row` of the data set at the index `last`."""

    places: tuple[Place, ...]
    credits: tuple[mixture.Credit, ...]
    last: int | None = None
    row: int = 0


class Curriculum:
    """It draws ahead of training, so it keeps the position after each ticket that is still open."""

    def __init__(self, config: Config, summary: Summary, state: dict[str, Any]) -> None:
        """`state` is what `state()` gave, perhaps with other data sets, or else empty."""
        self._data, self._saved = config.data, state.get("sets", {})
        self._sets = summary.training_sets(apart=config.data.has_weights)
        self._firsts = [0, *accumulate(each.rows for each in self._sets)]
        self._kind = _ORDERS[config.data.order]
        saved = [self._saved.get(each.id, {}) for each in self._sets]
        # A set keeps the shuffle of the index that it first had, wherever it moves in the list.
        self._salts = [record.get("salt", index) for index, record in enumerate(saved)]
        seeds = (derive_seed(config.seed, salt) if salt else config.seed for salt in self._salts)
        self._orders = [
            self._kind(config, each.rows, seed, record.get("memory"))
            for each, seed, record in zip(self._sets, seeds, saved, strict=True)
        ]
        ids = [each.id for each in self._sets]
        self._consumed = _Position(
            tuple(Place(*record.get("place", ())) for record in saved),
            tuple(mixture.Credit(*record.get("credit", ())) for record in saved),
            ids.index(state["last"]) if state.get("last") in ids else None,
        )
        self._open = deque[_Position]()
        self._weighed: tuple[int, list[int]] | None = None

    def draw(self, step: int) -> int:
        """Return the row of the next ticket, which `step` is expected to train on."""
        position = self._open[-1] if self._open else self._consumed
        places, weights = list(position.places), self._weights(step, position)
        index, credits = mixture.choose(weights, position.credits)
        while True:
            row, places[index] = self._orders[index].next(places[index])
            if row is not None:
                break
            if not self._data.has_weights:  # or the set keeps its turn, as it was promised a share
                index, credits = mixture.choose(weights, credits)
        self._open.append(_Position(tuple(places), credits, index, row))
        return self._firsts[index] + row

    def consume(self, spreads: Sequence[float | None]) -> dict[str, float]:
        """Move past the oldest open tickets, once they have been trained on. Returns metrics.

        `spreads` has the standard deviation of each ticket's rewards, or None if it had none.
        """
        drawn = Counter[int]()
        for spread in spreads:
            self._consumed = position = self._open.popleft()
            assert position.last is not None
            drawn[position.last] += 1
            if spread is not None:
                self._orders[position.last].observe(position.row, spread)
        metrics, is_mixture = dict[str, float](), len(self._sets) > 1
        for index, (each, place) in enumerate(zip(self._sets, self._consumed.places, strict=True)):
            own = {"epochs": place.passed / each.rows} | self._orders[index].take_metrics()
            if is_mixture:
                own["prompt_share"] = drawn[index] / len(spreads)
                own = {f"{name}_on/{each.name}": value for name, value in own.items()}
            metrics |= own
        return metrics

    def state(self) -> dict[str, Any]:
        """What a checkpoint holds. A set that has left keeps its record, in case it comes back."""
        position = self._consumed
        records = {
            each.id: {
                "salt": self._salts[index],
                "place": position.places[index],
                "credit": position.credits[index],
                "memory": self._orders[index].memory(),
            }
            for index, each in enumerate(self._sets)
        }
        last = None if position.last is None else self._sets[position.last].id
        return {"sets": self._saved | records, "last": last}

    def _weights(self, step: int, position: _Position) -> list[int]:
        if self._kind.joins_sets and not self._data.has_weights:
            current = position.last or 0
            if position.last is not None:
                has_ended = position.places[current].passed % self._sets[current].rows == 0
                current = (current + has_ended) % len(self._sets)
            return mixture.whole([index == current for index in range(len(self._sets))])
        if self._weighed is None or self._weighed[0] != step:
            weights: list[float] = [each.rows for each in self._sets]
            if self._data.has_weights:
                weights = [source.weight_in(step) for source in self._data.train]
            self._weighed = step, mixture.whole(weights)
        return self._weighed[1]


def state_in_format_1(summary: Summary, tickets: int) -> dict[str, Any]:
    """The state after so many tickets of a run whose checkpoints record only that number."""
    if not summary.mixture:
        return {}
    sets = summary.training_sets(apart=False)
    shares = mixture.after(tickets, mixture.whole([weight for _, weight in summary.mixture]))
    records = {
        each.id: {"salt": index, "place": [passed], "credit": credit}
        for index, (each, (passed, credit)) in enumerate(zip(sets, shares, strict=True))
    }
    return {"sets": records}

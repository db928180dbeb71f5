"""Whether the rewards fit the rows: found on the login node, not as a flat curve a night later."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from ..config.errors import BadInput, suggest
from ..config.schema import Config, Reward
from ..data.columns import is_empty
from ..data.store import Row, Rows
from .batch import Builtin
from .builtin import builtins_of, check_medium

_MOST_SOURCES = 1000


def applies(reward: Reward, row: Row) -> bool:
    """Return whether the reward's `sources`, if it has any, name the row's set or data source."""
    return not reward.sources or row.data_set in reward.sources or row.data_source in reward.sources


class RewardCheck:
    """Checks that some reward applies to each row, and that the built-in ones can score it.

    It is the `RowCheck` that the commands hand to `prepare`.
    """

    def __init__(self, config: Config) -> None:
        self._config, self._rewards = config, config.all_rewards
        builtins = [builtin for c in config.reward_lists.values() for builtin in builtins_of(c)]
        self._builtins = dict(zip(self._rewards, builtins, strict=True))
        if config.algorithm.is_offline:
            self._rewards = {}
        else:
            check_medium(config, config.medium)
        self._unseen_sources = {name for each in self._rewards.values() for name in each.sources}
        self._seen_sources: dict[str, None] = {}
        self._warnings: dict[str, str] = {}
        self._warned = Counter[str]()

    def check(self, row: Row, where: str, why_no_answer: Callable[[Row], str]) -> None:
        """Raise BadInput if the rewards cannot score the row, which `where` locates."""
        sources = dict.fromkeys([row.data_set, row.data_source])
        self._unseen_sources -= sources.keys()
        if len(self._seen_sources) < _MOST_SOURCES:
            self._seen_sources |= sources
        for use in self._config.uses_of(row.set_key) if self._rewards else ():
            needs_reward = use.for_set(row.set_key).depends_on_rewards
            if needs_reward and not any(applies(reward, row) for reward in use.rewards):
                named = " or ".join(map(repr, sources))
                advice = f"Add {named} to the sources of one in {use.rewards_key}."
                raise BadInput(f"{where}: no reward applies. {advice}")
        for key, builtin in self._builtins_for(row).items():
            is_scalar = isinstance(row.answer, str | int | float) and row.answer == row.answer
            if builtin.needs_answer and (is_empty(row.answer) or not is_scalar):
                raise BadInput(f"{where}: {why_no_answer(row)}")
            try:
                warning = builtin.check(row)
            except BadInput as error:
                raise BadInput(f"{where}: {error}") from None
            if warning:
                self._warnings.setdefault(key, f"{where}: {warning}")
                self._warned[key] += 1

    def check_prepared(self, splits: Iterable[Rows], all_used: bool = True) -> None:
        """Check rows that were prepared under other rewards, as for a resume or an evaluation."""
        for rows in splits:
            for row in map(rows.__getitem__, range(len(rows))):
                self.check(row, f"row {row.number} of {row.data_set}", lambda _: "it has no answer")
        if all_used:
            self.check_all_used()

    def check_all_used(self) -> None:
        """After the last row, raise BadInput if a reward names a source that no row has."""
        for key, reward in self._rewards.items():
            for name in self._unseen_sources.intersection(reward.sources):
                raise BadInput(
                    f"{key}.sources: no data set or data_source is called {name!r}. "
                    + suggest(name, self._seen_sources)
                )

    def readings(self, rows: Iterable[Row]) -> list[dict[str, Any]]:
        """Return how the built-in rewards understand these rows' answers."""
        return [
            {"data_set": row.data_set, "reward": self._rewards[key].fn}
            | {"answer": row.answer, "read_as": text}
            for row in rows
            for key, builtin in self._builtins_for(row).items()
            if (text := builtin.reading(row))
        ]

    def warnings(self) -> list[str]:
        """Return each reward's first warning, with the number of rows that it warned of."""
        return [f"{text} ({self._warned[k]:,} such rows)" for k, text in self._warnings.items()]

    def _builtins_for(self, row: Row) -> dict[str, Builtin]:
        """Return the built-in rewards that may score the row, by their keys."""
        lists = tuple(use.rewards_key for use in self._config.uses_of(row.set_key))
        return {
            key: builtin
            for key, reward in self._rewards.items()
            if (builtin := self._builtins[key]) and key.startswith(lists) and applies(reward, row)
        }

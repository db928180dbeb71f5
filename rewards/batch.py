"""What one call of a reward gets and gives."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from ..config.errors import BadInput
from ..data.store import Row
from ..models.chat.thoughts import final_reply
from ..runtime.user_code import explain
from .outage import looks_like_outage


@dataclass(frozen=True)
class Batch:
    """The completions of one row."""

    row: Row
    texts: list[str]
    token_ids: list[list[int]]
    step: int = 0
    conversations: list[list[dict[str, Any]]] | None = None
    """Of episodes, whose `texts` are their last replies."""
    starts: list[int] = field(default_factory=list)
    """Where in each the model first speaks."""
    truncated: list[bool] = field(default_factory=list)
    """Whether a limit cut each text off. It is empty where all have ended."""


@dataclass
class Result:
    values: list[float | None]
    """None where the reward does not apply, and NaN where it failed."""
    errors: dict[int, str] = field(default_factory=dict)
    details: dict[str, list[Any]] = field(default_factory=dict)
    """What else the function reports on each completion."""
    is_outage: bool = False
    """An error looks like that of a service that is down."""

    @classmethod
    def per_completion(cls, count: int, score: Callable[[int], Any]) -> "Result":
        """A failure costs only its own completion."""
        result = cls([math.nan] * count)
        for index in range(count):
            try:
                result.put(index, score(index))
            except (Exception, SystemExit) as error:
                result.errors[index] = explain(error)
                result.is_outage |= looks_like_outage(error)
        return result

    def put(self, index: int, value: Any) -> None:
        if isinstance(value, dict) and "score" in value:  # verl's
            for name in value.keys() - {"score"}:
                self.details.setdefault(str(name), [None] * len(self.values))[index] = value[name]
            value = value["score"]
        if value is not None and (isinstance(value, str) or not hasattr(value, "__float__")):
            raise BadInput(f"it must give a number or None, not {value!r:.200}")
        if value is not None and not math.isfinite(value):
            raise BadInput(f"it gave {float(value)}")
        self.values[index] = None if value is None else float(value)


class Builtin:
    """A dataclass whose fields are the config's `args`. Making one is cheap."""

    needs_answer = False
    dedicated_processes: ClassVar[int | None] = None

    def check(self, row: Row) -> str | None:
        """On the login node. Raises BadInput for a row that it cannot score, or gives a doubt."""
        return None

    def reading(self, row: Row) -> str | None:
        """How it understands the row's answer, in words, for `check` to show."""
        return None

    def start(self, deadline_seconds: float) -> None:
        """In the process that scores."""

    def extra_seconds(self, count: int) -> float:
        """Time that the completions themselves may use up, beyond the call's deadline."""
        return 0.0

    def __call__(self, batch: Batch) -> Result:
        def score(place: int) -> float | None:
            has_ended = not (batch.truncated and batch.truncated[place])
            return self.score(batch.texts[place], batch.row, has_ended)

        return Result.per_completion(len(batch.texts), score)

    def score(self, text: str, row: Row, has_ended: bool = True) -> float | None:
        raise NotImplementedError


def after_thinking(text: str, row: Row) -> str:
    """Nothing, if the thought never ends."""
    return final_reply(text, row.is_thinking)

"""What every copy of a run is made from: its new records as they come, and its config's values."""

import math
import re
import sys
from collections.abc import Iterator

from ..config.load import flatten
from ..config.schema import Config
from ..protocol.run.attempt import Attempt
from .log import Record, Tail

LIVE = ("reward", "eval_reward", "loss", "eval_loss", "tokens_per_second", "samples_per_second")
"""The metrics that show under `live/` at once, where the others must wait for a checkpoint."""
MARKERS = ("eval_loss", "eval_reward", "attempt")
"""The first of these that a record has tells its kind. A step has one record of each at most."""
_USERS_TEXT = re.compile(r"prompt_template|system_prompt|args\.|command|^cluster\.(setup|env)")

Attempts = list[tuple[Attempt, float]]
"""As `history.surviving_attempts` returns them."""


class Feed:
    """Follows the metrics through restarts, and reads each line of the logs once."""

    def __init__(self) -> None:
        self.last_steps: dict[int, float] = {}
        """For each attempt that has been read, the last step that survived at the time."""
        self._tails: dict[int, Tail] = {}
        self._held: list[tuple[int, Record]] = []

    def records(self, attempts: Attempts) -> Iterator[tuple[int, Record]]:
        """Yield the surviving records that were held, then the new ones, each with its attempt."""
        before, self.last_steps = self.last_steps, {a.number: last for a, last in attempts}
        held, self._held = self._held, []
        yield from ((n, each) for n, each in held if each["step"] <= self.last_steps.get(n, -1))
        for attempt, last in attempts:
            # A rewind to a checkpoint that had been given up brings steps back.
            if (number := attempt.number) not in self._tails or last > before.get(number, -1):
                self._tails[number] = Tail(attempt.metrics)
            elif last == before[number] < math.inf:
                continue  # it had ended when it was last read
            records = self._tails[number].records("step", "time")
            yield from ((number, record) for record in records if record["step"] <= last)

    def hold(self, number: int, record: Record) -> None:
        """Have a record that awaits a checkpoint come again, unless a restart rolls it back."""
        self._held.append((number, record))

    def reread_damaged_logs(self) -> None:
        """On NFS, a line that showed as NULs may have been filled in since."""
        for number in [number for number, tail in self._tails.items() if tail.has_skipped]:
            del self._tails[number]


def marker_of(record: Record) -> str:
    return next((name for name in MARKERS if name in record), "attempt")


def points_of(record: Record) -> dict[str, float]:
    """A record's finite numbers. Its marker comes last, so whoever has that has them all."""
    names = [*(n for n in record if n not in ("step", "time", *MARKERS)), marker_of(record)]
    return {name: record[name] for name in names if is_finite(record.get(name))}


def is_finite(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) <= sys.float_info.max


def parameters(config: Config, with_text: bool) -> dict[str, object]:
    """The config by dotted key. Templates, arguments, commands and variables count as text."""
    return {
        key: value
        for key, value in flatten(config).items()
        if with_text or isinstance(value, int | float) or not _USERS_TEXT.search(key)
    }

"""Noticing rewards that waste the run: those that mostly fail, and those that teach nothing."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable

from ..config.errors import Fatal
from ..config.schema import Config
from ..data.group import FLAT
from ..protocol.tickets import Outcome
from ..tracking.log import Record

_RECENT_PROMPTS, _FEWEST_PROMPTS, _MOST_FAILURES = 64, 32, 0.8
_STEPS_TO_WARN = 10
_WARNINGS = {
    "no_variance_share": "most prompts' completions all got the same reward, which teaches "
    "nothing. The task is learnt, too hard, or wrongly scored.",
    "truncated_share": "most completions were cut off. Raise rollout.max_new_tokens.",
}


class RewardWatch:
    def __init__(self, config: Config, warn: Callable[[str, str], None]) -> None:
        self._warn, self._group_size = warn, config.rollout.group_size
        self._steps_to_warn = min(_STEPS_TO_WARN, config.trainer.steps)
        compares = config.rollout.group_size > 1 and not config.distill.teachers
        self._warnings = {
            n: text for n, text in _WARNINGS.items() if compares or "variance" not in n
        }
        self._failed = defaultdict[str, deque[int]](lambda: deque(maxlen=_RECENT_PROMPTS))
        self._bad_steps = Counter[str]()

    def check(self, step: int, outcomes: list[Outcome]) -> None:
        """Each reward on its own, since one for a small source would hide among the rest."""
        for outcome in outcomes:
            failed = outcome.info.get("failed", {})
            if error := outcome.info.get("error") or (outcome.dropped != FLAT and outcome.dropped):
                topic = ",".join(name for name, count in failed.items() if count)
                self._warn(f"step {step}: {error}", f"samples {topic}")
            for name, count in failed.items():
                (recent := self._failed[name]).append(count)
                share = sum(recent) / (len(recent) * self._group_size)
                if count and len(recent) >= _FEWEST_PROMPTS and share > _MOST_FAILURES:
                    what = name if name == "environment" else f"reward {name}"
                    raise Fatal(
                        f"the {what} failed for {share:.0%} of the samples of its last "
                        f"{len(recent)} prompts. At last, {error}"
                    )

    def look_at(self, row: Record) -> None:
        for metric, text in self._warnings.items():
            self._bad_steps[metric] = self._bad_steps[metric] + 1 if row[metric] > 0.5 else 0
            if self._bad_steps[metric] == self._steps_to_warn:
                self._warn(f"for {self._steps_to_warn} steps, {text}", metric)

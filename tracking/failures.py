"""Whether so many samples lack a reward that the rest no longer speak for the model.

Rewards mostly fail on bad completions, such as those that cannot be parsed. Leaving those out would
flatter every mean, and would never push them down. So only a rare few may be left out.
"""

from collections import defaultdict, deque

from ..config.references import reward_names
from ..config.schema import Config
from ..data.group import DECLINED, SIMULATOR, Failures

# Without `on_failure`, a reward may fail on this share of the recent prompts' samples.
RARE_SHARE, _FEWEST_FAILING_PROMPTS, RECENT_PROMPTS = 0.02, 4, 1024
# With it, the run only stops if the reward nearly always fails.
_NEARLY_ALWAYS, _FEWEST_PROMPTS, _LATEST_PROMPTS = 0.8, 32, 64
_MOST_SKIPPED_ROWS = 0.25


class FailureWatch:
    """Counts recent failures for each reward apart, or one for a small source would be hidden."""

    def __init__(self, config: Config, samples: int) -> None:
        """`samples` is the number of completions of each prompt."""
        self._samples = samples
        pairs = enumerate(zip(reward_names(config), config.rewards, strict=True))
        key = self._rewards_key = config.rewards_key
        self._keys = {name: f"{key}.{i}" for i, (name, r) in pairs if r.on_failure is None}
        self._keys |= {key: key for key, e in config.environments.items() if e.on_failure is None}
        self._subjects = {key: f"{key} failed" for key in config.environments}
        self._subjects |= {
            DECLINED: "no reward gave a value",
            "environment": "the environment failed",
            SIMULATOR: "the simulator failed",
        }
        self._recent = defaultdict[str, deque[int]](lambda: deque(maxlen=RECENT_PROMPTS))
        self._last_error: dict[str, str] = {}
        self.declines_completions = config.rollout.group_size == 1
        """Whether rewards have given None for only some of a prompt's completions. If not, None
        marks whole rows to skip, as in TRL's rewards, and skipping a row biases no mean."""

    def add(self, failures: Failures) -> None:
        """Count the failures among one prompt's samples."""
        self.declines_completions |= 0 < failures.counts.get(DECLINED, 0) < self._samples
        for name, count in failures.counts.items():
            self._recent[name].append(count)
        self._last_error |= failures.errors

    def verdict(self) -> str | None:
        """Say why the run must stop, or return None if it may go on."""
        for name, recent in self._recent.items():
            counts = list(recent)
            if name == DECLINED:
                limit = RARE_SHARE if self.declines_completions else _MOST_SKIPPED_ROWS
                advice = "If None stands for a wrong answer, say what that is worth with"
                advice += f" {self._rewards_key}.N.on_failure=0."
                verdict = self._beyond(limit, name, counts, advice)
            elif name in self._keys:
                advice = "Mend it, or say what such a sample is worth with"
                advice += f" {self._keys[name]}.on_failure=0."
                verdict = self._beyond(RARE_SHARE, name, counts, advice)
            elif len(counts) >= _FEWEST_PROMPTS:
                advice = "That is too many for on_failure to stand in for."
                verdict = self._beyond(_NEARLY_ALWAYS, name, counts[-_LATEST_PROMPTS:], advice)
            else:
                continue
            if verdict:
                return verdict
        return None

    def _beyond(self, limit: float, name: str, counts: list[int], advice: str) -> str | None:
        """A message if more than `limit` of the samples failed. `counts` is by prompt."""
        share = sum(counts) / (len(counts) * self._samples)
        if share <= limit or sum(map(bool, counts)) < _FEWEST_FAILING_PROMPTS:
            return None
        subject = self._subjects.get(name, f"the reward {name} failed")
        return (
            f"{subject} for {share:.0%} of the samples of "
            f"the last {len(counts)} prompts. {advice} At last, {self._last_error[name]}"
        )

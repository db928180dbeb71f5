"""What a run has recorded: its metrics and its samples, and whether its files are whole."""

import math
from collections.abc import Iterator

from ..config.errors import BadInput, suggest
from ..config.references import EPISODE_REWARDS, reward_names
from ..protocol.run.directory import Run
from ..tracking import history
from ..tracking.log import Record
from ..tracking.verify import find_problems


def metrics(run: Run) -> list[Record]:
    """Return a row for each step, without those that a restart rolled back."""
    return history.metrics(run)


def samples(
    run: Run,
    steps: tuple[float, float] = (0, math.inf),
    min_reward: float | None = None,
    max_reward: float | None = None,
    reward: str | None = None,
) -> Iterator[Record]:
    """Yield the training samples that `tracking.samples` kept, within inclusive bounds.

    The bounds on the reward apply to the weighted sum, or to the function that `reward` names.
    """
    if reward is not None and reward not in (names := _reward_names(run)):
        raise BadInput(f"--reward: the run has no reward {reward!r}. {suggest(reward, names)}")
    low = -math.inf if min_reward is None else min_reward
    high = math.inf if max_reward is None else max_reward

    def is_wanted(sample: Record) -> bool:
        value = sample["rewards"].get(reward) if reward else sample["reward"]
        return value is not None and low <= value <= high

    return history.samples(run, is_wanted, steps)


def _reward_names(run: Run) -> set[str]:
    """This is slow for a run that has been resumed often, since it loads every config."""
    configs = [submission.config for submission in run.submissions()]
    names = {name for config in configs for name in reward_names(config)}
    if any(config.environments for config in configs):
        names.update(EPISODE_REWARDS)
    return names


def verify(run: Run, quick: bool = False) -> list[str]:
    """Check every file that the run needs, and that each prompt was trained on once.

    Returns a line for each problem, which ends with what can still be done. With `quick`,
    large files are not hashed.
    """
    return list(find_problems(run, quick))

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
    names = {name for submission in run.submissions() for name in reward_names(submission.config)}
    if run.submissions()[0].config.environment.is_on:
        names.update(EPISODE_REWARDS)
    if reward is not None and reward not in names:
        raise BadInput(f"--reward: the run has no reward {reward!r}. {suggest(reward, names)}")
    low = -math.inf if min_reward is None else min_reward
    high = math.inf if max_reward is None else max_reward

    def is_wanted(sample: Record) -> bool:
        value = sample["rewards"].get(reward) if reward else sample["reward"]
        return value is not None and low <= value <= high

    return history.samples(run, is_wanted, steps)


def verify(run: Run, quick: bool = False) -> list[str]:
    """Check every file that the run needs, and that each prompt was trained on once.

    Returns a line for each problem, which ends with what can still be done. With `quick`,
    large files are not hashed.
    """
    return list(find_problems(run, quick))

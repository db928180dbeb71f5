"""Whether a sample is right, for pass@k. The weighted sum cannot say: a small penalty for length
would fail every right answer, and a bonus for format could pass a wrong one."""

import re
from typing import Any

from ..config.references import all_reward_names, reward_names
from ..config.schema import Config
from ..config.schema.robot import SUCCESS

_CHECKERS = ("math", "exact", "multiple_choice", "code")
_SHAPERS = ("format", "length")
_SAYS_STYLE = re.compile("format|penalty|punish")
_SAYS_RIGHT = re.compile(r"correct|accura|(^|_)acc($|_)|answer|solve|pass|success|exact|verif")
_ROUNDING = 1e-9


def deciding_rewards(config: Config) -> list[str]:
    """The rewards that may say right or wrong, the likeliest first.

    For each sample, the first of them that gave it a value decides. The order is: built-in
    checkers, the environment, names that suggest correctness, other names, turns, and style.
    """
    if named := _named(config):
        return named
    ranked = []
    for name, reward in zip(reward_names(config), config.rewards, strict=True):
        if reward.fn in _CHECKERS:
            order = 0
        elif reward.fn in _SHAPERS or _SAYS_STYLE.search(name.lower()) or reward.weight < 0:
            order = 5
        else:
            order = 2 if _SAYS_RIGHT.search(name.lower()) else 3
        ranked.append((order, -reward.weight, name))
    if any(environment.scores_itself for environment in config.environments.values()):
        ranked += [(1, 0, "environment"), (4, 0, "turns")]
    return [name for *_, name in sorted(ranked, key=lambda each: each[:2])]


def has_checker(config: Config) -> bool:
    """Whether a sample that does not pass is known to be wrong, whatever the rewards' scale."""
    return bool(_named(config)) or any(reward.fn in _CHECKERS for reward in config.rewards)


def passes(deciding: list[str], rewards: dict[str, float | None], details: dict[str, Any]) -> bool:
    """Whether the first of the `deciding` rewards that scored a sample gave it at least 1."""
    for name in deciding:
        if (value := rewards.get(name)) is not None:
            accuracy = details.get(f"{name}/acc")  # verl's functions give it beside their score
            return reaches(accuracy if isinstance(accuracy, float) else value, 1.0)
    return False


def reaches(reward: float | None, threshold: float) -> bool:
    """Whether a reward is at least `threshold`, allowing for rounding."""
    return reward is not None and reward >= threshold - _ROUNDING


def _named(config: Config) -> list[str]:
    """`eval.pass_by` may name rewards of training, of evaluation, or of both."""
    named = [SUCCESS] if config.robot.simulator else config.eval.pass_by
    return [name for name in named if name in all_reward_names(config)]

"""The sections `rewards` and `reward_service`: what scores a sample, and where."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from .keys import NODES, REQUIRED, Bounds

BUILTIN_REWARDS = (
    "math", "exact", "regex", "multiple_choice", "format", "length", "code", "reward_model",
    "judge", "remote", "clip", "geneval", "ocr", "vision_judge",
)  # fmt: skip
MODEL_ARGS = {"reward_model": ("path",), "clip": ("path",), "geneval": ("path", "color_path")}
"""The `args` of built-in rewards that name a model, which submission freezes into the run."""


@dataclass(frozen=True)
class Reward:
    """One reward function: an entry of `rewards`."""

    fn: str = REQUIRED
    """A [built-in reward](rewards.md#built-in-rewards), `file.py:function` or `module:function`."""
    name: str | None = None
    """The name of its curve. Default: the function's."""
    weight: float = 1.0
    """A sample's reward is the weighted sum of all rewards that apply."""
    args: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments of the function."""
    sources: list[str] = field(default_factory=list)
    """Apply it only to these data sets, or to rows with this `data_source`. Default: to all."""
    timeout_seconds: Annotated[float, Bounds(gt=0, lt=1e9)] = 60.0
    """The time limit for one prompt's completions. A slower call is killed, and has failed."""
    on_failure: float | None = None
    """The value where it fails, or where it and all others give `None`. Without one,
    [more than a rare few](rewards.md#when-a-reward-fails) such samples stop the run."""
    processes: Annotated[int | None, Bounds(gt=0, lt=10**9)] = None
    """Give it this many processes of its own in each worker. Default: 1 for a built-in that runs
    a model, and 8 for one that asks a server. The others share one for each of the worker's CPUs,
    up to 8."""
    service: bool = False
    """Run it in [the reward service](reward-service.md), and not beside each worker. `processes`
    then counts those on each reward node, where by default the rewards share out the GPUs."""
    python: list[str] = field(default_factory=list)
    """The command of [another Python](reward-service.md#another-python-or-a-container) to run it
    in, such as `[/envs/ocr/bin/python]`. Default: slurmrl's own."""


@dataclass(frozen=True)
class RewardService:
    """The nodes that run the rewards which have `service: true`."""

    nodes: Annotated[int, NODES] = 1
    """How many there are. Each runs all of those rewards."""
    batch_size: Annotated[int, Bounds(ge=1, lt=10**9)] = 32
    """The most samples in one call of a reward. One prompt's samples are never divided."""

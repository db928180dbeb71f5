"""The `robot` section: where a robot policy acts, and how."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from .keys import EVAL, FIXED, RESUME, SCALE, Bounds

ROBOT_METHODS = ("sft", "grpo", "ppo")
SUCCESS = "success"
"""The name of an episode's one reward."""
DATA_SET_INFO = "meta/info.json"
"""The file by which a folder is known to hold a LeRobot data set."""
_COUNT = Bounds(ge=1, le=4096)


@dataclass(frozen=True)
class Robot:
    """Only a [robot policy](robots.md) has these."""

    simulator: Annotated[str | None, RESUME | EVAL] = None
    """Where the episodes are played: [`metaworld`, `libero`, `maniskill`,
    `gymnasium`](simulators.md), or the `file.py:function` that makes a Gymnasium environment.
    `sft` needs none."""
    simulator_python: Annotated[str | None, RESUME | EVAL] = None
    """A Python of the simulator's own, 3.9 or newer, which needs no slurmrl."""
    simulator_timeout_seconds: Annotated[float, Bounds(gt=0), RESUME | SCALE | EVAL] = 120
    """How long a reset or a chunk may take before its simulator counts as hung."""
    observations: Annotated[dict[str, str], RESUME | EVAL] = field(default_factory=dict)
    """The simulator's key for each of the policy's that it calls otherwise."""
    simulator_args: Annotated[dict[str, Any], RESUME | EVAL] = field(default_factory=dict)
    """The simulator's own settings."""
    simulators: Annotated[int, _COUNT, RESUME | SCALE | EVAL] = 8
    """Episodes that a worker plays at once."""
    max_steps: Annotated[int | None, Bounds(ge=1, le=10**6), RESUME | EVAL] = None
    """The simulator's steps after which an episode is cut off. Default: the task's own limit."""
    executed_steps: Annotated[int | None, _COUNT, EVAL] = None
    """How many of a chunk's actions are executed before the policy decides again, in the export
    too. Default: its `n_action_steps`."""
    denoising_steps: Annotated[int | None, Bounds(ge=1, le=1000), FIXED] = None
    """A flow's steps from noise to actions, in training, evaluation and the export. Default: the
    policy's own."""
    noise_level: Annotated[float, Bounds(gt=0, le=10)] = 0.5
    """How much [a flow explores](robot-policies.md#exploration), in its one noisy step."""
    train_backbone: Annotated[bool, FIXED] = False
    """Train all weights of [the backbone](robot-policies.md#what-trains) too."""
    micro_batch: Annotated[int | None, _COUNT] = None
    """Decisions, or frames of a data set, in one forward pass of one rank. Default: planned."""
    ratio: Annotated[Literal["action", "chunk"], RESUME] = "action"
    """[What has one probability ratio](robot-methods.md#the-loss): each number of an action, or all
    that was executed of a chunk."""

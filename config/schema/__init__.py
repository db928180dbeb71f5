"""Every config key, with its type, default, bounds and meaning, and the jobs that may change it.

Import the sections from here. A new seam adds a section in a file of its own, and a field to
`Config`. `keys.py` says how to declare a key, and scripts/config_reference.py writes the
reference. The schema is plain dataclasses, so that `--help` and `status` need not import pydantic.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Annotated, Any

from .data import Data, Model, Source
from .keys import EVAL, EXPORT, FIXED, REQUIRED, RESUME, SCALE, Bounds, Key, LaterJob
from .method import POLICY_LOSSES, Aggregation, Algorithm, Critic, Distill, ExtraLoss, Teacher
from .rewards import BUILTIN_REWARDS, Environment, Reward
from .rollout import Eval, Rollout
from .site import Cluster, Container, Tracking
from .trainer import Checkpoint, Lora, Trainer

__all__ = [
    "BUILTIN_REWARDS", "POLICY_LOSSES", "REQUIRED", "ROOT", "Aggregation", "Algorithm", "Bounds",
    "Checkpoint", "Cluster", "Config", "Container", "Critic", "Data", "Distill", "Environment",
    "Eval", "ExtraLoss", "Key", "LaterJob", "Lora", "Model", "Reward", "Rollout", "Source",
    "Teacher", "Tracking", "Trainer", "all_keys", "changeable_keys", "may_change",
]  # fmt: skip


@dataclass(frozen=True)
class Config:
    """A run's settings. It never changes: `with_values` and `with_derived` make another."""

    name: Annotated[str | None, EVAL | EXPORT] = None
    """The name of the job and of the MLflow run. Default: the config file's name."""
    run_dir: Annotated[str | None, FIXED] = None
    """Where the run lives, on a filesystem that all nodes share. Default: `runs/<name>-<time>`."""
    seed: Annotated[int, Bounds(ge=0), EVAL] = 0
    """Fixes the order of prompts, and the sampling of the transformers engine. It does not make
    vLLM's sampling repeatable."""
    model: Annotated[Model, FIXED] = field(default_factory=Model)
    data: Annotated[Data, FIXED] = field(default_factory=Data)
    rewards: Annotated[list[Reward], RESUME | EVAL] = field(default_factory=list)
    environment: Annotated[Environment, RESUME] = field(default_factory=Environment)
    algorithm: Annotated[Algorithm, RESUME] = field(default_factory=Algorithm)
    critic: Annotated[Critic, RESUME] = field(default_factory=Critic)
    distill: Annotated[Distill, RESUME] = field(default_factory=Distill)
    lora: Annotated[Lora, FIXED] = field(default_factory=Lora)
    trainer: Annotated[Trainer, RESUME] = field(default_factory=Trainer)
    rollout: Annotated[Rollout, RESUME] = field(default_factory=Rollout)
    eval: Annotated[Eval, RESUME] = field(default_factory=Eval)
    checkpoint: Annotated[Checkpoint, RESUME] = field(default_factory=Checkpoint)
    cluster: Annotated[Cluster, RESUME | SCALE | EVAL | EXPORT] = field(default_factory=Cluster)
    tracking: Annotated[Tracking, RESUME] = field(default_factory=Tracking)
    derived: dict[str, Any] = field(default_factory=dict)
    """Written into a run's config: the values that came from the method, the model or the machine.
    The run keeps them. A new run from that file works them out again, unless you edited them."""

    @property
    def has_rewards(self) -> bool:
        return bool(self.rewards) or self.environment.is_on

    @property
    def depends_on_rewards(self) -> bool:
        """Whether a reward must apply to every sample. An environment may score it instead."""
        return bool(self.rewards) and not self.environment.scores_itself

    def with_values(self, values: Mapping[str, Any]) -> "Config":
        """A copy with other values under some dotted keys, as in `{"rewards.0.weight": 2.0}`.

        A key may name a whole section. The values are not validated.
        """
        config = self
        for key, value in values.items():
            config = _replaced(config, key.split("."), value)
        return config

    def with_derived(self, values: Mapping[str, Any]) -> "Config":
        """Like `with_values`, for keys that the user left unset. `derived` records them."""
        return replace(self.with_values(values), derived={**self.derived, **values})


ROOT = Key("", Config)


def all_keys() -> list[str]:
    """The dotted keys that a user can set, for suggestions and the shell's completion."""
    return [key.name for key in ROOT.walk() if not key.is_section and key.name != "derived"]


def may_change(job: LaterJob, key: str) -> bool:
    """Whether `job` may give a dotted key another value than the run has."""
    return job in reduce(Key.child, key.split("."), ROOT).changed_by


def changeable_keys(job: LaterJob, section: Key = ROOT) -> Iterator[str]:
    """The keys that `job` may change, for a message. A whole section is written `name.*`."""
    for key in map(section.child, section.fields):
        if all(job in below.changed_by for below in key.walk()):
            yield f"{key.name}.*" if key.is_section else key.name
        else:
            yield from changeable_keys(job, key)


def _replaced(node: Any, path: list[str], value: Any) -> Any:
    """A copy of a section, list or dict in which `path` leads to `value`."""
    if not path:
        return value
    name, *rest = path
    if isinstance(node, list):
        index = int(name)
        return [*node[:index], _replaced(node[index], rest, value), *node[index + 1 :]]
    if isinstance(node, dict):
        return node | {name: _replaced(node.get(name), rest, value)}
    return replace(node, **{name: _replaced(getattr(node, name), rest, value)})

"""Every config key, with its type, default, bounds and meaning, and the jobs that may change it.

Import the sections from here. A new seam adds a section in a file of its own, and a field to
`Config`. `keys.py` says how to declare a key, and scripts/config_reference.py writes the
reference. The schema is plain dataclasses, so that `--help` and `status` need not import pydantic.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Annotated, Any, Literal, Self

from .data import Data, Model, Source
from .diffusion import FLOW_METHODS, PIPELINE_INDEX, Diffusion, FlowMethod
from .environment import BUILTIN_ENVIRONMENTS, NO_ENVIRONMENT, Environment, McpServer
from .keys import EVAL, EXPORT, FIXED, FORK, REQUIRED, RESUME, SCALE, Bounds, Key, LaterJob
from .method import POLICY_LOSSES, Aggregation, Algorithm, Critic, Distill, ExtraLoss, Teacher
from .mtp import Mtp
from .rewards import BUILTIN_REWARDS, Reward, RewardService
from .robot import Robot
from .rollout import Eval, Rollout
from .site import Cluster, Container, Tracking
from .trainer import Checkpoint, Degrees, Lora, Trainer

__all__ = [
    "BUILTIN_ENVIRONMENTS", "BUILTIN_REWARDS", "NO_ENVIRONMENT", "PIPELINE_INDEX", "POLICY_LOSSES",
    "REQUIRED", "ROOT", "Aggregation", "Algorithm", "Bounds", "Checkpoint", "Cluster", "Config",
    "Container", "Critic", "Data", "Degrees", "Diffusion", "Distill", "Environment", "Eval",
    "ExtraLoss", "Key", "LaterJob", "Lora", "McpServer", "Model", "Mtp", "Reward", "RewardService",
    "Robot", "Rollout", "Source", "Teacher", "Tracking", "Trainer", "all_keys", "changeable_keys",
    "may_change",
]  # fmt: skip
_ENVIRONMENT_KEY = re.compile(
    rf"(?<![\w./])environment(?=\.({'|'.join(Environment.__annotations__)})\b)"
)


@dataclass(frozen=True)
class Config:
    """A run's settings. It never changes: `with_values` and `with_derived` make another."""

    name: Annotated[str | None, EVAL | EXPORT | FORK] = None
    """The name of the job and of the MLflow run. Default: the config file's name."""
    run_dir: Annotated[str | None, FIXED] = None
    """Where the run lives, on a filesystem that all nodes share. Default: `runs/<name>-<time>`."""
    seed: Annotated[int, Bounds(ge=0), EVAL | FORK] = 0
    """Fixes the order of prompts, and the sampling of the transformers engine. It does not make
    vLLM's sampling repeatable."""
    model: Annotated[Model, FIXED] = field(default_factory=Model)
    data: Annotated[Data, FIXED] = field(default_factory=Data)
    rewards: Annotated[list[Reward], RESUME | EVAL] = field(default_factory=list)
    reward_service: Annotated[RewardService, RESUME] = field(default_factory=RewardService)
    environment: Annotated[Environment, RESUME] = field(default_factory=Environment)
    algorithm: Annotated[Algorithm, RESUME] = field(default_factory=Algorithm)
    critic: Annotated[Critic, RESUME] = field(default_factory=Critic)
    distill: Annotated[Distill, RESUME] = field(default_factory=Distill)
    diffusion: Annotated[Diffusion, RESUME] = field(default_factory=Diffusion)
    robot: Annotated[Robot, RESUME] = field(default_factory=Robot)
    lora: Annotated[Lora, FIXED] = field(default_factory=Lora)
    mtp: Annotated[Mtp, RESUME] = field(default_factory=Mtp)
    trainer: Annotated[Trainer, RESUME] = field(default_factory=Trainer)
    rollout: Annotated[Rollout, RESUME] = field(default_factory=Rollout)
    eval: Annotated[Eval, RESUME | EVAL] = field(default_factory=Eval)
    checkpoint: Annotated[Checkpoint, RESUME] = field(default_factory=Checkpoint)
    cluster: Annotated[Cluster, RESUME | SCALE | EVAL | EXPORT] = field(default_factory=Cluster)
    tracking: Annotated[Tracking, RESUME] = field(default_factory=Tracking)
    derived: dict[str, Any] = field(default_factory=dict)
    """Written into a run's config: the values that came from the method, the model or the machine.
    The run keeps them. A new run from that file works them out again, unless you edited them."""

    @property
    def exports_adapter(self) -> bool:
        """A robot policy's head trains beside its adapter, so its export is always whole."""
        return self.lora.is_on and self.model.kind != "robot"

    @property
    def medium(self) -> Literal["text", "images", "videos"]:
        """What the policy makes, and so what `rewards` are given. A robot policy has none."""
        if self.model.kind != "diffusion":
            return "text"
        return "videos" if self.diffusion.frames > 1 else "images"

    @property
    def flow_method(self) -> FlowMethod:
        """Only a diffusion model has one."""
        return FLOW_METHODS[self.algorithm.name]

    @property
    def noisy_steps(self) -> int:
        """How many of a diffusion model's steps add noise in training, and so are stored."""
        own = self.diffusion
        return (own.window or own.steps) if self.flow_method.has_noisy_steps else 0

    @property
    def has_rewards(self) -> bool:
        return bool(self.rewards or self.environments or self.robot.simulator)

    @property
    def depends_on_rewards(self) -> bool:
        """Whether a reward must apply to every sample. An environment may score it instead."""
        return bool(self.rewards) and not any(e.scores_itself for e in self.environments.values())

    @cached_property
    def environments(self) -> dict[str, Environment]:
        """The top level's environment and those of single data sets, by key, if they are on."""
        of_sets = {f"{key}.environment": s.environment for key, s in self.data.sources.items()}
        every = {"environment": self.environment} | of_sets
        return {key: environment for key, environment in every.items() if environment.is_on}

    @cached_property
    def evaluation(self) -> "EvaluationConfig":
        """The config as an evaluation sees it: the `eval` section replaces the keys of training."""
        own, rollout = self.eval, self.rollout
        usual = rollout.temperature if own.samples > 1 else 0.0
        temperature = usual if own.temperature is None else own.temperature
        values = {
            "rewards": own.rewards or self.rewards,
            "rollout.temperature": temperature,
            "rollout.top_p": (own.top_p or rollout.top_p) if temperature else 1.0,
            "rollout.top_k": (own.top_k or rollout.top_k) if temperature else None,
            "rollout.router_replay": False,
            "algorithm.score_centering": 0,
        }
        values |= {
            f"{key}.max_tokens": own.max_tokens for key in self.environments if own.max_tokens
        }
        sections = {name: getattr(self, name) for name in Config.__annotations__}
        return EvaluationConfig(**sections).with_values(values)

    def uses_of(self, set_key: str) -> list["Config"]:
        """The configs under which a data set's rows are sampled: this one, `evaluation` or both."""
        if set_key.startswith("data.eval."):
            return [self.evaluation]
        return [self, self.evaluation] if self.data.eval_fraction else [self]

    @property
    def samples_per_prompt(self) -> int:
        return self.rollout.group_size

    @property
    def rewards_key(self) -> str:
        """The key under which the user has `rewards`."""
        return "rewards"

    @property
    def reward_lists(self) -> dict[str, "Config"]:
        """By `rewards_key`, this config, and `evaluation` if that has rewards of its own."""
        own = {"eval.rewards": self.evaluation} if self.eval.rewards else {}
        return {self.rewards_key: self} | own

    @property
    def all_rewards(self) -> dict[str, Reward]:
        """The rewards of training and of evaluation, by keys such as `eval.rewards.0`."""
        lists = self.reward_lists.items()
        return {f"{key}.{i}": each for key, c in lists for i, each in enumerate(c.rewards)}

    @property
    def served_rewards(self) -> dict[str, Reward]:
        """Those of `all_rewards` that run in the reward service."""
        return {key: reward for key, reward in self.all_rewards.items() if reward.service}

    def for_set(self, key: str) -> "Config":
        """The config as the data set at `key` sees it, which is a row's `set_key`.

        Its `environment` and `rollout.max_new_tokens` are that set's, and it lists no data sets.
        Any other key, such as an empty one, gives the top level's."""
        if key not in self._views:
            environment = self.value(self.environment_key(key))
            length = self.value(length_key := self.length_key(key))
            if self.derived.get(length_key) == length and environment.max_tokens:
                length = min(length, environment.max_tokens // 2)  # a default must fit every set
            self._views[key] = replace(
                self,
                data=replace(self.data, train=[], eval=[]),
                environment=environment if environment.is_on else Environment(),
                rollout=replace(self.rollout, max_new_tokens=length),
            )
        return self._views[key]

    def for_sets(self) -> dict[str, "Config"]:
        """`for_set` of every data set, by its key."""
        return {key: self.for_set(key) for key in self.data.sources or [""]}

    def environment_key(self, set_key: str) -> str:
        """The key of the section from which a data set has its environment, or its lack of one."""
        givers = (k for k, s in self.data.lineage(set_key).items() if s.environment.is_given)
        return next((f"{key}.environment" for key in givers), "environment")

    def length_key(self, set_key: str) -> str:
        """The key from which a data set has its limit on new tokens."""
        givers = (key for key, s in self.data.lineage(set_key).items() if s.max_new_tokens)
        return next((f"{key}.max_new_tokens" for key in givers), "rollout.max_new_tokens")

    def in_terms_of(self, set_key: str, text: str) -> str:
        """Rewrite the keys in a message about `for_set(set_key)` as the user has them."""
        text = text.replace("rollout.max_new_tokens", self.length_key(set_key))
        return _ENVIRONMENT_KEY.sub(self.environment_key(set_key), text)

    def without_environments(self) -> "Config":
        return self.with_values(dict.fromkeys(self.environments, Environment()))

    @cached_property
    def _views(self) -> dict[str, "Config"]:
        return {}

    def value(self, key: str) -> Any:
        """The value or the section under a dotted key."""
        node: Any = self
        for name in key.split("."):
            node = node[int(name)] if isinstance(node, list) else getattr(node, name)
        return node

    def with_values(self, values: Mapping[str, Any]) -> Self:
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


class EvaluationConfig(Config):
    """What `Config.evaluation` gives. Its messages name the keys of `eval` where those apply."""

    def uses_of(self, set_key: str) -> list[Config]:
        return [self]

    @property
    def samples_per_prompt(self) -> int:
        return self.eval.samples

    @property
    def rewards_key(self) -> str:
        return "eval.rewards" if self.eval.rewards else "rewards"

    def length_key(self, set_key: str) -> str:
        key = super().length_key(set_key)
        is_replaced = self.eval.max_new_tokens and not key.startswith("data.eval.")
        return "eval.max_new_tokens" if is_replaced else key

    def in_terms_of(self, set_key: str, text: str) -> str:
        if self.eval.max_tokens:
            text = text.replace("environment.max_tokens", "eval.max_tokens")
        return super().in_terms_of(set_key, text)


ROOT = Key("", Config)


def all_keys() -> list[str]:
    """The dotted keys that a user can set, for suggestions and the shell's completion."""
    return [key.name for key in ROOT.walk() if not key.is_section and key.name != "derived"]


def may_change(job: LaterJob, key: str) -> bool:
    """Whether `job`, or one of several, may give a dotted key another value than the run has."""
    return bool(job & reduce(Key.child, key.split("."), ROOT).changed_by)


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

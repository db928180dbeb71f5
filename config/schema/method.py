"""The `algorithm`, `critic` and `distill` sections: what the trainer optimizes."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from .keys import FIXED, FORK, NODES, REQUIRED, Bounds

MethodName = Literal[
    "grpo", "dapo", "dr_grpo", "rloo", "reinforce++", "gspo", "cispo", "sapo", "ppo", "distill",
    "sft", "dpo", "reward_model", "flow_grpo", "nft", "ddrl",
]  # fmt: skip
Aggregation = Literal["token", "sequence", "prompt", "constant"]
POLICY_LOSSES = ("ppo", "gspo", "cispo", "sapo")


@dataclass(frozen=True)
class ExtraLoss:
    """A term that is added to the loss: an entry of `algorithm.extra_losses`."""

    fn: str = REQUIRED
    """A `file.py:function` of [the same form](methods.md#your-own) as `algorithm.loss`."""
    name: str | None = None
    """The name of its curve. Default: the function's."""
    weight: float = 1.0
    """The term's factor in the loss."""
    aggregation: Aggregation = "token"
    """Like `algorithm.aggregation`, over the samples that this term covers."""
    samples: Literal["all", "positive", "negative"] = "all"
    """Which samples it covers, by the sign of their mean advantage."""

    @property
    def label(self) -> str:
        return self.name or self.fn.rpartition(":")[2]


@dataclass(frozen=True)
class Algorithm:
    """The method: its advantages, its loss and its updates. `config.presets` has the presets."""

    name: Annotated[MethodName, FORK] = "grpo"
    """[The method](methods.md). Those with rollouts only set defaults for the keys below."""
    baseline: Literal["group", "leave_one_out", "batch", "critic", "none"] = "group"
    """What is subtracted from a reward."""
    scale: Literal["group", "batch", "none"] = "group"
    """The rewards by whose standard deviation the result is divided."""
    advantage: str | None = None
    """A `file.py:function` that computes advantages, in place of `baseline` and `scale`."""
    loss: str = "ppo"
    """`ppo`, `gspo`, `cispo`, `sapo`, or a `file.py:function`."""
    clip_low: Annotated[float, Bounds(ge=0, le=1)] = 0.2
    """The probability ratio is clipped below at 1 minus this."""
    clip_high: Annotated[float, Bounds(ge=0)] = 0.2
    """The probability ratio is clipped above at 1 plus this."""
    dual_clip: Annotated[float | None, Bounds(gt=1)] = None
    """Caps the loss of a negative advantage at this many times its size, such as 3."""
    sapo_temperatures: Annotated[list[float], Bounds(gt=0)] = field(
        default_factory=lambda: [1.0, 1.05]
    )
    """The two temperatures of `sapo`: for positive advantages, and for the others."""
    aggregation: Aggregation = "token"
    """What counts alike in the mean. `constant` divides each sum by `rollout.max_new_tokens`, or
    by the highest of the training sets' limits."""
    correction: Literal["cap", "band", "sequence", "m2po", "none"] = "cap"
    """How the [importance weight](methods.md#off-policy-correction) is bounded."""
    max_importance_weight: Annotated[float, Bounds(ge=1)] = 2.0
    """The cap on a token's ratio of the trainer's probability to the sampler's; the band's top."""
    min_importance_weight: Annotated[float, Bounds(ge=0, le=1)] = 0.5
    """The smallest importance weight that `band` keeps."""
    max_sequence_gap: Annotated[float, Bounds(ge=0)] = 0.05
    """`sequence` masks a sample whose mean log-weight is further than this from 0."""
    max_second_moment: Annotated[float, Bounds(ge=0)] = 0.04
    """`m2po` masks tokens until the mean squared log-weight is at most this."""
    score_centering: Annotated[int, Bounds(ge=0)] = 0
    """Over how many of the sampler's likeliest tokens the score is centred."""
    kl: Annotated[float, Bounds(ge=0)] = 0.0
    """The weight of a KL term towards the model that the run began with."""
    kl_estimator: Literal["k1", "k2", "k3"] = "k3"
    """The estimator of the KL term."""
    entropy: Annotated[float, Bounds(ge=0)] = 0.0
    """The weight of an entropy bonus."""
    extra_losses: list[ExtraLoss] = field(default_factory=list)
    """More terms of the loss, each with the keys below."""
    minibatches: Annotated[int, Bounds(ge=1)] = 1
    """Updates that a step's prompts are divided among."""
    epochs: Annotated[int, Bounds(ge=1, le=1000)] = 1
    """Passes over a step's prompts."""
    replace_flat: bool = False
    """Put another prompt in the place of one whose completions all got the same reward."""
    overlong_buffer: Annotated[float, Bounds(ge=0, le=1)] = 0.0
    """The last share of `rollout.max_new_tokens`, over which a penalty grows to 1."""
    mask_truncated: bool = False
    """Train on no completion that was cut off. Its reward still counts for its group."""
    beta: Annotated[float, Bounds(gt=0)] = 0.1
    """How closely `dpo` keeps to the model that the run began with."""
    preference_loss: Literal["sigmoid", "ipo"] = "sigmoid"
    """The loss of `dpo`."""

    @property
    def is_offline(self) -> bool:
        return self.name in ("sft", "dpo", "reward_model")

    @property
    def may_average_samples(self) -> bool:
        """Whether a token's loss may depend on the other tokens of its sample, as a user's can."""
        is_by_token = self.loss in POLICY_LOSSES and self.loss != "gspo"
        return not is_by_token or self.correction == "sequence" or bool(self.extra_losses)

    @property
    def has_critic(self) -> bool:
        return self.baseline == "critic"

    @property
    def updates(self) -> int:
        """How many optimizer updates one step makes."""
        return self.minibatches * self.epochs

    @property
    def needs_reference(self) -> bool:
        return self.kl > 0 or self.name == "dpo"


@dataclass(frozen=True)
class Critic:
    """The value model of `algorithm.baseline=critic`."""

    lr_scale: Annotated[float, Bounds(ge=0)] = 10.0
    """The critic's learning rate, as a multiple of `trainer.lr`."""
    gamma: Annotated[float, Bounds(ge=0, le=1)] = 1.0
    """The discount per token."""
    lam: Annotated[float, Bounds(ge=0, le=1)] = 1.0
    """GAE's lambda."""
    length_alpha: Annotated[float | None, Bounds(gt=0)] = None
    """Sets each sample's lambda to `1 - 1 / (length_alpha x length)` instead. Try 0.05."""
    clip: Annotated[float, Bounds(ge=0)] = 0.5
    """How far a value may move within a step before its loss is clipped."""
    bootstrap: bool = False
    """Add the value of its last state to the reward of a completion that was cut off."""
    warmup_steps: Annotated[int, Bounds(ge=0)] = 0
    """Steps at the start in which only the critic changes."""


@dataclass(frozen=True)
class Teacher:
    """A model to distill from: an entry of `distill.teachers`."""

    path: Annotated[str, FIXED] = REQUIRED
    """A folder or a name on the hub, with the tokenizer of `model.path`."""
    weight: Annotated[float, Bounds(gt=0)] = 1.0
    """Its share, against the other teachers' weights."""


@dataclass(frozen=True)
class Distill:
    """On-policy distillation from one or more teachers."""

    teachers: list[Teacher] = field(default_factory=list)
    """Paths, or entries with the keys below. They may join any method with rollouts."""
    loss: Literal["reverse_kl", "jsd"] = "reverse_kl"
    """`reverse_kl` looks at the sampled token, and `jsd` at each teacher's likeliest tokens."""
    top_k: Annotated[int, Bounds(ge=1)] = 20
    """How many tokens `jsd` compares. The rest count as one."""
    beta: Annotated[float, Bounds(ge=0, le=1)] = 0.5
    """The teacher's share in `jsd`'s mixture. 0 is the forward KL, and 1 the reverse."""
    weight: Annotated[float, Bounds(ge=0)] = 1.0
    """The weight of distillation against the rewards."""
    nodes: Annotated[int, Bounds(ge=0, le=NODES.le)] = 0
    """Nodes that only serve the teachers. With 0, the trainer holds them."""

    @property
    def shares(self) -> list[float]:
        """The teachers' weights, scaled to sum to 1."""
        total = sum(teacher.weight for teacher in self.teachers)
        return [teacher.weight / total for teacher in self.teachers]

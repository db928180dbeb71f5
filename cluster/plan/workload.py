"""All that a memory plan depends on, apart from the size of the GPU."""

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

from ...config.errors import BadInput
from ...config.schema import Config, Degrees
from ...models.checks import longest_generated, longest_sequence
from ...models.families import shows_images
from ...models.families.mixers import Mixer, with_drafter
from ...models.files import locate_model
from ...models.shape import Shape, read_shape
from ...models.trained_weights import TrainedWeights, trained_weights
from ...protocol.run.directory import Facts
from ...rollout.engines.table import EngineSpec, engine_spec
from ...runtime.device import compute_dtype
from .cache import CacheNeeds, cache_needs
from .fp8 import check_fp8
from .placement import Plan


@dataclass(frozen=True)
class Workload:
    """A job's config, its placement, and the shapes of all the models that it loads."""

    config: Config
    facts: Facts
    placement: Plan
    model: Shape
    teachers: tuple[Shape, ...] = ()
    reward_models: tuple[Shape, ...] = ()
    """One for each process that holds one on a worker's GPU."""
    has_scan_kernels: bool = True
    """Whether flash-linear-attention is installed, without which recurrent layers keep more."""
    degrees: Degrees = field(default_factory=Degrees)
    """The trainer's, in the plan that is being worked out."""

    @classmethod
    def read(cls, config: Config, facts: Facts, placement: Plan, model: Path) -> "Workload":
        """Raises BadInput if the model cannot be split or quantized as `rollout` asks."""
        teachers = [read_shape(locate_model(teacher.path)) for teacher in config.distill.teachers]
        reward_models: list[Shape] = []
        for reward in config.all_rewards.values():
            if reward.service and placement.reward_nodes:
                continue
            if reward.fn == "reward_model" and reward.args.get("device") != "cpu":
                shape = read_shape(locate_model(reward.args["path"]))
                reward_models += [shape] * (reward.processes or 1)
        policy = read_shape(model, shows_images(config, model), config.mtp.train)
        others = (*teachers,), (*reward_models,)
        work = cls(config, facts, placement, policy, *others, bool(find_spec("fla")))
        check_fp8(work, model)
        if config.mtp.drafts and placement.workers and not work.can_speculate:
            raise BadInput(
                "mtp: only vLLM on GPUs can speculate. "
                "With mtp.draft_tokens=0, the head only trains."
            )
        if config.rollout.expert_parallel and placement.workers:
            work._check_workers_experts()
        size = config.rollout.tensor_parallel
        if size and facts.mixers and placement.workers and not work.splits_over(size):
            possible = ", ".join(str(n) for n in (1, 2, 4, 8) if work.splits_over(n))
            raise BadInput(
                f"rollout.tensor_parallel={size} does not divide this model's heads. "
                f"Of the usual sizes, these do: {possible}."
            )
        return work

    def _check_workers_experts(self) -> None:
        refusals = {
            "needs a mixture of experts, and this model is dense": not self.model.experts,
            "needs vLLM on GPUs": not (self.on_gpu and self.engine.is_tensor_parallel),
            "cannot be used with an adapter on the experts. Set lora.expert_rank=0": (
                self.weights.adapts_experts(self.model)
            ),
        }
        for cause, applies in refusals.items():
            if applies:
                raise BadInput(f"rollout.expert_parallel {cause}")

    @cached_property
    def mixers(self) -> Counter[Mixer]:
        """How many layers mix tokens in each way. Where that is unknown, all is plain attention."""
        if self.facts.mixers:
            return Counter(Mixer(**fields) for fields in self.facts.mixers)
        shape, width = self.model, self.model.hidden // self.model.heads
        cached = (self.facts.cached_per_token or 0) // shape.layers or 2 * shape.hidden
        plain = Mixer(shape.heads, shape.key_heads, width, width, cached_per_token=cached)
        return Counter({plain: shape.layers})

    def splits_over(self, gpus: int) -> bool:
        """Whether one worker can span so many GPUs."""
        return all(mixer.splits_over(gpus) for mixer in self.mixers)

    def cache_needs(self, gpus: int) -> CacheNeeds:
        """Of a worker that spans so many GPUs."""
        mixers, in_fp8 = self.mixers, self.config.rollout.fp8_cache
        if drafts := self.config.mtp.drafts:
            mixers = Counter(with_drafter([*mixers.elements()], drafts))
        longest = self.longest_generated
        return cache_needs(tuple(mixers.items()), longest, self.itemsize, gpus, in_fp8)

    @property
    def can_speculate(self) -> bool:
        return self.on_gpu and self.engine.batches_continuously

    @property
    def on_gpu(self) -> bool:
        return self.placement.gpus_per_node > 0

    @property
    def engine(self) -> EngineSpec:
        return engine_spec(self.config, self.on_gpu)

    @property
    def shares_gpus(self) -> bool:
        return self.placement.placement == "shared"

    @cached_property
    def itemsize(self) -> int:
        """The bytes of an element in the forward pass."""
        return 4 if compute_dtype(self.config, self.on_gpu) == "float32" else 2

    @property
    def stored_itemsize(self) -> int:
        """The bytes of an element in the model's files, and so in published versions."""
        return 4 if self.facts.stored_dtype == "float32" else 2

    @cached_property
    def weights(self) -> TrainedWeights:
        return trained_weights(self.config)

    @cached_property
    def trained(self) -> int:
        """The parameters of one network that train. `trainer.freeze` is not taken into account."""
        return self.weights.parameters(self.model)

    @cached_property
    def held(self) -> Shape:
        """The model as one rank computes with it, before ZeRO shards anything."""
        return self.model.held(self.degrees)

    @property
    def expert_load(self) -> float:
        """The rows that the busiest rank's experts get, over the mean. It is a guess: a single
        expert may get three times its share, and that evens out among the experts of a rank."""
        ranks = self.degrees.experts
        return 1 + 2 / math.sqrt(self.model.experts / ranks) if ranks > 1 else 1.0

    @property
    def networks(self) -> int:
        """How many networks train: the policy, and perhaps a critic of the same size."""
        return 2 if self.config.algorithm.has_critic else 1

    @cached_property
    def longest(self) -> int:
        """The tokens of the longest sequence."""
        return longest_sequence(self.config, self.facts)

    @cached_property
    def longest_generated(self) -> int:
        """The same for a worker. The trainer never runs an evaluation's samples."""
        return longest_generated(self.config, self.facts)

    @property
    def smallest_micro_batch(self) -> int:
        """A rank's tokens that no budget can split: of one sequence, or a pair that is compared."""
        sequences = 2 if self.config.algorithm.name in ("dpo", "reward_model") else 1
        of_tower = self.model.feature_tokens * self.facts.longest_prompt
        return math.ceil(sequences * self.longest / self.degrees.row) + of_tower

    @property
    def largest_micro_batch(self) -> int:
        """The tokens of a rank's share of a step, plus the sequence by which shares may differ."""
        config = self.config
        samples = 1 if config.algorithm.is_offline else config.rollout.group_size
        shards = self.placement.ranks // self.degrees.row
        share = math.ceil(config.trainer.prompts_per_step * samples / shards)
        return (share + 1) * self.smallest_micro_batch

"""The ways in which a trainer could divide its work, and about how fast each would be."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from ...config.buffers import USUAL_TOKENS
from ...config.schema import Degrees
from ...protocol.run.memory import TrainerPlan
from .degrees import possible_degrees, unless_given
from .trainer_needs import trainer_plan
from .workload import Workload

_MOST_TOKENS = 49152
SHARES = tuple(eighths / 8 for eighths in range(1, 8))  # of the layers, to recompute
# Rough ratios of time, which only have to put the plans in the right order.
RECOMPUTING, OFFLOADING = 1.3, 2.0
_OVERHEAD_TOKENS = 1024  # a micro-batch's fixed cost is that of so many more tokens
_SEQUENCE, _TENSOR = 1.12, 1.2  # for each doubling
_ACROSS_NODES = 1.3
_EXPERTS_SHARE = 0.3  # of an update's time, in which all ranks wait for the busiest
# The time that ZeRO adds if it moves as many weights, or gradients, as a token computes with.
GATHERING, _GATHERING_BY_NODE, _GATHERING_ACROSS_NODES, _SUMMING = 0.2, 0.24, 0.3, 0.05


@dataclass(frozen=True)
class Sharding:
    """A choice of all the trainer's settings but the two that size its activations."""

    work: Workload
    """The workload, with the degrees of parallelism of this choice."""
    stage: int
    offloads: bool
    within_node: bool

    @property
    def is_plain(self) -> bool:
        return self.work.degrees == Degrees()

    def plans(self) -> Iterator[TrainerPlan]:
        """A plan for each amount of recomputation, and each size of micro-batch worth trying."""
        trainer, budgets = self.work.config.trainer, self._token_budgets()
        # Beyond these sizes, a larger micro-batch gains less than recomputing more layers costs.
        modest = {max(self.work.smallest_micro_batch, n) for n in (USUAL_TOKENS // 2, USUAL_TOKENS)}
        for recomputes in unless_given(trainer.activation_checkpointing, (False, *SHARES, True)):
            is_extra = trainer.activation_checkpointing is None and recomputes in SHARES
            sizes = sorted(modest, reverse=True) if is_extra else budgets
            for tokens in unless_given(trainer.micro_batch_tokens, sizes):
                yield self._plan(recomputes, tokens)

    def leanest(self) -> TrainerPlan:
        trainer = self.work.config.trainer
        (recomputes,) = unless_given(trainer.activation_checkpointing, (True,))
        return self._plan(recomputes, trainer.micro_batch_tokens or self._token_budgets()[-1])

    def slowdown(self, plan: TrainerPlan) -> float:
        """About how much longer an update takes than it would with endless memory."""
        overhead = _OVERHEAD_TOKENS / min(plan.micro_batch_tokens, self.work.largest_micro_batch)
        recomputing = (RECOMPUTING - 1) * plan.activation_checkpointing
        offloading = OFFLOADING if plan.offload_optimizer and not self.offloads else 1
        return self.least_slowdown * (1 + overhead) * (1 + recomputing) * offloading

    @cached_property
    def least_slowdown(self) -> float:
        """What communication costs, whatever the micro-batches."""
        work, node = self.work, self.work.placement.node_ranks
        sequence, tensor, experts = work.degrees
        slowdown = _SEQUENCE ** math.log2(sequence) * _TENSOR ** math.log2(tensor)
        slowdown *= 1 + _EXPERTS_SHARE * (work.expert_load - 1)
        slowdown *= _ACROSS_NODES ** sum(size > node for size in (work.degrees.row, experts))
        # A token uses few of a mixture's weights, but ZeRO moves all that the rank holds.
        used = work.model.active_parameters if work.placement.ranks > 1 else work.model.parameters
        slowdown *= 1 + _SUMMING * max(0, work.weights.parameters(work.held) / used - 1)
        if self.stage == 3:
            far = _GATHERING_BY_NODE if self.within_node else _GATHERING_ACROSS_NODES
            gathering = far if work.placement.trainer_nodes > 1 else GATHERING
            slowdown *= 1 + gathering * work.held.parameters / used
        return slowdown * (OFFLOADING if self.offloads else 1)

    def _plan(self, recomputes: bool | float, tokens: int) -> TrainerPlan:
        settings = self.stage, recomputes, self.offloads, tokens, self.within_node
        return trainer_plan(self.work, *settings)

    def _token_budgets(self) -> list[int]:
        """Sizes of micro-batch to try, from the largest that is any faster down to one sequence."""
        work = self.work
        has_flash = work.on_gpu and work.model.packs and work.itemsize == 2
        budgets = [_MOST_TOKENS if has_flash else USUAL_TOKENS]
        while (smaller := budgets[-1] * 7 // 8 // 64 * 64) > work.smallest_micro_batch:
            budgets.append(smaller)
        return [*budgets, min(budgets[-1], work.smallest_micro_batch)]


def shardings(work: Workload) -> list[Sharding]:
    """Those that the config allows, the fastest first."""
    trainer, found = work.config.trainer, []
    for degrees in possible_degrees(work):
        divided = replace(work, degrees=degrees)
        by_node = work.on_gpu and work.placement.trainer_nodes > 1 and not degrees.cuts_weights
        # Under ZeRO-3, dividing sequences saves all the memory that dividing tensors would.
        stages = (2,) if degrees.tensor > trainer.degrees.tensor else (2, 3)
        for stage, offloads, within_node in itertools.product(
            unless_given(trainer.zero_stage, stages),
            unless_given(trainer.offload_optimizer, (False, True)),
            unless_given(trainer.shard_within_node, (False, True) if by_node else (False,)),
        ):
            if stage == 3 or not within_node:
                found.append(Sharding(divided, stage, offloads, within_node))
    return sorted(found, key=lambda sharding: sharding.least_slowdown)

"""The `JobNeeds` of a robot policy, with its simulators and the camera frames of its episodes.

Weights, state and frames are counted from their shapes, and activations are the policy's estimate.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...config.buffers import HELD_ROBOT_BLOCKS
from ...config.limits import PREVIEW_BYTES
from ...config.schema import Config
from ...episodes.simulators.table import SIMULATORS
from ...models.robots import read_policy
from ...protocol.run.directory import Facts
from ...protocol.run.memory import TrainerPlan, WorkerPlan
from ...runtime.device import compute_dtype
from ...tracking.previews import most_previews
from ..plan.disk import CHECKPOINT_BYTES, FULL_VERSIONS, kept_checkpoints
from ..plan.placement import Plan
from ..plan.trainer_needs import CONTEXT_BYTES, PROCESS_BYTES, ZeroSizes
from ..plan.verdict import Change
from .batched import BatchedNeeds, RankLoad, falling, rank_plan, rank_settings

_SIMULATOR_BYTES, _RENDERING_SIMULATOR_BYTES = 1 << 28, 3 << 28  # in host memory
_RENDERER_BYTES = 1 << 28  # on the GPU
_USUAL_STEPS = 500  # of an episode, where the login node could not ask the simulator
_KEPT_IF_RECOMPUTED = 0.1  # of a layer's activations: its input
# Beyond so many activations in one pass, neither a GPU nor a CPU gains anything.
_MOST_ON_GPU, _MOST_ON_CPU, _MOST_DECISIONS = 1 << 34, 1 << 26, 1024
_OVERHEAD = 1 << 28  # a pass's fixed cost is that of so many more activations


class RobotNeeds(BatchedNeeds):
    def __init__(self, config: Config, facts: Facts, placement: Plan, model: Path) -> None:
        super().__init__(config, facts, placement, model)
        self._policy = policy = read_policy(model)
        self._size, self._on_gpu = policy.decision_size(config), placement.gpus_per_node > 0
        self._itemsize = 4 if compute_dtype(config, self._on_gpu) == "float32" else 2
        self._stored_itemsize = 4 if facts.stored_dtype == "float32" else 2
        self._sizes = [*map(math.prod, policy.trained_shapes(config).values())]
        self._frame_bytes = sum(map(math.prod, policy.cameras.values()))

    def trainers(self) -> Iterator[tuple[float, TrainerPlan]]:
        config, ranks, size = self._config, self._placement.ranks, self._size
        trained, work = sum(self._sizes), size.kept + size.passing
        for slowdown, stage, offloads, recomputes in rank_settings(config, ranks):
            zero = ZeroSizes(stage, offloads, ranks, self._itemsize, trained, max(self._sizes))
            elements = size.kept * (1 - (1 - _KEPT_IF_RECOMPUTED) * recomputes) + size.passing
            for batch in self._batches(work):
                load = RankLoad(
                    self._facts.parameters,
                    at_once=max(self._sizes),
                    activations=batch * (elements * self._itemsize + 4 * self._frame_bytes),
                    stored_itemsize=self._stored_itemsize,
                    host_bytes=2 * batch * self._frame_bytes,
                )
                overhead = 1 + _OVERHEAD / (batch * work)
                yield slowdown * overhead, rank_plan(zero, load, recomputes, batch)

    def workers(self, sleeps: bool) -> Iterator[tuple[float, WorkerPlan]]:
        config, count = self._config, self._config.rollout.workers_per_gpu or 1
        batch, weights = config.robot.simulators, self._facts.parameters * self._itemsize
        row = SIMULATORS.get(config.robot.simulator or "")
        scenes = batch * (row.size if row else 1)
        renderers = scenes * _RENDERER_BYTES if self._frame_bytes else 0
        one = {
            "weights": weights,
            "activations": batch * (self._size.passing * self._itemsize + 4 * self._frame_bytes),
            "renderers": renderers,
            "runtime": CONTEXT_BYTES,
        }
        share = math.ceil(config.trainer.prompts_per_step / self._placement.workers)
        block = max(batch, group := config.rollout.group_size)
        held = min(HELD_ROBOT_BLOCKS * block, (config.rollout.max_staleness + 1) * share * group)
        episodes = held + block if self._placement.ranks else 0  # a delivery copies its block
        host = PROCESS_BYTES + episodes * self._episode_bytes()
        host += scenes * (_RENDERING_SIMULATOR_BYTES if self._frame_bytes else _SIMULATOR_BYTES)
        plan = WorkerPlan(
            sleeps=sleeps,
            parks_weights=sleeps,
            workers_per_gpu=count,
            parts={name: count * part for name, part in one.items() if part},
            resting_bytes=count * (CONTEXT_BYTES + renderers),
            host_bytes=count * (host + (weights if sleeps else 0)),
            batch_samples=batch,
        )
        yield 1.0, plan

    def less_work(self) -> list[Change]:
        fewer = falling(self._config.robot.simulators)[1:] if self._placement.workers else []
        return [{"robot.simulators": count} for count in fewer]

    def disk_bytes(self, data_bytes: int) -> tuple[int, int]:
        config, trained = self._config, sum(self._sizes)
        version, checkpoint = trained * self._stored_itemsize, trained * CHECKPOINT_BYTES
        surely, at_most = (count * checkpoint for count in kept_checkpoints(config))
        most = data_bytes + at_most + 2 * (self._facts.model_bytes or 0) + 2 * version
        if not config.algorithm.is_offline:
            episodes = config.trainer.prompts_per_step * config.rollout.group_size
            most += (config.rollout.max_staleness + 1) * episodes * self._episode_bytes()
            most += PREVIEW_BYTES * most_previews(config, self._facts.rows.get("eval", 0))
            most += FULL_VERSIONS * version
        return data_bytes + surely + version, most

    def _batches(self, work: int) -> Sequence[int]:
        if given := self._config.robot.micro_batch:
            return [given]
        most = min(_MOST_DECISIONS, (_MOST_ON_GPU if self._on_gpu else _MOST_ON_CPU) // work)
        if self._config.algorithm.is_offline:
            share = math.ceil(self._config.trainer.prompts_per_step / self._placement.ranks)
            most = min(most, share)
        return falling(most)

    def _episode_bytes(self) -> int:
        """Of one that runs to its limit. Its frames are stored as they were rendered."""
        own, policy = self._config.robot, self._policy
        steps = own.max_steps or self._facts.episode_steps or _USUAL_STEPS
        decisions = math.ceil(steps / (own.executed_steps or policy.executed_steps)) + 1
        numbers = sum(policy.states.values()) + policy.chunk * policy.action_size
        return decisions * (self._frame_bytes + 4 * numbers + self._size.record_bytes)

"""What a run will need of the disk."""

import math

from ...config.schema import Config
from .fp8 import fp8_savings
from .replay import step_bytes
from .workload import Workload

CHECKPOINT_BYTES = 12  # a parameter's master weight and two moments
FULL_VERSIONS, _EVALUATIONS = 3, 2
_DELTA_SHARE = 0.02


def kept_checkpoints(config: Config) -> tuple[int, int]:
    """How many the run holds for sure as it writes its last, and the most that it may hold."""
    policy, steps = config.checkpoint, config.trainer.steps
    recent = min(policy.keep + 1, math.ceil(steps / policy.every_steps))
    for_good = steps // policy.keep_every_steps if policy.keep_every_steps else 0
    others = (1 + _EVALUATIONS if policy.keep_best else 0) + (1 if policy.hook else 0)
    return max(recent, for_good), min(steps, policy.keep + 1 + for_good + others)


def peak_disk_bytes(work: Workload, data_bytes: int) -> int:
    """The most that a run may hold at once, apart from logs and samples.

    Hard links count as copies, which they are on some filesystems.
    """
    config, facts, stored = work.config, work.facts, work.stored_itemsize
    steps, (_, kept) = config.trainer.steps, kept_checkpoints(config)
    versions = FULL_VERSIONS + (_EVALUATIONS if config.data.evaluates else 0)
    deltas = min(1, _DELTA_SHARE * min(steps, config.trainer.full_weights_every))
    copies = 1 if config.algorithm.is_offline else versions + 2 * deltas  # the export is a link
    changing = kept * work.networks * CHECKPOINT_BYTES + copies * stored
    models = (facts.model_bytes or facts.parameters * stored) + facts.teacher_parameters * stored
    if work.weights.publishes_whole_model:  # the export has them beside its links
        models += facts.unloaded_parameters * stored
    if config.rollout.fp8_weights:  # versions are smaller, and the export is no link to one
        models += work.trained * stored - round(copies * fp8_savings(work, stored))
    rollouts = (config.rollout.max_staleness + 1) * step_bytes(work)
    return data_bytes + models + rollouts + round(work.trained * changing)


def least_disk_bytes(work: Workload, data_bytes: int) -> int:
    """What the run holds for sure as it writes its last checkpoint, even with hard links."""
    config, (kept, _) = work.config, kept_checkpoints(work.config)
    # Frozen parameters are not counted apart, so with any of them only the weights are sure.
    checkpoints = 0 if config.trainer.freeze else kept * work.networks
    return data_bytes + work.trained * (checkpoints * CHECKPOINT_BYTES + work.stored_itemsize)

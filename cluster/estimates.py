"""What a run will need of its GPUs and of the disk, from the model's size."""

from ..config.memory import Load, least_gpu_bytes, trained_share
from ..config.schema import Config
from ..protocol.run import Facts
from .plan import Plan

_CHECKPOINT_BYTES = 12  # a parameter's master weight and two moments
_FULL_VERSIONS, _EVALUATIONS = 3, 2
_DELTA_SHARE = 0.02


def gpu_memory(config: Config, plan: Plan, facts: Facts) -> dict[str, int]:
    sizes = (facts.parameters, facts.cached_per_token, facts.longest_prompt)
    load = Load(
        *sizes, plan.ranks, plan.workers, plan.placement == "shared", facts.teacher_parameters
    )
    return {
        name: size if plan.workers or name == "trainer" else 0
        for name, size in least_gpu_bytes(config, load).items()
    }


def peak_disk_bytes(config: Config, facts: Facts, data_bytes: int) -> int:
    """Without logs and samples. Hard links count as copies, as they are on some filesystems."""
    policy, steps = config.checkpoint, config.trainer.steps
    kept = policy.keep + 1 + (steps // policy.keep_every_steps if policy.keep_every_steps else 0)
    kept += (1 + _EVALUATIONS) * policy.keep_best + bool(policy.hook)
    versions = _FULL_VERSIONS + _EVALUATIONS * config.data.evaluates
    deltas = min(1, _DELTA_SHARE * min(steps, config.trainer.full_weights_every))
    stored = 4 if facts.stored_dtype == "float32" else 2
    copies = 1 if config.algorithm.is_offline else versions + 2 * deltas  # the export is a link
    networks = 1 + config.algorithm.has_critic
    changing = min(kept, steps) * networks * _CHECKPOINT_BYTES + copies * stored
    models = (facts.parameters + facts.teacher_parameters) * stored
    return data_bytes + models + round(facts.parameters * trained_share(config) * changing)

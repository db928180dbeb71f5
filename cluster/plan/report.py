"""A verdict on memory as `check` reports it. docs/commands.md describes these fields."""

from typing import Any

from ...config.kinds import KINDS
from ...protocol.run.memory import MemoryPlan
from .memory import Hardware, host_bytes_per_gpu, leanest, roles_of
from .verdict import Verdict
from .worker_needs import full_cache, one_sequence
from .workload import Workload


def memory_report(work: Workload, hardware: Hardware | None, verdict: Verdict) -> dict[str, Any]:
    report = {"fits": verdict.fits, "refusal": verdict.refusal, "memory": None, "gpu_bytes": None}
    if not work.on_gpu:
        return report
    plan, least = verdict.plan, leanest(work, Hardware(None))
    memory = plan_report(plan, least, hardware, host_bytes_per_gpu(work.placement, plan), "text")
    return report | {"memory": memory, "gpu_bytes": _fixed_bytes(work, plan)}


def plan_report(
    plan: MemoryPlan, least: MemoryPlan, hardware: Hardware | None, host_bytes: int, kind: str
) -> dict[str, Any]:
    """The field `memory`. `least` is the leanest of all plans."""
    return {
        "gpu_bytes": hardware and hardware.gpu_bytes,
        "peak_bytes": peak_of(plan),
        "least_bytes": peak_of(least),
        "host_bytes": host_bytes,
        "settings": _settings(plan, kind),
        "trainer": None,
        "rollout": None,
    } | {
        role: {"description": plan.of(role).describe(), "parts": plan.of(role).parts}
        for role in roles_of(plan)
    }


def peak_of(plan: MemoryPlan) -> int:
    return max(map(plan.peak, roles_of(plan)))


def _settings(plan: MemoryPlan, kind: str) -> dict[str, Any]:
    of_trainer = plan.trainer.settings() if plan.trainer else {}
    settings = {f"trainer.{name}": value for name, value in of_trainer.items()}
    if plan.trainer and plan.trainer.batch_samples:
        settings[f"{kind}.micro_batch"] = plan.trainer.batch_samples
    if worker := plan.worker:
        if key := KINDS[kind].sampling_batch:
            settings[key] = worker.batch_samples
        settings["rollout.tensor_parallel"] = worker.tensor_parallel
        settings["rollout.sleep"] = worker.sleeps
        settings["rollout.gpu_memory"] = plan.gpu_bytes and worker.gpu_bytes / plan.gpu_bytes
    return settings


def _fixed_bytes(work: Workload, plan: MemoryPlan) -> dict[str, int]:
    """What does not depend on the micro-batch, and the range of a KV cache."""
    transient = ("activations", "logits", "buffers", "runtime")
    parts, worker = plan.of("trainer").parts, plan.worker
    return {
        "trainer": sum(size for name, size in parts.items() if name not in transient),
        "rollout": worker.parts["weights"] if worker else 0,
        "cache_least": one_sequence(work, worker.tensor_parallel) if worker else 0,
        "cache_most": round(full_cache(work, worker)) if worker else 0,
    }

"""How vLLM and the trainer divide a GPU. Each role works it out alone, with the same result."""

from .schema import Config

_ALONE, _BESIDE_TRAINER = 0.85, 0.3


def takes_turns(config: Config, parameters: int, ranks: int, gpu_bytes: int | None) -> bool:
    """On shared GPUs: must the workers sleep while the trainer steps? None stands for CPUs."""
    if config.rollout.sleep is not None or gpu_bytes is None:
        return bool(config.rollout.sleep)
    share = config.rollout.gpu_memory or _BESIDE_TRAINER
    # Each side keeps half of its part for activations or for the KV cache.
    trainer_fits = _trainer_bytes(config, parameters, ranks, True) < (1 - share) * gpu_bytes / 2
    vllm_fits = parameters * 2 / config.rollout.tensor_parallel < share * gpu_bytes / 2
    return not (trainer_fits and vllm_fits)


def vllm_share(
    config: Config, parameters: int, ranks: int, gpu_bytes: int | None, shares_gpus: bool
) -> float:
    if config.rollout.gpu_memory or not shares_gpus or gpu_bytes is None:
        return config.rollout.gpu_memory or _ALONE
    if not takes_turns(config, parameters, ranks, gpu_bytes):
        return _BESIDE_TRAINER
    return _ALONE - _trainer_bytes(config, parameters, ranks, False) / gpu_bytes


def trainer_share(config: Config, parameters: int, ranks: int, gpu_bytes: int) -> float:
    """On shared GPUs. Or torch's cache would grow into the room that a restarted vLLM needs."""
    if takes_turns(config, parameters, ranks, gpu_bytes) or config.rollout.engine == "transformers":
        return 1.0
    return (1 - vllm_share(config, parameters, ranks, gpu_bytes, shares_gpus=True)) * 0.95


def _trainer_bytes(config: Config, parameters: int, ranks: int, stepping: bool) -> float:
    """On one GPU, without activations. Between steps only ZeRO-3 keeps its gradients' buffer."""
    stage = config.trainer.zero_stage
    weights = 2 / (ranks if stage == 3 else 1)
    gradients = 4 / (ranks if stage >= 2 else 1) if stepping or stage == 3 else 0
    optimizer = 0 if config.trainer.offload_optimizer else 12 / ranks
    return parameters * (weights + gradients + optimizer)

"""How vLLM and the trainer divide a GPU. Each role works it out alone, with the same result."""

from .schema import Config

_ALONE, _BESIDE_TRAINER, _TAKING_TURNS = 0.85, 0.3, 0.6


def takes_turns(config: Config, parameters: int, ranks: int, gpu_bytes: int | None) -> bool:
    """On shared GPUs: must the workers sleep while the trainer steps? None stands for CPUs."""
    if config.rollout.sleep is not None or gpu_bytes is None:
        return bool(config.rollout.sleep)
    trainer = config.trainer
    weights = 2 / (ranks if trainer.zero_stage == 3 else 1)
    gradients = 4 / (ranks if trainer.zero_stage >= 2 else 1)
    optimizer = 0 if trainer.offload_optimizer else 12 / ranks
    vllm_share = config.rollout.gpu_memory or _BESIDE_TRAINER
    # Each side keeps half of its share for activations or for the KV cache.
    trainer_fits = parameters * (weights + gradients + optimizer) < (1 - vllm_share) * gpu_bytes / 2
    vllm_fits = parameters * 2 / config.rollout.tensor_parallel < vllm_share * gpu_bytes / 2
    return not (trainer_fits and vllm_fits)


def vllm_share(config: Config, shares_gpus: bool, sleeps: bool) -> float:
    default = _TAKING_TURNS if sleeps else _BESIDE_TRAINER if shares_gpus else _ALONE
    return config.rollout.gpu_memory or default

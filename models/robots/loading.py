"""A run's policy as the trainer and the workers load it, so that both compute alike."""

from typing import Any

import torch

from ...config.schema import Config
from ..tensors.filling import Shard, fill
from .base import RobotPolicy
from .folder import PolicyFolder


def load_robot_policy(
    folder: PolicyFolder,
    config: Config,
    dtype: torch.dtype = torch.float32,
    device: Any = "cpu",
    shard: Shard | None = None,
    with_value: bool = False,
) -> RobotPolicy:
    """Gives it any adapter, and leaves a gradient only to what the config trains.

    The weights that are new follow from the config's seed.
    """
    from accelerate import init_empty_weights

    with init_empty_weights(include_buffers=False):
        policy = folder.build(config)
    fill(policy, folder.tensors, dtype, device, shard)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(config.seed)
        if modules := folder.adapted_modules(config):
            _add_adapter(policy, config, modules)
        trained = folder.trained_shapes(config)
        for name, parameter in policy.named_parameters():
            parameter.requires_grad_(name in trained)
        if with_value:
            policy.add_value_head()
    return policy.eval()


def _add_adapter(policy: RobotPolicy, config: Config, modules: list[str]) -> None:
    from peft import LoraConfig, inject_adapter_in_model

    from ..lora.layers import replace_forward_passes

    lora = LoraConfig(r=config.lora.rank, lora_alpha=config.lora.full_alpha, target_modules=modules)
    inject_adapter_in_model(lora, policy)
    replace_forward_passes(policy)

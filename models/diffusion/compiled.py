"""A pipeline's repeated blocks and its decoder through `torch.compile`.

Most of what an eager block spends on a GPU, beside its products, goes to norms, modulation and
copies, which the compiler fuses. Only blocks are compiled, so a model of any depth starts as soon.
"""

from collections.abc import Callable
from typing import Any

import torch

from ...runtime.device import compile_layer
from .policy import ByNoise


def blocks_of(policy: Any) -> list[Any]:
    transformers = policy.values() if isinstance(policy, ByNoise) else [policy]
    children = (child for each in transformers for child in each.children())
    return [block for each in children if isinstance(each, torch.nn.ModuleList) for block in each]


def compiled_forward(block: Any) -> Callable[..., Any]:
    """It serves batches of any size above 1. Other sizes are fixed until one changes, as the length
    of some families' prompts does."""
    forward = compile_layer(block.forward, dynamic=None)

    def call(*args: Any, **kwargs: Any) -> Any:
        tensors = [each for each in (*args, *kwargs.values()) if torch.is_tensor(each)]
        for tensor in tensors:
            if tensor.shape[:1] == tensors[0].shape[:1]:
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return forward(*args, **kwargs)

    return call


def compile_blocks(transformer: Any) -> None:
    for block in blocks_of(transformer):
        block.forward = compiled_forward(block)


def compile_decoder(vae: Any) -> None:
    """A causal VAE's decoder is left as it is, since each of its calls changes a cache."""
    if not any(isinstance(module, torch.nn.Conv3d) for module in vae.modules()):
        vae.decoder.to(memory_format=torch.channels_last)
        vae.decoder.forward = compile_layer(vae.decoder.forward, dynamic=False)

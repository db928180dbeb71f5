"""A faster kernel for the log-prob of each sampled token.

vLLM's walks the vocabulary twice in small blocks, which for a small model is a twelfth of a step.
"""

import logging
from importlib import import_module
from typing import Any

import torch
import triton
import triton.language as tl

log = logging.getLogger("slurmrl")
_BLOCK = 8192


def replace_kernel(device: torch.device) -> None:
    """Puts our kernel in the place of vLLM's, if both give the same on a test input."""
    try:
        module: Any = import_module("vllm.v1.worker.gpu.sample.logprob")
        logits_BV = torch.linspace(-9, 9, 4 * _BLOCK, device=device).sin().mul(9).view(2, -1)
        token_ids_BK = torch.tensor([[3, 0, 5], [_BLOCK, 9, 9]], device=device)
        arguments = logits_BV[:, :-7].bfloat16(), token_ids_BK
        expected = module.compute_token_logprobs(*arguments)
        torch.testing.assert_close(token_logprobs(*arguments), expected, rtol=0, atol=1e-4)
        module.compute_token_logprobs = token_logprobs
    except Exception as error:
        log.info("vLLM keeps its own kernel for log-probs: %r", error)


def token_logprobs(logits_BV: torch.Tensor, token_ids_BK: torch.Tensor) -> torch.Tensor:
    """The log-probs of K chosen tokens in each of B rows of logits, in float32."""
    (rows, vocabulary), token_ids_BK = logits_BV.shape, token_ids_BK.contiguous()
    logprobs_BK, chosen = torch.empty_like(token_ids_BK, dtype=torch.float32), token_ids_BK.shape[1]
    tensors, blocks = (
        (logits_BV, token_ids_BK, logprobs_BK),
        (_BLOCK, triton.next_power_of_2(chosen)),
    )
    _kernel[(rows,)](*tensors, logits_BV.stride(0), vocabulary, chosen, *blocks, num_warps=16)
    return logprobs_BK


@triton.jit
def _kernel(
    logits: tl.tensor,
    token_ids: tl.tensor,
    logprobs: tl.tensor,
    stride: tl.tensor,
    vocabulary: tl.tensor,
    chosen: tl.tensor,
    block: tl.constexpr,
    chosen_block: tl.constexpr,
) -> None:
    """Each lane keeps a running maximum and sum of its own, and they meet only at the end."""
    row = logits + tl.program_id(0).to(tl.int64) * stride
    highest, total = tl.full([block], -1e30, tl.float32), tl.zeros([block], tl.float32)
    for start in range(0, vocabulary, block):
        offsets = start + tl.arange(0, block)
        values = tl.load(row + offsets, offsets < vocabulary, float("-inf")).to(tl.float32)
        higher = tl.maximum(highest, values)
        highest, total = higher, total * tl.exp(highest - higher) + tl.exp(values - higher)
    top = tl.max(highest)
    normalizer = tl.log(tl.sum(total * tl.exp(highest - top)))
    places = tl.arange(0, chosen_block)
    indices, is_wanted = tl.program_id(0) * chosen + places, places < chosen
    picked = tl.load(row + tl.load(token_ids + indices, is_wanted, 0)).to(tl.float32)
    tl.store(logprobs + indices, picked - top - normalizer, is_wanted)

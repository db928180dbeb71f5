"""FlashAttention for the peers, from torch itself. Importing this registers it as `varlen`.

Their usual sources, the flash-attn package and the Hub, need a long build or a network. Without
it, transformers' attention fills a mask as large as the batch's length squared.
"""

from functools import lru_cache
from inspect import signature

import torch
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import flash_attention_mask

# The torch that verl pins takes grouped heads without being told, and has no such argument.
_GROUPED = {"enable_gqa": True} if "enable_gqa" in signature(varlen_attn).parameters else {}


@lru_cache(maxsize=1)  # every layer of a pass gets the same tensors
def _bounds(mask_BL: torch.Tensor | None, positions_BL: torch.Tensor, rows: int):
    """Where each sequence begins when the rows are laid end to end, and the greatest length.
    A run of padding counts as a sequence of its own."""
    begins_BL = (positions_BL == 0).expand(rows, -1).clone()
    begins_BL[:, 0] = True
    if mask_BL is not None:
        begins_BL[:, 1:] |= mask_BL[:, 1:] != mask_BL[:, :-1]
    starts = begins_BL.flatten().nonzero().flatten()
    bounds = torch.cat([starts, starts.new_tensor([begins_BL.numel()])]).int()
    return bounds, int(bounds.diff().max())


def _attend(module, query_BHLD, key_BHLD, value_BHLD, mask_BL, *, position_ids, scaling, **unused):
    rows, heads, length, _ = query_BHLD.shape
    bounds, longest = _bounds(mask_BL, position_ids, rows)
    inputs = (
        t.transpose(1, 2).flatten(0, 1).bfloat16() for t in (query_BHLD, key_BHLD, value_BHLD)
    )
    causal = {"scale": scaling, "window_size": (-1, 0), **_GROUPED}
    output_NHD = varlen_attn(*inputs, bounds, bounds, longest, longest, **causal)
    return output_NHD.reshape(rows, length, heads, -1), None


AttentionInterface.register("varlen", _attend)
AttentionMaskInterface.register("varlen", flash_attention_mask)

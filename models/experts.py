"""Sorting a mixture's rows by expert, for grouped products.

Shapes: T tokens, each of which chooses K of E experts, make S = T x K rows.
"""

import torch
from torch import Tensor


# An operation of its own, since the compiler would compile a sort again for more than 32,767 rows.
@torch.library.custom_op("slurmrl::sort_by_expert", mutates_args=())
def sort_by_expert(chosen_TK: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns each sorted row's expert, and its place in the flattened `chosen_TK`; where each
    expert's rows end; and the sorted row of each of `chosen_TK`."""
    experts_S, order_S = chosen_TK.flatten().int().sort()
    numbers_E = torch.arange(experts, dtype=torch.int32, device=order_S.device)
    ends_E = torch.searchsorted(experts_S, numbers_E, right=True, out_int32=True)
    rows_S = torch.arange(len(order_S), device=order_S.device)
    rows_TK = torch.empty_like(order_S).scatter_(0, order_S, rows_S).view(chosen_TK.shape)
    return experts_S, order_S, ends_E, rows_TK


@sort_by_expert.register_fake
def _shapes(chosen_TK: Tensor, experts: int) -> tuple[Tensor, ...]:
    rows, empty = chosen_TK.numel(), chosen_TK.new_empty
    experts_S, ends_E = empty(rows, dtype=torch.int32), empty(experts, dtype=torch.int32)
    order_S, rows_TK = empty(rows, dtype=torch.int64), empty(chosen_TK.shape, dtype=torch.int64)
    return experts_S, order_S, ends_E, rows_TK

"""Recurrent layers over a packed row: Gated DeltaNet, Mamba 2, and the convolution before each.

transformers would carry their state from one sequence into the next. Here a prefix starts from
zero, and a branch from its prefix's last state. The public functions take the arguments of those
that they replace. flash-linear-attention runs the scans where it can, and plain torch elsewhere.
Ranks that share a row trade their tokens for some of the channels or heads, and back.
"""

import logging
import sys
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch.nn.functional import pad, silu, softplus

from ....models.families.hybrids import Recurrences
from ..packing import Runs, Segments

log = logging.getLogger("slurmrl")
_CHUNK = 64

Scan = Callable[..., tuple[torch.Tensor, torch.Tensor]]
"""Takes queries, keys and values (1, N, heads, width), the log of the decay (1, N, heads) and any
more gates, and `initial_state` (sequences, heads, key width, value width). Returns the outputs and
the last states."""


def convolve(
    inputs_1CN: torch.Tensor,
    weight_CW: torch.Tensor,
    bias_C: torch.Tensor | None = None,
    *,
    segments: Segments,
    **unused: Any,
) -> torch.Tensor:
    """Each channel's causal convolution, and SiLU. The openings of segments are done again."""
    inputs_NC, group = inputs_1CN.squeeze(0).T, segments.groups.row
    if group.size == 1:
        return _convolve(inputs_NC, weight_CW, bias_C, segments).T[None]
    channels, missing = len(weight_CW), -len(weight_CW) % group.size
    inputs_NC = group.exchange(pad(inputs_NC, (0, missing)), cut=1, joined=0)
    weight_CW = group.own_part(pad(weight_CW, (0, 0, 0, missing)), 0)
    bias_C = None if bias_C is None else group.own_part(pad(bias_C, (0, missing)), 0)
    outputs_NC = group.exchange(_convolve(inputs_NC, weight_CW, bias_C, segments), cut=0, joined=1)
    return outputs_NC[:, :channels].T[None]


def _convolve(
    inputs_NC: torch.Tensor,
    weight_CW: torch.Tensor,
    bias_C: torch.Tensor | None,
    segments: Segments,
) -> torch.Tensor:
    assert segments.ancestry is not None
    width = weight_CW.shape[1]
    padded, weight_WC = pad(inputs_NC, (0, 0, width - 1, 0)), weight_CW.T.float()
    whole: Any = sum(padded[tap : tap + len(inputs_NC)] * weight_WC[tap] for tap in range(width))
    openings = (padded[segments.ancestry.windows_MW + width - 1] * weight_WC).sum(1)
    if bias_C is not None:
        whole, openings = whole + bias_C, openings + bias_C
    whole, openings = whole.to(inputs_NC.dtype), openings.to(inputs_NC.dtype)
    return silu(whole.index_copy(0, segments.ancestry.openings_M, openings))


def delta_rule(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    *,
    segments: Segments,
    plain: Scan,
    **unused: Any,
) -> tuple[torch.Tensor, None]:
    """Gated DeltaNet's scan. `plain` is transformers' own, for one sequence."""
    # Not inside the kernel, which would tune itself again for each range of lengths.
    query, key = _unit_length(query), _unit_length(key)
    return _scan("gated_delta_rule", plain, [query, key, value, g, beta], segments), None


def state_space(
    inputs_1NHD: torch.Tensor,
    dt: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    *,
    D: torch.Tensor,
    dt_bias: torch.Tensor,
    dt_limit: tuple[float, float],
    segments: Segments,
    **unused: Any,
) -> torch.Tensor:
    """Mamba 2's scan, which is linear attention with C as queries, B as keys, and a decay."""
    step_1NH = softplus(dt.float() + dt_bias).clamp(*dt_limit)
    query, key = (t.repeat_interleave(len(A) // t.shape[2], 2) for t in (C, B))
    value = (inputs_1NHD * step_1NH[..., None]).to(inputs_1NHD.dtype)
    inputs = [query, key, value, step_1NH * A]
    outputs = _scan("simple_gla", _decayed_attention, inputs, segments, scale=1.0)
    return outputs + inputs_1NHD * D[:, None].to(outputs.dtype)


PACKED = Recurrences(convolve, delta_rule, state_space)


def _unit_length(vectors: torch.Tensor) -> torch.Tensor:
    squares = vectors.float().square().sum(-1, keepdim=True)
    return (vectors * torch.rsqrt(squares + 1e-6)).to(vectors.dtype)


@torch.compiler.disable
def _scan(
    kernel: str, plain: Scan, inputs: list[torch.Tensor], segments: Segments, **options: Any
) -> torch.Tensor:
    """Scans the prefixes alone for their last states, and then the whole row."""
    ancestry, fast = segments.ancestry, _fast_scan(kernel) if segments.by_flash else None
    assert ancestry
    group = segments.groups.row
    inputs = [group.exchange(tensor, cut=2, joined=1) for tensor in inputs]

    def scan(tensors: list[torch.Tensor], states: torch.Tensor, bounds: Runs) -> Any:
        if fast is None:
            return _one_by_one(plain, tensors, states, bounds)
        # Both scans ask for the same outputs, so that only one set of kernels is compiled.
        ends = {"cu_seqlens": bounds.on_device, "cu_seqlens_cpu": bounds.on_host}
        return fast(*tensors, initial_state=states, output_final_state=True, **ends, **options)

    _, key, value, *_ = inputs
    zeros = partial(value.new_zeros, dtype=torch.float32)
    shape, count = (*key.shape[2:], value.shape[3]), len(ancestry.prefixes.lengths)
    states = zeros(1, *shape)
    if count:
        prefixes = [tensor.index_select(1, ancestry.prefix_places_P) for tensor in inputs]
        states = torch.cat([states, scan(prefixes, zeros(count, *shape), ancestry.prefixes)[1]])
    outputs = scan(inputs, states.index_select(0, ancestry.parents_S), segments.queries)[0]
    return group.exchange(outputs, cut=1, joined=2)


@cache
def _fast_scan(kernel: str) -> Scan | None:
    """flash-linear-attention's kernel of this name, if it can run here."""
    try:
        facts, module = import_module("fla.utils"), import_module(f"fla.ops.{kernel}")
    except ImportError as error:
        log.warning("recurrent layers are slow without slurmrl's extra `hybrid`: %s", error)
        return None
    if facts.IS_NVIDIA_HOPPER and not facts.TRITON_ABOVE_3_7_1:  # its gradients would be wrong
        log.warning("recurrent layers are slow on this GPU without Triton 3.7.1 or later")
        return None
    if facts.IS_NVIDIA_HOPPER:
        _shorten_tuning()
    return getattr(module, f"chunk_{kernel}")


def _shorten_tuning() -> None:
    """Each kernel is compiled in up to 48 variants to find the fastest, for minutes at every start.
    On Hopper, those with four warps and two stages are the fastest or nearly so."""
    modules = [module for name, module in sys.modules.copy().items() if name.startswith("fla.ops.")]
    for kernel in (value for module in modules for value in vars(module).values()):
        while type(kernel).__name__ == "Heuristics":
            kernel = kernel.fn
        if type(kernel).__name__.endswith("Autotuner"):
            usual = [each for each in kernel.configs if (each.num_warps, each.num_stages) == (4, 2)]
            kernel.configs = usual or kernel.configs


def _one_by_one(
    plain: Scan, inputs: list[torch.Tensor], states: torch.Tensor, bounds: Runs
) -> tuple[torch.Tensor, torch.Tensor]:
    parts = zip(states.split(1), *(t.split(bounds.lengths, 1) for t in inputs), strict=True)
    results = [plain(*rest, initial_state=state, output_final_state=True) for state, *rest in parts]
    outputs, last_states = zip(*results, strict=True)
    return torch.cat(outputs, 1), torch.cat(last_states)


def _decayed_attention(
    *inputs: torch.Tensor, initial_state: torch.Tensor, output_final_state: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Mamba 2's `Scan` for one sequence, C tokens at a time. transformers' own would take
    gigabytes for each thousand tokens."""
    state, outputs = initial_state, []
    chunks = (tensor.transpose(1, 2).float().split(_CHUNK, 2) for tensor in inputs)
    for query, key, value, decay in zip(*chunks, strict=True):
        so_far_1HC1 = decay.cumsum(2)[..., None]
        # The first `tril` keeps the exponent finite, and the second makes the weights causal.
        between_1HCC = (so_far_1HC1 - so_far_1HC1.mT).tril().exp().tril()
        outputs.append((query @ key.mT * between_1HCC) @ value + query @ state * so_far_1HC1.exp())
        total_1H11 = so_far_1HC1[:, :, -1:]
        state = state * total_1H11.exp() + (key * (total_1H11 - so_far_1HC1).exp()).mT @ value
    return torch.cat(outputs, 2).transpose(1, 2).to(inputs[2].dtype), state

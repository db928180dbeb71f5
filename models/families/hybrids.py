"""Families in which most layers are recurrent: Qwen3.5, Qwen3-Next and Nemotron-H.

Such a layer calls functions of its module for the convolution and the scan, and passes on to them
whatever keywords the model was called with. So a packed row needs only those functions replaced.
"""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from .base import PlainAttention
from .deepseek import SigmoidRouted
from .mixers import Mixer, recurrent_mixer
from .mtp import MtpLayout, nemotron_layout, qwen_layout

Function = Callable[..., Any]


class Recurrences(NamedTuple):
    """The trainer's functions for a packed row. Each takes the row's `segments` as a keyword."""

    convolve: Function
    delta_rule: Function
    state_space: Function


class GatedDeltaNet(PlainAttention):
    """Qwen3.5 and Qwen3-Next."""

    @property
    def convolution_width(self) -> int:
        return int(self.config.linear_conv_kernel_dim)

    @property
    def mtp(self) -> MtpLayout | None:
        return qwen_layout(self.config)

    def recurrence(self) -> Mixer:
        config = self.config
        heads = config.linear_num_value_heads, config.linear_num_key_heads
        widths = config.linear_key_head_dim, config.linear_value_head_dim
        # The delta rule reads the state once more, to find what it must correct.
        return recurrent_mixer(*heads, *widths, self.convolution_width, passes=3)

    def pack_recurrences(self, decoder: Any, packed: Recurrences) -> None:
        module, scan = sys.modules[type(decoder).__module__], "torch_chunk_gated_delta_rule"
        in_plain_torch = inspect.unwrap(getattr(module, scan))
        _divert(module, "causal_conv1d_fn", packed.convolve)
        _divert(module, scan, partial(packed.delta_rule, plain=in_plain_torch))


class NemotronH(SigmoidRouted):
    """Each layer is one of Mamba 2, attention, an MLP and experts."""

    @property
    def convolution_width(self) -> int:
        return int(self.config.conv_kernel)

    @property
    def mtp(self) -> MtpLayout | None:
        return nemotron_layout(self.config)

    def recurrence(self) -> Mixer:
        config = self.config
        heads = config.mamba_num_heads, config.n_groups
        widths = config.ssm_state_size, config.mamba_head_dim
        return recurrent_mixer(*heads, *widths, self.convolution_width)

    def pack_recurrences(self, decoder: Any, packed: Recurrences) -> None:
        module = sys.modules[type(decoder).__module__]
        _divert(module, "causal_conv1d_fn", packed.convolve)
        _divert(module, "mamba2_chunk_scan", packed.state_space)
        # With mamba_ssm installed, this would run the whole layer. None makes it go step by step.
        _divert(module, "mamba2_split_conv1d_scan_combined", lambda *inputs, **options: None)

    def mend(self, model: Any) -> None:
        # transformers bounds the time step by `time_step_min`, which is only for initializing, and
        # not when it decodes. vLLM, like the config, has no such bound.
        for module in model.modules():
            if hasattr(module, "time_step_limit"):
                module.time_step_limit = tuple(self.config.time_step_limit)


def _divert(module: Any, name: str, packed: Function) -> None:
    """Sends the calls of a module's function that have `segments` to `packed`.

    The others go to its version in plain torch, whatever kernels are installed, since that is what
    packing is checked against.
    """
    plain = inspect.unwrap(getattr(module, name))

    def diverted(*inputs: Any, **options: Any) -> Any:
        return (packed if "segments" in options else plain)(*inputs, **options)

    diverted.__wrapped__ = plain  # type: ignore[attr-defined]
    setattr(module, name, diverted)

"""Small corrections to vLLM that every run needs.

tests/unit/rollout/test_engines.py fails when one of the private parts that are used here moves.
"""

from typing import Any

from vllm.model_executor.models import registry
from vllm.v1.attention.backends import flash_attn

_NO_WINDOW = (-1, -1)


def inspect_models_in_process() -> None:
    """vLLM would spend ten seconds on a new interpreter to look at the model's class, so that it
    could still fork afterwards. Ours spawns its children, and imports that class anyway."""
    registry._run_in_subprocess = lambda inspect: inspect()


def schedule_windows_in_kernel() -> None:
    """If all layers have the same sliding window, vLLM schedules FlashAttention-3 ahead of the
    step. While no sequence has outgrown the window, that schedule is laid out for a kernel without
    one, and the CUDA graph's kernel misreads it. Models with mixed layers get no such schedule."""
    windows_of = flash_attn._get_sliding_window_configs

    def as_if_mixed(settings: Any) -> set[Any]:
        return windows_of(settings) | {_NO_WINDOW}

    flash_attn._get_sliding_window_configs = as_if_mixed

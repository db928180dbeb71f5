"""Sparing vLLM's scheduler the bookkeeping of tokens that need no new block of the KV cache.

That is most tokens, and a third of the scheduler's time, which limits a small model.
"""

from typing import Any

from vllm.v1.request import RequestStatus


def skip_needless_bookkeeping(scheduler: Any) -> None:
    """Patches the scheduler, if attention is plain: other caches change with every token."""
    manager, groups = scheduler.kv_cache_manager, scheduler.kv_cache_config.kv_cache_groups
    kinds = [type(group.kv_cache_spec).__name__ for group in groups]
    if kinds != ["FullAttentionSpec"]:
        return
    block, running = groups[0].kv_cache_spec.block_size, RequestStatus.RUNNING
    allocate, cache = manager.allocate_slots, manager.cache_blocks
    no_new_blocks = manager.empty_kv_cache_blocks

    def allocate_slots(request: Any, num_new_tokens: int, *others: Any, **named: Any) -> Any:
        fits = num_new_tokens == 1 and request.num_computed_tokens % block != 0
        if fits and request.status is running:
            return no_new_blocks
        return allocate(request, num_new_tokens, *others, **named)

    def cache_blocks(request: Any, num_computed_tokens: int, *others: Any, **named: Any) -> None:
        if num_computed_tokens % block == 0:
            cache(request, num_computed_tokens, *others, **named)

    manager.allocate_slots, manager.cache_blocks = allocate_slots, cache_blocks

"""What a model's sequences take in vLLM's cache, on one GPU of a worker.

vLLM has one pool of equal blocks. It sorts the layers into groups of one kind and of equal size,
and a block holds a page for each layer of one group. A page is a few tokens' keys and values, or
one recurrent state. So pages are padded to the largest, and groups to the same number of layers.
tests/unit/cluster/test_real_sizes.py compares these figures with vLLM's own.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

from ...config.buffers import PREFILL_TOKENS
from ...models.families.mixers import Mixer

_PAGE_TOKENS = (16, 32, 64, 128)  # the attention kernel chooses, and most take the first
_STATE_PAGES = 2  # the current state, and the one that is kept for the prefix cache
_UNSETTLED_TOKENS = 2 * PREFILL_TOKENS  # a window slides only after the two steps in flight

_Counted = tuple[tuple[Mixer, int], ...]
"""Each kind of layer, and how many there are of it."""


@dataclass(frozen=True)
class CacheNeeds:
    """Bytes on one GPU."""

    least: int
    """vLLM does not start with less."""
    longest_sequence: int
    """What a sequence of the greatest length holds as it is generated."""
    shortest_sequence: int
    """What any sequence holds if the model has recurrent layers, and otherwise 0."""

    def sequences(self, cache_bytes: int, wanted: int) -> int:
        """How many may run at once. vLLM refuses more than it has blocks for their states."""
        if not self.shortest_sequence:
            return wanted
        return max(1, min(wanted, cache_bytes // self.shortest_sequence))


@lru_cache
def cache_needs(
    mixers: _Counted, tokens: int, itemsize: int, gpus: int, in_fp8: bool = False
) -> CacheNeeds:
    """For sequences of up to `tokens`, on a worker that spans `gpus`."""
    usual, *others = (
        paged_needs(mixers, tokens, itemsize, gpus, page, in_fp8) for page in _PAGE_TOKENS
    )
    return CacheNeeds(
        max(each.least for each in (usual, *others)),
        usual.longest_sequence,
        usual.shortest_sequence,
    )


def paged_needs(
    mixers: _Counted, tokens: int, itemsize: int, gpus: int, page_tokens: int, in_fp8: bool = False
) -> CacheNeeds:
    """The same for a kernel whose pages hold a multiple of `page_tokens`."""
    counts = {mixer: n for mixer, n in mixers if mixer.cached_per_token or mixer.is_recurrent}
    key_bytes = 1 if in_fp8 else itemsize  # recurrent states stay as they are
    token_bytes = {m: m.cached_per_token * key_bytes // min(gpus, m.key_heads) for m in counts}
    state = max(4 * m.state + itemsize * m.convolved for m in counts) // gpus  # it is float32
    page = page_tokens * max(token_bytes.values()) or state
    page *= math.ceil(state / page) or 1
    fewest, most = min(counts.values()), max(counts.values())
    group = most if most < 1.5 * fewest else fewest

    def blocks(length: int, unsettled: int, state_pages: int) -> int:
        total = 0
        for mixer, count in counts.items():
            pages = state_pages + mixer.drafts
            if not mixer.is_recurrent:
                # A smaller page takes more tokens if that fills it exactly, and else is padded.
                fills = page % (page_tokens * token_bytes[mixer]) == 0
                held = page // token_bytes[mixer] if fills else page_tokens
                pages = math.ceil(length / held)
                if mixer.window:  # which need not begin where a page does
                    pages = math.ceil(min(length, mixer.window - 1 + unsettled) / held) + 1
            total += math.ceil(count / group) * pages
        return total

    block = group * page
    return CacheNeeds(
        least=block * (blocks(tokens, _UNSETTLED_TOKENS, _STATE_PAGES) + 1),  # one is never used
        longest_sequence=block * blocks(tokens, 1, _STATE_PAGES),
        shortest_sequence=block * blocks(1, 1, 1) if state else 0,
    )

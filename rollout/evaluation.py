"""Answering and scoring every held-out prompt, for an `eval` job, which has no trainer."""

import logging
import math
import time
from collections import deque
from collections.abc import Iterator

from ..config.errors import Fatal
from ..protocol.clock import awake_time
from ..protocol.exchange.tickets import Block
from .producer import GroupProducer, ScoredGroup

log = logging.getLogger("slurmrl")
_LOG_SECONDS = 30
_BLOCK_SEQUENCES = 64
_MOST_BLOCKS_UNSCORED = 256


def evaluate(
    producer: GroupProducer[ScoredGroup],
    rows: int,
    samples: int,
    patience: float = math.inf,
    first: int = 0,
    block_rows: int | None = None,
) -> Iterator[ScoredGroup]:
    """Yields a group for each row from `first` on, in order.

    The producer's engine must hold the weights. A reward's service may be down for `patience`
    seconds. `block_rows` is the plan's, for an engine that works in batches."""
    size = block_rows or max(1, _BLOCK_SEQUENCES // samples)
    queue = deque(Block(0, "evaluate", i, min(size, rows - i), 0) for i in range(first, rows, size))
    last_up = logged = awake_time()
    while queue or producer.blocks:
        if not producer.outage:
            last_up = awake_time()
        elif awake_time() - last_up > patience:
            raise Fatal(f"after {patience:g} s, {producer.outage}")
        if queue and producer.has_room() and len(producer.blocks) < _MOST_BLOCKS_UNSCORED:
            producer.start(queue.popleft())
        if producer.generating:
            producer.step()
        else:
            time.sleep(0.01)
        while (blocks := producer.blocks) and producer.is_scored(blocks[0]):
            yield from producer.take_groups(blocks[0])
            if awake_time() - logged > _LOG_SECONDS:
                logged = awake_time()
                log.info("%d of %d prompts", blocks[0].tickets.stop, rows)

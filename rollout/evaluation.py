"""Answering and scoring every held-out prompt once, with a worker's engine and its tasks."""

import math
import time
from collections import deque
from collections.abc import Iterator

from ..config.errors import Fatal
from ..data.group import Group
from ..protocol.exchange.tickets import Block
from .engines.base import Engine
from .jobs import Job, Tasks

_BLOCK_SEQUENCES = 64
_MOST_BLOCKS_UNSCORED = 256


def evaluate(
    engine: Engine, tasks: Tasks, rows: int, samples: int, patience: float = math.inf
) -> Iterator[Group]:
    """In the order of the rows. The engine must hold the weights. A reward's service may be down
    for `patience` seconds."""
    size = max(1, _BLOCK_SEQUENCES // samples)
    blocks = deque(Block(0, "evaluate", i, min(size, rows - i), 0) for i in range(0, rows, size))
    jobs: deque[Job] = deque()
    last_up = time.monotonic()
    while blocks or jobs:
        if not tasks.outage:
            last_up = time.monotonic()
        elif time.monotonic() - last_up > patience:
            raise Fatal(f"after {patience:g} s, {tasks.outage}")
        if blocks and engine.has_room() and len(jobs) < _MOST_BLOCKS_UNSCORED:
            jobs.append(job := Job(blocks.popleft()))
            for request in tasks.requests(job):
                engine.add(request)
        if any(job.is_generating for job in reversed(jobs)):
            for (job, ticket), completions in engine.step():
                tasks.score(job, ticket, completions)
        else:
            time.sleep(0.01)
        while jobs and jobs[0].is_scored:
            yield from jobs.popleft().groups()

"""Scoring saved samples as a worker would, on this machine."""

import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..config.errors import BadInput
from ..config.schema import Config
from ..rewards.pool import RewardPool, Scoring
from .kinds import login_kind
from .kinds.saved import SavedFile
from .login_node import checks, log, trials

_BATCHES_AHEAD, _PIXELS_AHEAD = 256, 1 << 28


def score(config: Config, path: Path, hide_torch: bool = False) -> Iterator[dict[str, Any]]:
    """Yield the rewards of each sample in a file of rows, in the file's order.

    Neighbours with the same row are scored in one call, as a group is. The samples of an evaluation
    get its rewards. `hide_torch` loads the tokenizer sooner, but the calling process can never
    import torch afterwards.
    """
    if (file := SavedFile(config, path)).is_evaluated:
        config = config.evaluation
        log.info(f"These are an evaluation's samples, so {config.rewards_key} grade them.")
    else:
        config = config.with_values({"eval.rewards": []})
    if not (config.rewards or config.robot.simulator):  # whose kind says why it cannot
        raise BadInput("the config has no rewards")
    config = config.with_values({"checkpoint.hook": None, "cluster.backend": "local"})
    config = (kind := login_kind(config)).without_method(config).without_environments()
    checks.check_function_files(config)
    trials.load_functions(config)
    config, batches = kind.saved_samples(config, file, hide_torch)
    pool, waiting = RewardPool(config, len(os.sched_getaffinity(0))), deque[Scoring]()
    try:
        for batch in batches:
            waiting.append(pool.submit(batch))
            pixels = 0 if batch.pixels is None else len(waiting) * batch.pixels.size
            if len(waiting) > (1 if pixels > _PIXELS_AHEAD else _BATCHES_AHEAD):
                yield from _scored(waiting.popleft())
        if not waiting:
            raise BadInput(f"{path} has no rows")
        for scoring in waiting:
            yield from _scored(scoring)
    finally:
        pool.close()


def _scored(scoring: Scoring) -> Iterator[dict[str, Any]]:
    scores = scoring.result()
    for place in range(len(scores.totals)):
        yield scores.of(place) | {"error": scores.errors.get(place)}

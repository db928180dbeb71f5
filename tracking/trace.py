"""Traces of torch's profiler, for `tracking.profile_steps`."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..protocol.run.attempt import Attempt


@contextmanager
def traced(attempt: Attempt, role: str, step: int, is_wanted: bool) -> Iterator[None]:
    """Profile the block if `is_wanted`, and write its trace into the attempt's folder."""
    if not is_wanted:
        yield
        return
    import torch

    with torch.profiler.profile() as profiler:
        yield
    attempt.traces.mkdir(exist_ok=True)
    profiler.export_chrome_trace(str(attempt.traces / f"{role}-step-{step}.json.gz"))

"""Traces of torch's profiler, for `tracking.profile_steps`."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..protocol import files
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
    files.create_folder(attempt.traces)
    profiler.export_chrome_trace(str(attempt.traces / f"{role}-step-{step}.json.gz"))

"""Noticing that the GPU waits for the engine's Python, so that a second worker would pay.

It only pays then: two engines each read all the weights for every token, and on a GPU that is
already busy they are slower than one. Which case holds depends on the host's CPU.
"""

import logging
from collections import deque
from collections.abc import Callable
from statistics import fmean

from ..protocol.clock import awake_time

log = logging.getLogger("slurmrl")
_SAMPLE_SECONDS, _SAMPLES = 0.25, 60
_LOW_PERCENT = 65


class Headroom:
    """Samples the GPU's utilization, in percent, and compares its recent mean with a threshold."""

    def __init__(
        self, utilization: Callable[[], float], clock: Callable[[], float] = awake_time
    ) -> None:
        self._utilization: Callable[[], float] | None = utilization
        self._clock, self._next_sample = clock, 0.0
        self._samples: deque[float] = deque(maxlen=_SAMPLES)

    def is_found(self) -> bool:
        """Call this while the engine generates. It is true once at most."""
        if self._utilization is None or self._clock() < self._next_sample:
            return False
        self._next_sample = self._clock() + _SAMPLE_SECONDS
        try:
            self._samples.append(self._utilization())
        except Exception as error:  # a MIG slice has no such figure
            log.info("there will be no second worker: cannot read the GPU's use: %s", error)
            self._utilization = None
        if len(self._samples) < _SAMPLES or fmean(self._samples) >= _LOW_PERCENT:
            return False
        log.info("the GPU is only %.0f%% busy; asking for a second worker", fmean(self._samples))
        self._utilization = None
        return True

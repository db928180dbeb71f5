"""How a worker spends its time and its GPUs, for the trainer's metrics."""

from ..protocol.clock import awake_time
from ..tracking.gpu import GpuMeter

_ZEROS = {"seconds": 0.0, "idle_seconds": 0.0, "load_seconds": 0.0, "pause_seconds": 0.0}


class Usage:
    """Figures that accumulate until a block of outcomes carries them to the trainer."""

    def __init__(self) -> None:
        self._since = awake_time()
        self._values = dict(_ZEROS)
        self._gpus = GpuMeter()

    def account(self, was_idle: bool) -> None:
        """Books the time since the last call."""
        now = awake_time()
        self._values["seconds"] += now - self._since
        if was_idle:
            self._values["idle_seconds"] += now - self._since
        self._since = now

    def keep_longest(self, name: str, seconds: float) -> None:
        self._values[name] = max(self._values[name], seconds)

    def take(self) -> dict[str, float]:
        """Returns the figures, and starts again from zero."""
        values, self._values = self._values, dict(_ZEROS)
        return values | self._gpus.take()

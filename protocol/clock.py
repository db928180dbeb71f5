"""The clock of every deadline. It stands still while this process is stopped.

Slurm suspends a job by stopping all of its processes, for minutes or for hours. By the system's
clocks, each would wake up to find that all the others had been silent for that long.
"""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import TypeVar

T = TypeVar("T")
# A thread reads the clock at each tick, so a longer gap between two readings is a suspension.
_TICK_SECONDS, _LONGEST_GAP_SECONDS = 0.4, 1.0

# The system's time and ours at the last reading. Replacing both at once needs no lock.
_last = (time.monotonic(),) * 2


def awake_time() -> float:
    """Return seconds like `time.monotonic`, except that a suspension adds only one."""
    global _last
    _start_ticking(os.getpid())  # a fork needs a thread of its own
    (before, awake), now = _last, time.monotonic()
    awake += min(now - before, _LONGEST_GAP_SECONDS)
    _last = (now, awake)
    return awake


def wait_until(deadline: float, wait: Callable[[float], T]) -> T:
    """Call `wait` with a timeout, and again if that ran out only because of a suspension."""
    while True:
        try:
            return wait(max(deadline - awake_time(), 0.001))
        except (TimeoutError, subprocess.TimeoutExpired):
            if awake_time() >= deadline:
                raise


@cache
def _start_ticking(pid: int) -> None:
    threading.Thread(target=_tick, name="clock", daemon=True).start()


def _tick() -> None:
    # A signal must wake the main thread, which is the only one that can handle it.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    while True:
        time.sleep(_TICK_SECONDS)
        awake_time()

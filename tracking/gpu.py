"""How busy and how full a process's GPUs are, as nvidia-smi would show."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from statistics import fmean

from .log import Record

_SAMPLE_SECONDS = 0.5

Reading = tuple[float, float]
"""The mean utilisation from 0 to 1, and the bytes in use on the fullest GPU."""


def read_gpus() -> Reading:
    """Take one reading of the GPUs that this process can see."""
    from torch import cuda

    gpus = range(cuda.device_count())  # by NVML, so also where only vLLM's children use CUDA
    return fmean(map(cuda.utilization, gpus)) / 100, max(map(cuda.device_memory_used, gpus))


class GpuMeter:
    """Sums readings in a thread, because one reading covers only a fraction of a second."""

    def __init__(self, read: Callable[[], Reading] = read_gpus) -> None:
        self._lock = threading.Lock()
        self._sums: dict[str, float] = {}
        threading.Thread(target=self._sample, args=(read,), daemon=True).start()

    def take(self) -> dict[str, float]:
        """Return the sums since the last call, for `gpu_metrics`."""
        with self._lock:
            sums, self._sums = self._sums, {}
        return sums

    def _sample(self, read: Callable[[], Reading]) -> None:
        with suppress(Exception):  # CPUs, a MIG slice, or no NVML: there is just no figure
            while True:
                busy, used = read()
                with self._lock:
                    self._sums = {
                        "gpu_readings": self._sums.get("gpu_readings", 0) + 1,
                        "gpu_busy": self._sums.get("gpu_busy", 0) + busy,
                        "gpu_bytes": max(self._sums.get("gpu_bytes", 0), used),
                    }
                time.sleep(_SAMPLE_SECONDS)


def gpu_metrics(role: str, taken: list[dict[str, float]]) -> Record:
    """A role's utilisation and peak memory, from what each of its processes' meters gave."""
    if not (taken := [sums for sums in taken if "gpu_readings" in sums]):
        return {}
    readings = sum(sums["gpu_readings"] for sums in taken)
    return {
        f"{role}_gpu_utilization": sum(sums["gpu_busy"] for sums in taken) / readings,
        f"{role}_gpu_memory_bytes": max(sums["gpu_bytes"] for sums in taken),
    }

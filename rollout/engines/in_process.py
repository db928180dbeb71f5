"""What the engines share whose networks are plain modules in the worker's own process."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ...runtime.device import take_peak_bytes
from ..weights.placement import Placement, pieces_of
from ..weights.replica import Replica
from .base import T
from .parking import Parked


class InProcessEngine:
    """Versions are copied into `model` by name. While the engine sleeps, that and the `others` are
    in host memory."""

    def __init__(self, model: Any, device: torch.device, others: Sequence[Any] = ()) -> None:
        self._model, self._device, self._networks = model, device, [model, *others]
        self._replica, self._version = Replica(self._load, device), 0
        self._parked: Parked | None = None

    def take_usage(self) -> dict[str, float]:
        peak = take_peak_bytes(self._device)
        return {"peak_bytes": peak} if peak else {}

    def on_replicas(self, method: Callable[..., T], *arguments: Any) -> list[T]:
        return [method(self._replica, *arguments)]

    def set_version(self, name: str, version: int) -> None:
        self._version = version

    def sleep(self) -> bool:
        self._parked = self._parked or Parked(self._networks)
        return True

    def wake(self) -> None:
        if parked := self._parked:
            self._parked = None
            parked.restore()

    def _load(self, tensors: Iterator[tuple[str, torch.Tensor]]) -> Placement:
        """The replica's `Loader`."""
        held, pieces = self._model.state_dict(), []
        for name, tensor in tensors:
            pieces += pieces_of(name, held[name].copy_(tensor), tensor.dtype)
        return Placement(pieces)

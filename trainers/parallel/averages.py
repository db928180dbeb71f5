"""Moving averages of the weights that train, such as an EMA or a sampler's lagging copy."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch

from .mesh import Mesh


class Average:
    """It is in float32, and is sharded and offloaded just as the master weights are.

    It has no network of its own. To be computed with, saved or restored, it changes places with the
    master weights for a while, so that the mesh's means of gathering those serve it too.
    """

    def __init__(
        self, mesh: Mesh, parameters: Iterable[torch.Tensor], decay: Callable[[int], float]
    ) -> None:
        """`decay` gives the share of itself that it keeps after a step."""
        self._mesh, self._decay = mesh, decay
        self._shares = {each: mesh.master_share(each).clone() for each in parameters}

    def follow(self, step: int) -> None:
        """Move towards the weights that this step has left."""
        for parameter, share in self._shares.items():
            share.lerp_(self._mesh.master_share(parameter), 1 - self._decay(step))

    def restart(self) -> None:
        """Forget all but the present weights."""
        for parameter, share in self._shares.items():
            share.copy_(self._mesh.master_share(parameter))

    @contextmanager
    def as_master(self, *parameters: torch.Tensor) -> Iterator[None]:
        self._exchange(parameters)
        try:
            yield
        finally:
            self._exchange(parameters)

    def _exchange(self, parameters: Iterable[torch.Tensor]) -> None:
        for parameter in parameters:
            own, master = self._shares[parameter], self._mesh.master_share(parameter)
            kept = master.clone()
            master.copy_(own)
            own.copy_(kept)

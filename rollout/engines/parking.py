"""Lending a worker's GPU to the trainer."""

from collections.abc import Iterable
from itertools import chain

import torch


class Parked:
    """Holds networks' weights in host memory. Their tensors stay, without storage, so that whatever
    refers to one of them, such as the placement of a delta, is right again after `restore`."""

    def __init__(self, networks: Iterable[torch.nn.Module]) -> None:
        tensors = (t for each in networks for t in chain(each.parameters(), each.buffers()))
        storages = {s.data_ptr(): s for t in tensors if (s := t.untyped_storage()).resizable()}
        self._copies = []
        for storage in storages.values():
            self._copies.append((storage, torch.UntypedStorage(storage.nbytes()).copy_(storage)))
            storage.resize_(0)
        torch.cuda.empty_cache()

    def restore(self) -> None:
        for storage, copy in self._copies:
            storage.resize_(copy.nbytes())
            storage.copy_(copy)

"""Publishing made-up changes with the trainer's real writer. Benchmarks use this too."""

import torch

from slurmrl.protocol.weights.pieces import BITS
from slurmrl.protocol.weights.versions import version_name
from slurmrl.trainers.state.writer import StateWriter


def nudge(tensors, share):
    """Move that share of the elements to a neighbouring value, in place."""
    for tensor in tensors.values():
        moved = (torch.rand_like(tensor, dtype=torch.float32) < share) & (tensor != 0)
        signs = torch.randint_like(tensor, 2, dtype=BITS[tensor.itemsize]) * 2 - 1
        tensor.view(signs.dtype).add_(signs * moved)
    return tensors


class Publisher:
    def __init__(self, parent, device="cpu"):
        parent.mkdir(parents=True, exist_ok=True)
        self.parent, self.folders = parent, []
        self.writer = StateWriter(torch.device(device), 0)

    def publish(self, *files):
        folder, count = self.parent / version_name(1, len(self.folders)), len(files)
        suffixes = [f"-{n:05}-of-{count:05}" * (count > 1) for n in range(1, count + 1)]
        named = [
            (f"{suffix}.safetensors", own) for suffix, own in zip(suffixes, files, strict=True)
        ]
        as_delta = self.writer.compare(named, wants_delta=bool(self.folders))
        self.writer.has_finished.clear()
        self.writer.write_version(folder, as_delta)
        self.writer.has_finished.wait()
        kind, base = ("delta", self.folders[-1].name) if as_delta else ("full", None)
        self.writer.seal_if_written(folder, kind, base, {})
        self.folders.append(folder)
        return folder

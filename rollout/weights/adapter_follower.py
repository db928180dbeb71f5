"""Following versions that hold only a LoRA adapter, which is small enough to load whole."""

from ...models import adapters
from ...models.trained_weights import trained_weights
from ...protocol import files
from ...protocol.clock import awake_time
from ...protocol.weights.manifest import read_manifest
from ...protocol.weights.tensors import read_file
from ...runtime.process import Process
from ..engines.base import WeightHolder
from ..usage import Usage
from .follower import Follower


class AdapterFollower(Follower):
    """Gives the engine a checked copy, which it may read again while requests run. That is on the
    node's own disk, unless the engine's GPUs on other nodes must read it too."""

    def __init__(self, process: Process, engine: WeightHolder, usage: Usage) -> None:
        super().__init__(process, engine, usage)
        self._loads = 0
        plan = process.assignment.memory.worker
        folder = process.submission.folder if plan and plan.nodes > 1 else process.scratch
        self._copies = folder / f"adapters-{process.assignment.name}"
        files.remove(self._copies)

    def _advance(self, wanted: str) -> None:
        config, source, started = self._process.config, self._versions / wanted, awake_time()
        shards = read_manifest(source).shards.items()
        tensors = {n: t for file, shard in shards for n, t in read_file(source / file, shard)}
        self._loads += 1
        (copy := self._copies / str(self._loads)).mkdir(parents=True)
        adapters.write_adapter(copy, tensors, config)
        self._engine.use_adapter(copy)
        files.remove(self._copies / str(self._loads - 2 * trained_weights(config).adapter_slots))
        self._hold(wanted, started)

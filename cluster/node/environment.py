"""Builds the environment variables of each rank, worker, teacher and scorer on a node."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...config.errors import Fatal
from ...config.schema import Config
from ...rollout.engines.table import engine_spec
from ...runtime.children import output_of
from ..plan.placement import Plan
from .compiler_cache import compiler_variables, is_torchs_default

_DEVICE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_INHERITED_RANK = re.compile(
    r"(LOCAL_|GROUP_)?(RANK|WORLD_SIZE)|LOCAL_SIZE|MASTER_.*|TORCHELASTIC_.*"
)
_DEFAULTS = {
    "HF_HUB_OFFLINE": "1",
    "PYTHONUNBUFFERED": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "TORCH_NCCL_ENABLE_MONITORING": "0",  # it would take a suspension for a hang
    # Threads spin briefly. For long, they would starve the node's other role; not at all, and
    # each small operation would wait for them to wake.
    "GOMP_SPINCOUNT": "20000",
    "KMP_BLOCKTIME": "1",
    "THP_MEM_ALLOC_ENABLE": "1",  # huge pages for torch's large buffers, which fault in faster
}


def visible_gpus(environ: Mapping[str, str] = os.environ) -> list[str]:
    """Return the GPUs that this process may use. They are strings, since they may be UUIDs."""
    for name in _DEVICE_VARIABLES:
        if name in environ:
            return [gpu for gpu in environ[name].split(",") if gpu not in ("", "-1", "NoDevFiles")]
    return re.findall(r"^GPU (\d+):", output_of("nvidia-smi", "-L"), re.MULTILINE)


def computes_on_gpu(plan: Plan, environ: Mapping[str, str]) -> bool:
    """Return whether the job uses its GPUs. A test cluster's fake ones are only assigned."""
    return plan.gpus_per_node > 0 and environ.get("DS_ACCELERATOR") != "cpu"


class NodeEnvironment:
    """Divides a node's GPUs and CPUs among its processes, as the plan says."""

    def __init__(self, plan: Plan, index: int, scratch: Path, inherited: Mapping[str, str]) -> None:
        self._plan, self._index, self._node = plan, index, plan.nodes[index]
        self._scratch = scratch
        self._gpus = visible_gpus(inherited) if plan.gpus_per_node else []
        if len(self._gpus) < plan.gpus_per_node:
            raise Fatal(
                f"cluster.gpus_per_node is {plan.gpus_per_node}, "
                f"but {os.uname().nodename} shows {len(self._gpus)} GPUs"
            )
        self.on_gpu = computes_on_gpu(plan, inherited)
        cpus = len(os.sched_getaffinity(0))
        # On CPUs the roles mostly wait for each other, so each may use all cores.
        per_role = (self._node.ranks, len(self._node.workers), len(self._node.scorers))
        threads = max(1, cpus // max(1, sum(per_role) if self.on_gpu else max(per_role)))
        self._common = {
            **_DEFAULTS,
            "OMP_NUM_THREADS": str(threads),
            **{
                name: value
                for name, value in inherited.items()
                if name not in _DEVICE_VARIABLES and not _INHERITED_RANK.fullmatch(name)
                if not is_torchs_default(name, value)
            },
            "TMPDIR": str(scratch),
            # Libraries call tools, such as ninja, that are installed beside the interpreter.
            "PATH": f"{inherited.get('PATH', os.defpath)}:{os.path.dirname(sys.executable)}",
        }
        if not self.on_gpu:
            self._common["DS_ACCELERATOR"] = "cpu"

    def for_rank(self, local_rank: int, spans_hosts: bool) -> dict[str, str]:
        """Return a rank's variables. It sees all of the trainer's GPUs on this node."""
        first = sum(node.ranks for node in self._plan.nodes[: self._index])
        numbers = {
            "RANK": first + local_rank,
            "LOCAL_RANK": local_rank,
            "WORLD_SIZE": self._plan.ranks,
            "LOCAL_WORLD_SIZE": self._node.ranks,
            "LOCAL_SIZE": self._node.ranks,
        }
        variables = {name: str(number) for name, number in numbers.items()}
        if not any(name.endswith("_ALLOC_CONF") for name in self._common):
            # Packed micro-batches differ in size, and would fragment fixed segments.
            variables["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
        return self._for("trainer", self._node.trainer_gpus, loopback=not spans_hosts) | variables

    def for_worker(self, index: int, tensor_parallel: int, config: Config) -> dict[str, str]:
        """Return a worker's variables. An index beyond the plan's workers shares their GPUs."""
        workers = self._plan.with_tensor_parallel(tensor_parallel).nodes[self._index].workers
        spans = self._plan.worker_span > 1
        variables = self._for("worker", workers[index % len(workers)], loopback=not spans)
        return engine_spec(config, self.on_gpu).environment(variables, index, self.on_gpu, spans)

    def for_service(self, role: str, positions: Sequence[int]) -> dict[str, str]:
        return self._for(role, positions, loopback=True)

    def _for(self, role: str, positions: Sequence[int], loopback: bool) -> dict[str, str]:
        variables = {
            "CUDA_VISIBLE_DEVICES": ",".join(self._gpus[position] for position in positions)
        }
        if loopback:
            variables |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        return compiler_variables(self._scratch, role) | self._common | variables

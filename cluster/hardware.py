"""Finds the sizes of a job's GPUs and hosts, which the memory plan takes as its input."""

import os
import re
import sys
from contextlib import suppress

from ..config.errors import Fatal
from ..config.schema import Config
from ..runtime.children import output_of
from .backends import backend_for
from .node.environment import computes_on_gpu, visible_gpus
from .plan.memory import Hardware
from .plan.placement import Plan

# What the driver reports, in whole GiB, which is less than the name on the box. Where one name
# stands for several sizes (A100, V100, GH200), a site's gpu_type must give the size.
_KNOWN_GPUS = {
    "a10": 22, "a10g": 22, "a30": 24, "a40": 44, "a5000": 23, "a6000": 47, "b200": 178, "h20": 95,
    "h100": 79, "h200": 139, "h800": 79, "l4": 22, "l40": 44, "l40s": 44, "mi300x": 191, "t4": 15,
}  # fmt: skip
_ASK_TORCH = "import torch; print(torch.cuda.get_device_properties(0).total_memory)"


def expected_hardware(config: Config, placement: Plan) -> Hardware | None:
    """Return what the login node expects, or None if the job's GPUs are unknown or absent."""
    cluster = config.cluster
    if not placement.gpus_per_node:
        return None
    if backend_for(config).runs_here and computes_on_gpu(placement, {**os.environ, **cluster.env}):
        with suppress(Fatal):  # the job will say what is wrong with them
            return found_hardware(config, placement)
    size = cluster.gpu_memory_gb or gibibytes_of_type(cluster.gpu_type or "")
    return _hardware(config, placement, int(size * 2**30)) if size else None


def found_hardware(config: Config, placement: Plan) -> Hardware:
    """Return what this node of the job has. `cluster.gpu_memory_gb` can only lower that."""
    if not placement.gpus_per_node:
        return _hardware(config, placement, None)
    given = config.cluster.gpu_memory_gb
    sizes = [int(given * 2**30)] if given else []
    if computes_on_gpu(placement, {**os.environ, **config.cluster.env}):
        sizes.append(smallest_gpu_bytes())
    return _hardware(config, placement, min(sizes, default=None))


def gibibytes_of_type(gpu_type: str) -> float | None:
    """Return the size for a name such as `h100`, `nvidia_a100-80gb` or a MIG slice's `3g.40gb`."""
    name = gpu_type.lower()
    words = re.findall(r"[a-z0-9]+", name)
    known = next((_KNOWN_GPUS[word] for word in words if word in _KNOWN_GPUS), None)
    stated = re.findall(r"(\d+)gb?(?![a-z0-9.])", name) or re.findall(r"[av]100[-_](\d\d)$", name)
    if not stated:
        return known
    size = int(stated[-1])
    if known and 0.9 * size < known <= size:
        return known
    return size - 1 if size > 32 else 0.97 * size


def smallest_gpu_bytes() -> int:
    """Return the size of the smallest GPU that this process sees.

    nvidia-smi answers at once, but knows neither MIG slices nor other makers' GPUs. torch knows
    both, but takes seconds to import.
    """
    visible = visible_gpus()
    if not any(name.startswith("MIG") for name in visible):
        query = ("--query-gpu=index,uuid,memory.total", "--format=csv,noheader,nounits")
        table = output_of("nvidia-smi", *query, timeout=300)
        rows = re.findall(r"^(\d+), (\S+), (\d+)$", table, re.MULTILINE)
        # Within a job, nvidia-smi and Slurm may number the same GPUs differently.
        if ours := [row for row in rows if row[0] in visible or row[1] in visible] or rows:
            return min(int(row[2]) for row in ours) << 20
    answer = output_of(sys.executable, "-P", "-c", _ASK_TORCH, timeout=300).strip()
    if answer.isdecimal():
        return int(answer)
    raise Fatal(
        "the job has GPUs, but neither nvidia-smi nor torch can use them. Install a build of torch "
        "that suits the driver, or set cluster.gpus_per_node=0 to run on CPUs."
    )


def _hardware(config: Config, placement: Plan, gpu_bytes: int | None) -> Hardware:
    backend = backend_for(config)
    host_bytes = backend.host_bytes(config, placement) if gpu_bytes else None
    return Hardware(gpu_bytes, host_bytes, can_grow=not backend.runs_here)

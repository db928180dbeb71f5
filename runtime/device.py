"""The device and the dtype that a rank or a worker computes with. Imports torch on demand."""

import logging
from functools import cache
from pathlib import Path
from typing import Any

from ..config.errors import Fatal
from ..config.schema import Config

log = logging.getLogger("slurmrl")


def select_device(on_gpu: bool, index: int = 0) -> Any:
    """Makes the GPU `index` current and returns it, or else the CPU."""
    import torch

    if not on_gpu:
        return torch.device("cpu")
    require_gpus()
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def require_gpus() -> None:
    """Raises Fatal if torch cannot use the job's GPUs. It takes none of their memory."""
    import torch

    if not torch.cuda.is_available():
        raise Fatal(
            f"the job has GPUs, but torch {torch.__version__} cannot use them. Install a build "
            "that suits the driver, or set cluster.gpus_per_node=0 to run on CPUs."
        )


def gpu_bytes(device: Any) -> int | None:
    """The GPU's total memory, or None for a CPU."""
    import torch

    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


def compute_dtype(config: Config, on_gpu: bool) -> str:
    """The dtype of the forward pass, with `trainer.dtype=auto` resolved."""
    if config.trainer.dtype != "auto":
        return config.trainer.dtype
    # On a CPU that has to emulate bfloat16, it is far slower than float32.
    is_native = on_gpu or "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    return "bfloat16" if is_native else "float32"


def product_in_fp32(left: Any, right: Any) -> Any:
    """The product of two matrices, not rounded to their dtype. It has no gradient."""
    import torch

    if left.is_cuda and not torch.version.hip and left.dtype != torch.float32:
        return torch.mm(left, right, out_dtype=torch.float32)
    return left.float() @ right.float()


@cache
def compiler_works(device: Any) -> bool:
    """Whether `torch.compile` does. Many compute nodes have no C compiler."""
    import torch

    try:
        torch.compile(lambda tensor: tensor + 1)(torch.ones(2, device=device))
    except Exception as error:
        log.warning("training without torch.compile, which fails here: %s", error)
        return False
    return True


def has_flash(device: Any, dtype: Any) -> bool:
    """Whether torch's FlashAttention runs on this device, in this dtype."""
    import torch

    is_recent = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    return is_recent and dtype == torch.bfloat16

"""What a rank or a worker computes on. Imports torch only when called."""

from pathlib import Path
from typing import Any

from ..config.errors import Fatal
from ..config.schema import Config


def select_device(on_gpu: bool, index: int = 0) -> Any:
    import torch

    if not on_gpu:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise Fatal(
            f"the job has GPUs, but torch {torch.__version__} cannot use them. Install a build "
            "that suits the driver, or set cluster.gpus_per_node=0 to run on CPUs."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def gpu_bytes(device: Any) -> int | None:
    import torch

    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


def compute_dtype(config: Config, on_gpu: bool) -> str:
    if config.trainer.dtype != "auto":
        return config.trainer.dtype
    return "bfloat16" if on_gpu or _cpu_has_bfloat16() else "float32"


def _cpu_has_bfloat16() -> bool:
    """Where it has to be emulated, it is far slower than float32."""
    try:
        return "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    except OSError:
        return False


def product_in_fp32(left: Any, right: Any) -> Any:
    """Of two matrices, without rounding it to their own dtype. It has no gradient."""
    import torch

    if left.is_cuda and not torch.version.hip and left.dtype != torch.float32:
        return torch.mm(left, right, out_dtype=torch.float32)
    return left.float() @ right.float()

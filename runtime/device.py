"""The device and the dtype that a rank or a worker computes with. Imports torch on demand."""

import logging
from functools import cache
from pathlib import Path
from typing import Any

from ..config.errors import Fatal
from ..config.schema import Config

log = logging.getLogger("slurmrl")
# Without this, that fusion would compile again for each range of token counts.
_COMPILER_OPTIONS = {"triton.mix_order_reduction_non_strict_mode": True}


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


def take_peak_bytes(device: Any) -> int:
    """The most that tensors have taken of a GPU since the last call, or 0 for a CPU."""
    import torch

    if device.type != "cuda":
        return 0
    peak = torch.cuda.max_memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    return peak


def compute_dtype(config: Config, on_gpu: bool) -> str:
    """The dtype of the forward pass, with `trainer.dtype=auto` resolved."""
    if config.trainer.dtype != "auto":
        return config.trainer.dtype
    # On a CPU that has to emulate bfloat16, it is far slower than float32.
    is_native = on_gpu or "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    return "bfloat16" if is_native else "float32"


def send(tensor: Any, device: Any) -> Any:
    """Moves a tensor from the host. Unlike `to`, this does not wait for a GPU's queued work."""
    is_pinned = str(device).startswith("cuda") and tensor.is_cpu
    return (tensor.pin_memory() if is_pinned else tensor).to(device, non_blocking=is_pinned)


def product_in_fp32(left: Any, right: Any) -> Any:
    """The product of two matrices, not rounded to their dtype. It has no gradient."""
    import torch

    if left.is_cuda and not torch.version.hip and left.dtype != torch.float32:
        return torch.mm(left, right, out_dtype=torch.float32)
    return left.float() @ right.float()


def compiles(config: Config, device: Any) -> bool:
    """Whether layers are to be compiled, with `trainer.compile=null` resolved, and can be."""
    wanted = config.trainer.compile
    return (device.type == "cuda" if wanted is None else wanted) and compiler_works(device)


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


def compile_layer(forward: Any, dynamic: bool | None) -> Any:
    """All layers of a kind share the same compiled code. `dynamic` is `torch.compile`'s."""
    import torch

    torch._dynamo.config.suppress_errors = True  # a layer that cannot be traced warns, and runs
    torch._dynamo.config.recompile_limit = 32  # Gemma 4 has six kinds of layer
    torch._dynamo.config.specialize_float = True  # or it finds that out, and traces all again
    known = torch._inductor.list_options()
    options: dict[str, Any] = {name: v for name, v in _COMPILER_OPTIONS.items() if name in known}
    return torch.compile(forward, dynamic=dynamic, options=options)


def has_flash(device: Any, dtype: Any) -> bool:
    """Whether torch's FlashAttention runs on this device, in this dtype."""
    import torch

    is_recent = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    return is_recent and dtype == torch.bfloat16

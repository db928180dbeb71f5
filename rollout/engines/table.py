"""The table of engines: what the planner and the launcher need to know about each.

Login nodes import this module, so it imports an engine, and torch with it, only to start one.
To add an engine, implement `base.Engine`, give it a row in `ENGINES`, and allow its name in the
config's `rollout.engine`.
"""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from ...config.errors import Fatal
from ...config.schema import Config
from ...runtime.device import compute_dtype, gpu_bytes, require_gpus, select_device
from ..kinds import worker_kind

if TYPE_CHECKING:
    from ...protocol.exchange.meetings import WorkerNode
    from ...protocol.run.directory import Facts
    from ...protocol.run.memory import WorkerPlan
    from .base import Engine

Variables = dict[str, str]


@dataclass(frozen=True)
class EngineSpec:
    """One row of `ENGINES`."""

    title: str
    """Its name in messages."""
    package: str
    """What it imports."""
    module: str
    """Our own module for it, relative to this folder."""
    start: Callable[[Path, Config, "Facts", int, bool, "WorkerPlan", "WorkerNode | None"], "Engine"]
    """Takes the arguments of `start_engine`."""
    environment: Callable[..., Variables] = lambda variables, *_: variables
    """Adds what it needs to a worker's environment variables. It is also given the worker's
    index on its node, whether the worker computes on GPUs, and whether it spans nodes."""
    is_tensor_parallel: bool = False
    """Whether one worker can span several GPUs, and nodes. Its `module` then has `assist`."""
    batches_continuously: bool = False
    """Whether a scheduler moves single sequences through a KV cache whose size the memory plan
    sets. Otherwise the engine decodes one whole group at a time, and needs the cache of that."""
    serves_trainer: bool = False
    """Whether the trainer needs its `package` too, so that a job without workers does."""
    advice: str = ""
    """How to install it."""

    def advice_if_missing(self) -> str | None:
        """What to tell the user if the engine is not installed."""
        return None if find_spec(self.package) else f"{self.title} is not installed. {self.advice}"


def engine_spec(config: Config, on_gpu: bool) -> EngineSpec:
    """The engine that the config's workers use."""
    if config.rollout.engine == "auto":
        kind = worker_kind(config)
        return ENGINES[kind.engine_on_gpu if on_gpu else kind.engine_on_cpu]
    return ENGINES[config.rollout.engine]


def import_engine(config: Config, on_gpu: bool) -> None:
    """Do the part of `start_engine` that needs no GPU, and so need not wait for one to be free."""
    spec = engine_spec(config, on_gpu)
    if advice := spec.advice_if_missing():
        raise Fatal(advice)
    if on_gpu:
        require_gpus()  # first, since an engine's own import would fail less clearly
    import_module(spec.module, __package__)


def start_engine(
    model: Path,
    config: Config,
    facts: "Facts",
    seed: int,
    on_gpu: bool,
    plan: "WorkerPlan",
    span: "WorkerNode | None" = None,
) -> "Engine":
    """Starts the config's engine in this process. It must be given weights before it generates."""
    import_engine(config, on_gpu)
    return engine_spec(config, on_gpu).start(model, config, facts, seed, on_gpu, plan, span)


def assist_engine(
    model: Path, config: Config, facts: "Facts", on_gpu: bool, span: "WorkerNode"
) -> Callable[[], bool]:
    """Gives this node's GPUs to an engine on another. The result says if they are still there."""
    module = import_module(engine_spec(config, on_gpu).module, __package__)
    return module.assist(model, config, facts, gpu_bytes(select_device(on_gpu)), span)


def _start_transformers(
    model: Path,
    config: Config,
    facts: "Facts",
    seed: int,
    on_gpu: bool,
    plan: "WorkerPlan",
    span: "WorkerNode | None",
) -> "Engine":
    from .transformers_engine import TransformersEngine

    dtype, device = compute_dtype(config, on_gpu), select_device(on_gpu)
    return TransformersEngine(model, config, dtype, device, facts.stop_token_ids)


def _diffusers_environment(variables: Variables, *_: object) -> Variables:
    """The plan counts the larger of denoising and decoding, and fixed segments would keep both."""
    if any(name.endswith("_ALLOC_CONF") for name in variables):
        return variables
    return variables | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


def _start_diffusers(
    model: Path,
    config: Config,
    facts: "Facts",
    seed: int,
    on_gpu: bool,
    plan: "WorkerPlan",
    span: "WorkerNode | None",
) -> "Engine":
    from ..diffusion.engine import DiffusersEngine

    config = config.with_values({"diffusion.sampling_batch": plan.batch_samples})
    return DiffusersEngine(model, config, compute_dtype(config, on_gpu), select_device(on_gpu))


def _start_robot(
    model: Path,
    config: Config,
    facts: "Facts",
    seed: int,
    on_gpu: bool,
    plan: "WorkerPlan",
    span: "WorkerNode | None",
) -> "Engine":
    from ..robots.engine import RobotEngine

    return RobotEngine(model, config, compute_dtype(config, on_gpu), select_device(on_gpu))


def _start_vllm(
    model: Path,
    config: Config,
    facts: "Facts",
    seed: int,
    on_gpu: bool,
    plan: "WorkerPlan",
    span: "WorkerNode | None",
) -> "Engine":
    from .vllm.engine import VllmEngine

    device = select_device(on_gpu)
    return VllmEngine(model, config, facts, seed, gpu_bytes(device), plan, span)


def _vllm_environment(
    variables: Variables, index: int, on_gpu: bool, spans_nodes: bool = False
) -> Variables:
    defaults = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_CACHE_ROOT": os.path.join(variables["TMPDIR"], "vllm_cache_root"),
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "1000000",  # it would take a suspension for a hang
        # Ten ports for each worker, below the range from which the system hands them out.
        "VLLM_PORT": str(10000 + (os.getpid() * 32 + index) % 2000 * 10),
    }
    required = {
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    }
    if spans_nodes:
        del required["VLLM_HOST_IP"], defaults["VLLM_PORT"]  # its GPUs would race for those ports
        defaults["VLLM_HOST_IP"] = _own_address(variables.get("GLOO_SOCKET_IFNAME", ""))
    if not on_gpu:
        required["VLLM_TARGET_DEVICE"] = "cpu"
    # Expandable segments cannot be shared between processes, as vLLM's all-reduce must.
    for name in variables:
        if name.endswith("_ALLOC_CONF"):
            options = variables[name].split(",")
            required[name] = ",".join(o for o in options if "expandable_segments" not in o)
    return defaults | variables | required


def _own_address(interface: str) -> str:
    """As gloo finds it. vLLM's own way needs a route to the internet."""
    addresses = psutil.net_if_addrs().get(interface.split(",")[0], ())
    named = (each.address for each in addresses if each.family == socket.AF_INET)
    return next(named, None) or socket.gethostbyname(socket.gethostname())


ENGINES = {
    "transformers": EngineSpec(
        "transformers", "transformers", ".transformers_engine", _start_transformers
    ),
    "diffusers": EngineSpec(
        "diffusers",
        "diffusers",
        "..diffusion.engine",
        _start_diffusers,
        _diffusers_environment,
        serves_trainer=True,
        advice="Run `pip install '.[diffusion]'` in slurmrl's folder.",
    ),
    "robot": EngineSpec("a robot policy's engine", "torch", "..robots.engine", _start_robot),
    "vllm": EngineSpec(
        "vLLM",
        "vllm",
        ".vllm.engine",
        _start_vllm,
        _vllm_environment,
        is_tensor_parallel=True,
        batches_continuously=True,
        advice="Run `pip install '.[vllm]'` in slurmrl's folder, or set "
        "rollout.engine=transformers, which is much slower.",
    ),
}

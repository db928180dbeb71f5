"""The task of `doctor` on each node. It records its findings as it goes, in case it hangs."""

import json
import os
import platform
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ...config.schema import Config
from ...protocol import files
from ...protocol.clock import awake_time
from ...rollout.engines.table import engine_spec
from ...runtime.children import python_command
from ..node.environment import visible_gpus

_PACKAGES = (
    "torch", "deepspeed", "transformers", "safetensors", "omegaconf", "psutil", "xxhash",
    "zstandard", "math_verify", "mlflow",
)  # fmt: skip
_EXTRAS = ("diffusers",)
"""These are tried only where they are installed."""
_RENDEZVOUS_SECONDS = 180
_REPEATS = 5


@dataclass
class Findings:
    """What the probe has found on one node so far."""

    host: str
    system: str
    """The operating system and Python. Within a container, they are the image's."""
    versions: dict[str, str] = field(default_factory=dict)
    gpus: list[str] = field(default_factory=list)
    gpu_bytes: int | None = None
    """The size of the smallest GPU."""
    rendering: list[str] = field(default_factory=list)
    """Where MuJoCo is installed, what draws a simulator's frames: on each GPU, or without any."""
    all_reduce: dict[str, Any] | None = None
    file_lag_seconds: float | None = None
    problems: list[str] = field(default_factory=list)


def findings_path(folder: Path, index: int) -> Path:
    return folder / f"findings-{index}.json"


class Probe:
    """Tries the imports, the GPUs and rendering, and between nodes the network and the folder."""

    def __init__(self, folder: Path, index: int, nodes: int, gpus: int) -> None:
        self.folder, self.index, self.nodes, self.gpus = folder, index, nodes, gpus
        self.on_gpu = gpus > 0 and os.environ.get("DS_ACCELERATOR") != "cpu"
        self.found = Findings(socket.gethostname(), _system())

    def run(self) -> None:
        if not self.on_gpu:
            os.environ["DS_ACCELERATOR"] = "cpu"
        engine = engine_spec(Config(), self.on_gpu)
        for name in dict.fromkeys((*_PACKAGES, engine.package, *filter(find_spec, _EXTRAS))):
            self.check(f"import {name}", self.load, name)
        self.check("GPUs", self.try_gpus)
        if find_spec("mujoco"):
            for gpu in visible_gpus()[: self.gpus] if self.on_gpu else [""]:
                self.check("rendering", self.try_rendering, gpu)
        if self.nodes > 1:
            self.check("all-reduce", self.try_network)

    def check(self, what: str, step: Callable[..., None], *arguments: Any) -> None:
        """Run one step, which is on record as a problem until it has succeeded."""
        self.found.problems.append(f"{what} did not finish")
        files.write_json(findings_path(self.folder, self.index), self.found)
        try:
            step(*arguments)
            self.found.problems.pop()
        except Exception as error:
            self.found.problems[-1] = f"{what}: {type(error).__name__}: {str(error)[:500]}"
        files.write_json(findings_path(self.folder, self.index), self.found)

    def load(self, name: str) -> None:
        self.found.versions[name] = str(getattr(import_module(name), "__version__", ""))

    def try_gpus(self) -> None:
        if len(listed := visible_gpus()) < self.gpus:
            raise RuntimeError(f"the job asked for {self.gpus}, and sees {len(listed)}")
        if not self.on_gpu:
            self.found.gpus = ["unused (DS_ACCELERATOR=cpu)"] * self.gpus
            return
        import torch

        for index in range(self.gpus):
            # A build for another architecture lists the GPU, and fails only at a kernel.
            ones = torch.ones(256, 256, dtype=torch.bfloat16, device=f"cuda:{index}")
            if not (ones @ ones).eq(256).all():
                raise RuntimeError(f"GPU {index} multiplies wrongly")
            card = torch.cuda.get_device_properties(index)
            self.found.gpus.append(f"{card.name} ({card.total_memory >> 30} GiB)")
            self.found.gpu_bytes = min(card.total_memory, self.found.gpu_bytes or card.total_memory)

    def try_rendering(self, gpu: str) -> None:
        """In a process of its own, as a worker's simulators do, since a driver may crash it."""
        command = python_command("cluster.side_jobs.render_probe")
        variables = os.environ | {"CUDA_VISIBLE_DEVICES": gpu}
        tried = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)
        if tried.returncode:
            raise RuntimeError(
                tried.stdout.strip() or f"it ended with the status {tried.returncode}"
            )
        self.found.rendering.append(tried.stdout.strip())

    def try_network(self) -> None:
        """Form a process group, and time an all-reduce and a new file's way to the other nodes."""
        import torch.distributed as dist

        timeout, path = timedelta(seconds=_RENDEZVOUS_SECONDS), self.folder / "address.json"
        if self.index == 0:
            store = dist.TCPStore(self.found.host, 0, None, True, timeout, wait_for_workers=False)
            files.write_json(path, [self.found.host, store.port])
        else:
            host, port = json.loads(_wait_for(path))
            store = dist.TCPStore(host, port, None, False, timeout)
        backend = "nccl" if self.on_gpu else "gloo"
        dist.init_process_group(
            backend, None, timeout, world_size=self.nodes, rank=self.index, store=store
        )
        self.found.all_reduce = {"backend": backend, **self.time_all_reduce()}
        if self.index == 0:
            files.write_json(self.folder / "lag.json", None)
            store.set("written", "")
        store.wait(["written"])
        started = awake_time()
        _wait_for(self.folder / "lag.json")
        self.found.file_lag_seconds = awake_time() - started
        dist.barrier()  # the store must outlive the others' use of it
        dist.destroy_process_group()

    def time_all_reduce(self) -> dict[str, float]:
        import torch
        import torch.distributed as dist

        files.list_names(self.folder)  # so that a cache holds the listing, as a poller's would
        device, count = ("cuda", 1 << 26) if self.on_gpu else ("cpu", 1 << 22)
        numbers, seconds = torch.empty(count, device=device), []
        for _ in range(1 + _REPEATS):
            numbers.fill_(1)[0].item()
            started = awake_time()
            dist.all_reduce(numbers)
            numbers[0].item()  # waits for the GPU
            seconds.append(awake_time() - started)
        if not numbers.eq(self.nodes).all():
            raise RuntimeError("the sum is wrong")
        return {"bytes": numbers.nbytes, "seconds": sorted(seconds[1:])[_REPEATS // 2]}


def _wait_for(path: Path) -> bytes:
    deadline = awake_time() + _RENDEZVOUS_SECONDS
    while (content := files.read_bytes(path, polling=True)) is None:
        if awake_time() > deadline:
            raise TimeoutError(f"the first node's {path} did not show in {_RENDEZVOUS_SECONDS} s")
        time.sleep(0.05)
    return content


def _system() -> str:
    try:
        name = platform.freedesktop_os_release()["PRETTY_NAME"]
    except OSError:
        name = platform.system()
    return f"{name}, Python {platform.python_version()} at {sys.executable}"


if __name__ == "__main__":
    Probe(Path(sys.argv[1]), *map(int, sys.argv[2:])).run()

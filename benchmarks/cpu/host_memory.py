"""Each rank's private host memory while four CPU ranks load and publish a mixture of experts.

On CPUs a rank's own part of the weights is host memory too, and so is its part of the last
version, which it keeps to find the next one's changes. On GPUs neither would be.

    python benchmarks/cpu/host_memory.py
"""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil

sys.path.insert(0, str(Path(__file__).parents[2] / "tests/support"))

RANKS = 4
# Qwen3-30B-A3B's depth and proportions, in 1 GB.
SIZES = {"hidden_size": 256, "num_hidden_layers": 48, "num_attention_heads": 8, "head_dim": 64}
SIZES |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 96}
LAYOUTS = {
    "zero3": {"zero_stage": 3},
    "experts": {"zero_stage": 2, "expert_parallel": 4},
    "experts-zero3": {"zero_stage": 3, "expert_parallel": 2, "tensor_parallel": 2},
}


@contextmanager
def peak_growth(what: str, model_bytes: int) -> Iterator[None]:
    """Mapped files are left out: all ranks share those pages, and the kernel can drop them."""
    readings, done = [], threading.Event()

    def watch() -> None:
        while not readings or not done.is_set():
            memory = psutil.Process().memory_info()
            readings.append(memory.rss - memory.shared)
            time.sleep(0.002)

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    yield
    done.set()
    watcher.join()
    share = (max(readings) - readings[0]) / model_bytes
    print(f"rank {os.environ['RANK']}: {what} added {share:.2f} of the model's size\n", end="")


def run_rank(folder: Path, name: str) -> None:
    import torch
    from transformers import Qwen3MoeForCausalLM  # noqa: F401  (or its import would be measured)

    from slurmrl.config import buffers
    from slurmrl.config.schema import Config, Trainer
    from slurmrl.trainers.parallel import storage, zero
    from slurmrl.trainers.state.writer import StateWriter
    from slurmrl.trainers.text.networks import Trained

    rank, cpu = int(os.environ["RANK"]), torch.device("cpu")
    torch.distributed.init_process_group("gloo", f"file://{folder}/{name}.meet", None, RANKS, rank)
    zero.start_deepspeed()
    size = sum(path.stat().st_size for path in (folder / "model").glob("*.safetensors"))
    config = Config(trainer=Trainer(**LAYOUTS[name]))
    settings, mesh = (
        zero.training_settings(config, "bfloat16", False),
        zero.ZeroMesh(config.trainer.degrees),
    )
    with peak_growth(f"{name}: loading", size):
        networks = Trained(config, folder / "model", "bfloat16", settings, cpu, groups=mesh.groups)
    buffers.SHARD_BYTES = size // 15  # as 4 GiB is to a 30B model
    holder = SimpleNamespace(model=networks.main.model, tick=lambda: None, config=config, mesh=mesh)
    holder.stored_dtype = torch.bfloat16
    holder.published_dtype = lambda name, tensor: torch.bfloat16
    with peak_growth(f"{name}: publishing", size):
        writer = StateWriter(cpu, 0)
        writer.compare(storage.weight_files(holder), wants_delta=False)
        writer.write_version(folder / name, as_delta=False)
        writer.has_finished.wait()


def main() -> None:
    import tiny

    with tempfile.TemporaryDirectory() as folder:
        tiny.make_model(Path(folder) / "model", "qwen3_moe", **SIZES)
        common = {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        common |= {"WORLD_SIZE": str(RANKS), "LOCAL_SIZE": str(RANKS), **os.environ}
        common["MALLOC_MMAP_THRESHOLD_"] = "65536"  # or memory that was freed would still count
        environments = [common | {"RANK": str(r), "LOCAL_RANK": str(r)} for r in range(RANKS)]
        for name in LAYOUTS:
            command = [sys.executable, __file__, folder, name]
            ranks = [subprocess.Popen(command, env=each) for each in environments]
            assert {rank.wait() for rank in ranks} == {0}


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]), sys.argv[2]) if sys.argv[1:] else main()

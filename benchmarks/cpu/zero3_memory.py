"""Each rank's private host memory while ZeRO-3 loads and publishes a model, on four CPU ranks.

On CPUs a rank's own part of the weights is host memory too, and so is its part of the last
version, which it keeps to find the next one's changes. On GPUs neither would be.

    python benchmarks/cpu/zero3_memory.py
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


@contextmanager
def peak_growth(what: str, model_bytes: int) -> Iterator[None]:
    """Mapped files are left out: all ranks share those pages, and the kernel can drop them."""
    readings, done = [], threading.Event()

    def watch() -> None:
        while not readings or not done.is_set():
            memory = psutil.Process().memory_info()
            readings.append(memory.rss - memory.shared)
            time.sleep(0.002)

    (watcher := threading.Thread(target=watch)).start()
    yield
    done.set()
    watcher.join()
    share = (max(readings) - readings[0]) / model_bytes
    print(f"rank {os.environ['RANK']}: {what} added {share:.2f} of the model's size\n", end="")


def run_rank(folder: Path) -> None:
    import deepspeed
    import torch
    from transformers import LlamaForCausalLM  # noqa: F401  (or its import would be measured)

    from slurmrl.config import buffers
    from slurmrl.config.schema import Config, Trainer
    from slurmrl.models.loading import load_model
    from slurmrl.trainers.parallel import storage, zero
    from slurmrl.trainers.state.writer import StateWriter
    from slurmrl.trainers.text.layers import attention  # noqa: F401 (registers the packed attention)

    rank = int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo", f"file://{folder}/meet", None, RANKS, rank)
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
    size = sum(path.stat().st_size for path in (folder / "model").glob("*.safetensors"))
    settings = zero.training_settings(Config(trainer=Trainer(zero_stage=3)), "bfloat16", False)
    with peak_growth("loading", size):
        model = load_model(folder / "model", "bfloat16", settings)
    buffers.SHARD_BYTES = size // 15  # as 4 GiB is to a 32B model
    holder = SimpleNamespace(model=model, tick=lambda: None)
    holder.published_dtype = lambda name, tensor: torch.bfloat16
    holder.config, holder.mesh = Config(), zero.ZeroMesh()
    with peak_growth("publishing", size):
        writer = StateWriter(torch.device("cpu"), 0)
        writer.compare(storage.weight_files(holder), wants_delta=False)
        writer.write_version(folder / "published", as_delta=False)
        writer.has_finished.wait()


def main() -> None:
    import tiny

    with tempfile.TemporaryDirectory() as folder:
        sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 32}
        tiny.make_model(Path(folder) / "model", **sizes)
        common = {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        common |= {"WORLD_SIZE": str(RANKS), "LOCAL_SIZE": str(RANKS), **os.environ}
        common["MALLOC_MMAP_THRESHOLD_"] = "65536"  # or memory that was freed would still count
        environments = [common | {"RANK": str(r), "LOCAL_RANK": str(r)} for r in range(RANKS)]
        ranks = [subprocess.Popen([sys.executable, __file__, folder], env=e) for e in environments]
        sys.exit(max(rank.wait() for rank in ranks))


if __name__ == "__main__":
    run_rank(Path(sys.argv[1])) if sys.argv[1:] else main()

"""The entry point of a worker."""

import gc
import time
from pathlib import Path
from typing import TYPE_CHECKING

from ..config.device import compute_dtype, engine_name, gpu_bytes, select_device, vllm_missing
from ..config.errors import Fatal
from ..config.memory import Split
from ..config.schema import Config
from ..protocol.node import Process, serve
from ..protocol.run import Facts, Run
from .engine import Engine
from .headroom import Headroom

if TYPE_CHECKING:  # its imports are slow, and the agent waits for the first report
    from .jobs import Tasks


def main(process: Process) -> None:
    assignment, config, run = process.assignment, process.config, process.run
    memory = gpu_bytes(select_device(assignment.on_gpu))
    split = process.split_gpu(memory)
    process.report(workers_per_gpu=split.workers_per_gpu)

    import torch
    from transformers.utils.logging import disable_progress_bar

    from ..data.order import derive_seed
    from .worker import Worker

    disable_progress_bar()
    sleeps = split.takes_turns
    while sleeps and ((pointer := process.pointer()) is None or pointer.turn == "trainer"):
        process.report(asleep=pointer and pointer.weights)  # the trainer has the GPU
        time.sleep(assignment.poll_seconds)
    process.report(asleep=None)
    headroom = Headroom(torch.cuda.utilization) if split.has_room_for_second else None
    seed = derive_seed(config.seed, assignment.name, assignment.attempt, assignment.starts)
    engine = start_engine(run.model, config, run.facts, seed, memory, split)
    tasks = make_tasks(config, run, run.data)
    worker = Worker(process, tasks.wrap(engine), tasks, sleeps, headroom)
    gc.freeze()
    worker.run()


def make_tasks(config: Config, run: Run, data: Path, eval_samples: int = 1) -> "Tasks":
    from .episode_tasks import EpisodeTasks
    from .jobs import Tasks

    return (EpisodeTasks if config.environment.is_on else Tasks)(config, run, data, eval_samples)


def start_engine(
    model: Path, config: Config, facts: Facts, seed: int, memory: int | None, split: Split
) -> Engine:
    """It holds no weights yet. `memory` is the GPU's, or None on CPUs."""
    on_gpu = memory is not None
    if engine_name(config, on_gpu) == "transformers":
        from .transformers_engine import TransformersEngine

        dtype, device = compute_dtype(config, on_gpu), select_device(on_gpu)
        return TransformersEngine(model, config, dtype, device, facts.stop_token_ids)
    if advice := vllm_missing():
        raise Fatal(advice)
    from .vllm_engine import VllmEngine

    return VllmEngine(model, config, facts, seed, memory, split)


if __name__ == "__main__":
    serve(main)

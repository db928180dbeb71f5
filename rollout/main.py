"""The entry point of a worker."""

import gc
import time

from ..config.device import compute_dtype, engine_name, gpu_bytes, select_device, vllm_missing
from ..config.errors import Fatal
from ..protocol.node import Process, serve
from .engine import Engine
from .headroom import Headroom


def main(process: Process) -> None:
    assignment = process.assignment
    memory = gpu_bytes(select_device(assignment.on_gpu))
    split = process.split_gpu(memory)
    process.report(workers_per_gpu=split.workers_per_gpu)

    import torch
    from transformers.utils.logging import disable_progress_bar

    from .jobs import Tasks
    from .worker import Worker

    disable_progress_bar()
    sleeps = split.takes_turns
    while sleeps and ((pointer := process.pointer()) is None or pointer.turn == "trainer"):
        process.report(asleep=pointer and pointer.weights)  # the trainer has the GPU
        time.sleep(assignment.poll_seconds)
    process.report(asleep=None)
    headroom = Headroom(torch.cuda.utilization) if split.has_room_for_second else None
    worker = Worker(process, start_engine(process, memory), Tasks(process), sleeps, headroom)
    gc.freeze()
    worker.run()


def start_engine(process: Process, memory: int | None) -> Engine:
    assignment, config, run = process.assignment, process.config, process.run
    if engine_name(config, assignment.on_gpu) == "transformers":
        from .transformers_engine import TransformersEngine

        dtype, device = compute_dtype(config, assignment.on_gpu), select_device(assignment.on_gpu)
        return TransformersEngine(run.model, config, dtype, device, run.facts.stop_token_ids)
    if advice := vllm_missing():
        raise Fatal(advice)
    from ..data.order import derive_seed
    from .vllm_engine import VllmEngine

    seed = derive_seed(config.seed, assignment.name, assignment.attempt, assignment.starts)
    split = process.split_gpu(memory)
    return VllmEngine(run.model, config, run.facts, seed, memory, split)


if __name__ == "__main__":
    serve(main)

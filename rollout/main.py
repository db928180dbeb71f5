"""The entry point of a worker."""

import time

from ..config.device import compute_dtype, engine_name, gpu_bytes, select_device, vllm_missing
from ..config.errors import Fatal
from ..config.memory import takes_turns, vllm_share
from ..protocol.node import Process, serve
from .engine import Engine


def main(process: Process) -> None:
    from transformers.utils.logging import disable_progress_bar

    from .worker import Worker

    disable_progress_bar()
    assignment, config = process.assignment, process.config
    memory = gpu_bytes(select_device(assignment.on_gpu))
    parameters = process.run.facts.parameters
    sleeps = assignment.shares_gpus and takes_turns(config, parameters, assignment.ranks, memory)
    while sleeps and ((pointer := process.pointer()) is None or pointer.turn == "trainer"):
        process.report(asleep=pointer and pointer.weights)  # the trainer has the GPU
        time.sleep(assignment.poll_seconds)
    process.report(asleep=None)
    Worker(process, start_engine(process, memory, sleeps), sleeps).run()


def start_engine(process: Process, memory: int | None, sleeps: bool) -> Engine:
    assignment, config, run = process.assignment, process.config, process.run
    if engine_name(config, assignment.on_gpu) == "transformers":
        from .transformers_engine import TransformersEngine

        dtype, device = compute_dtype(config, assignment.on_gpu), select_device(assignment.on_gpu)
        stops, max_new_tokens = run.facts.stop_token_ids, config.rollout.max_new_tokens
        return TransformersEngine(run.model, dtype, device, stops, max_new_tokens)
    if advice := vllm_missing():
        raise Fatal(advice)
    from ..data.order import derive_seed
    from .vllm_engine import VllmEngine

    seed = derive_seed(config.seed, assignment.name, assignment.attempt, assignment.starts)
    share = vllm_share(
        config, run.facts.parameters, assignment.ranks, memory, assignment.shares_gpus
    )
    return VllmEngine(run.model, config, run.facts, seed, memory, share, sleeps)


if __name__ == "__main__":
    serve(main)

"""The entry point of a trainer rank."""

import gc
import logging
import os

import psutil

from ..runtime.device import gpu_bytes, select_device
from ..runtime.process import Process, serve

log = logging.getLogger("slurmrl")


def main(process: Process) -> None:
    device = select_device(process.assignment.on_gpu, int(os.environ["LOCAL_RANK"]))

    import torch
    from transformers.utils.logging import disable_progress_bar

    from .loop import Training
    from .offline import OfflineTraining
    from .parallel.learner import Learner
    from .parallel.team import Team, connect, make_lane
    from .state.writer import Writer

    gc.set_threshold(700)  # Python's own again, since a cycle here may hold tensors
    disable_progress_bar()
    plan, run = process.assignment.memory, process.run
    assert plan.trainer is not None
    config = process.config = plan.trainer.applied_to(process.config)
    log.info("the memory plan: %s", plan.trainer.describe())
    torch.manual_seed(config.seed)
    connect(process, device)
    if (total := gpu_bytes(device)) and plan.gpu_bytes:
        # Or torch's cache would grow into the room that a restarted vLLM needs.
        allowed = plan.gpu_bytes - plan.beside("trainer") - plan.trainer.parts["runtime"]
        torch.cuda.set_per_process_memory_fraction(min(1.0, allowed / total), device)
    learner = Learner(config, run.model, run.facts.stored_dtype, device, process.report)
    offloads, patience = plan.trainer.offload_optimizer, config.cluster.start_timeout_seconds
    layout = "packed" if learner.packs else "padded"
    log.info("micro-batches are %s, of up to %d tokens", layout, learner.token_budget)
    lanes = (make_lane(), make_lane())
    writer = Writer(
        device, _buffer_bytes(process.assignment.memory_limit), offloads, lanes, patience
    )
    team = Team(learner, writer)
    if team.rank == 0:
        training = OfflineTraining if config.algorithm.is_offline else Training
        process.report(result=training(process, team).run())
        team.dismiss()
    else:
        team.follow()


def _buffer_bytes(memory_limit: int | None) -> int:
    """Host memory for a checkpoint on its way to disk: a third of what this rank has to spare,
    since a sleeping worker may take another."""
    spare = psutil.virtual_memory().available // int(os.environ["LOCAL_WORLD_SIZE"])
    if memory_limit:
        spare = min(spare, memory_limit - psutil.Process().memory_info().rss)
    return spare // 3


if __name__ == "__main__":
    serve(main)

"""The entry point of a worker."""

import gc
import time
from pathlib import Path
from typing import TYPE_CHECKING

from ..config.schema import Config
from ..protocol.run.directory import Run
from ..runtime.process import Process, serve
from .engines.table import start_engine
from .headroom import Headroom

if TYPE_CHECKING:  # its imports are slow, and the agent waits for the first report
    from .jobs import Tasks


def main(process: Process) -> None:
    assignment, config, run = process.assignment, process.config, process.run
    plan = assignment.memory.worker
    assert plan is not None
    process.report(workers_per_gpu=plan.workers_per_gpu)

    import torch
    from transformers.utils.logging import disable_progress_bar

    from ..data.order import derive_seed
    from .worker import Worker

    disable_progress_bar()
    while plan.sleeps and ((pointer := process.pointer()) is None or pointer.turn == "trainer"):
        process.report(asleep=pointer and pointer.weights)  # the trainer has the GPU
        time.sleep(assignment.poll_seconds)
    process.report(asleep=None)
    headroom = Headroom(torch.cuda.utilization) if plan.has_room_for_second else None
    seed = derive_seed(config.seed, assignment.name, assignment.attempt, assignment.starts)
    engine = start_engine(run.model, config, run.facts, seed, assignment.on_gpu, plan)
    tasks = make_tasks(config, run, run.data)
    worker = Worker(process, tasks.wrap(engine), tasks, plan.sleeps, headroom)
    gc.freeze()
    worker.run()


def make_tasks(config: Config, run: Run, data: Path, eval_samples: int = 1) -> "Tasks":
    from .episodes.tasks import EpisodeTasks
    from .jobs import Tasks

    return (EpisodeTasks if config.environment.is_on else Tasks)(config, run, data, eval_samples)


if __name__ == "__main__":
    serve(main)

"""The entry point of a worker: it picks the engine and the producer, and starts the loop.

The slow imports are made inside functions, because the node's agent waits for the first report.
"""

import gc
import time
from pathlib import Path
from typing import TYPE_CHECKING

from ..config.schema import Config
from ..protocol.run.directory import Run
from ..runtime.process import Process, serve
from . import spanning
from .engines.table import assist_engine, import_engine, start_engine
from .kinds import worker_kind

if TYPE_CHECKING:
    from .engines.base import Engine
    from .producer import GroupProducer, ScoredGroup


def main(process: Process) -> None:
    assignment, config, run = process.assignment, process.config, process.run
    plan = assignment.memory.worker
    assert plan is not None

    with process.importing():
        from transformers.utils.logging import disable_progress_bar

        from ..data.order import derive_seed
        from ..rewards.service.client import ServiceClient
        from .worker import Worker

        import_engine(config, assignment.on_gpu)
    disable_progress_bar()
    while plan.sleeps and ((pointer := process.pointer()) is None or pointer.turn == "trainer"):
        process.report(asleep=pointer and pointer.weights)  # the trainer has the GPU
        time.sleep(assignment.poll_seconds)
    if plan.sleeps:
        process.log_stage("waiting for the GPU")
    process.report(asleep=None)
    seed = derive_seed(config.seed, assignment.name, assignment.attempt, assignment.starts)
    if (span := spanning.meet(process, seed)) and span.node:
        is_alive = assist_engine(run.model, config, run.facts, assignment.on_gpu, span)
        spanning.stand_by(process, is_alive)
    engine = start_engine(run.model, config, run.facts, seed, assignment.on_gpu, plan, span)
    process.log_stage("starting the engine")
    producer = make_producer(config, run, run.data, engine)
    producer.use_service(ServiceClient(process))
    process.log_stage("loading the tokenizer and the rewards")
    worker = Worker(process, engine, producer, plan.sleeps)
    gc.freeze()  # so that collections during decoding skip the objects of all the imports
    worker.run()


def make_producer(
    config: Config, run: Run, data: Path, engine: "Engine", evaluated: str = "eval"
) -> "GroupProducer[ScoredGroup]":
    """Makes the `Producer` that the config asks for. `data` is the folder of prepared rows, and
    `evaluated` the split of them that an evaluation's tickets stand for."""
    return worker_kind(config).producer(config)(config, run, data, engine, evaluated)


if __name__ == "__main__":
    serve(main)

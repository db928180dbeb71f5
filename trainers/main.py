"""The entry point of a trainer rank. It picks the source of batches and the kind of policy."""

import gc
import logging
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import psutil

from ..config.errors import Fatal
from ..protocol.files import Damaged
from ..protocol.run.inventory import Inventory
from ..protocol.run.parts import inputs_of
from ..runtime.device import gpu_bytes, select_device
from ..runtime.process import Process, serve
from .state.checking import check_ahead, wait_while_moving

if TYPE_CHECKING:
    from .kind import PolicyKind
    from .parallel.learner import Learner

    _Kind = tuple[Callable[..., Learner], type[PolicyKind], type[PolicyKind]]

log = logging.getLogger("slurmrl")


def _text() -> "_Kind":
    from .text.learner import TextLearner
    from .text.rollouts import TextRollouts
    from .text.rows import TextRows

    return TextLearner, TextRows, TextRollouts


def _diffusion() -> "_Kind":
    from .diffusion.methods import make_learner
    from .diffusion.rollouts import DiffusionRollouts
    from .diffusion.rows import DiffusionRows

    return make_learner, DiffusionRows, DiffusionRollouts


def _robot() -> "_Kind":
    from .robots.imitation import ImitatingLearner, RobotRows
    from .robots.reinforcement import ReinforcedLearner
    from .robots.rollouts import RobotRollouts

    def make_learner(config: Any, *args: Any, **kwargs: Any) -> "Learner":
        learner = ImitatingLearner if config.algorithm.is_offline else ReinforcedLearner
        return learner(config, *args, **kwargs)

    return make_learner, RobotRows, RobotRollouts


_KINDS = {"text": _text, "diffusion": _diffusion, "robot": _robot}
"""By `model.kind`, what imports its learner, and its `PolicyKind`s for rows and for rollouts."""


def main(process: Process) -> None:
    run, attempt = process.run, process.assignment.attempt
    record = run.attempt(attempt).record()
    if resumes := bool(record and record.step):
        check_ahead(run, attempt, int(os.environ["RANK"]), process.assignment.ranks)
    with process.importing():
        device = select_device(process.assignment.on_gpu, int(os.environ["LOCAL_RANK"]))

        import torch
        from transformers.utils.logging import disable_progress_bar

        from .loop import Training
        from .parallel.ranks import RankGroup, connect, make_write_queue
        from .sources.rollouts import RolloutSource
        from .sources.rows import RowSource
        from .state.writer import StateWriter

        make_learner, of_rows, of_rollouts = _KINDS[process.config.model.kind]()

    gc.set_threshold(700)  # Python's default again, since a cycle here may hold tensors
    disable_progress_bar()
    plan = process.assignment.memory
    assert plan.trainer is not None
    config = plan.trainer.applied_to(process.config)
    seams: tuple[Any, Any] = RolloutSource, of_rollouts
    if config.algorithm.is_offline:
        seams = RowSource, of_rows
        # Rows were not sampled, so their log-probs are the model's plain ones.
        config = config.with_values({"rollout.temperature": 1.0})
    process.config = config
    log.info("the memory plan: %s", plan.trainer.describe())
    torch.manual_seed(config.seed)
    connect(process, device)
    if (total := gpu_bytes(device)) and plan.gpu_bytes:
        # Or torch's cache would grow into the room that a restarted vLLM needs.
        allowed = plan.gpu_bytes - plan.beside("trainer") - plan.trainer.parts["runtime"]
        torch.cuda.set_per_process_memory_fraction(min(1.0, allowed / total), device)
    inputs = inputs_of(run, process.submission) if torch.distributed.get_rank() == 0 else []
    with _damage_is_fatal():
        for part in inputs:  # a job may wait for days, and cleaners do not
            part.require()
    dtype, tick = run.facts.stored_dtype, process.report
    learner = make_learner(config, run.model, dtype, device, tick, resumes=resumes, warms_up=False)
    process.log_stage("building the model")
    offloads, patience = plan.trainer.offload_optimizer, config.cluster.start_timeout_seconds
    queues = make_write_queue(), make_write_queue()
    buffer_bytes = _buffer_bytes(process.assignment.memory_limit)
    writer = StateWriter(device, buffer_bytes, offloads, queues, patience)
    ranks = RankGroup(learner, writer)
    if ranks.mesh.rank == 0:
        with _damage_is_fatal():
            _secure(inputs, ranks.keep_alive)
        training = Training(process, ranks, *seams)
        training.start()
        process.log_stage("publishing")
        log.info("micro-batches are %s", learner.describe())
        process.report(result=training.run())
        ranks.dismiss()
    else:
        ranks.answer_calls()


@contextmanager
def _damage_is_fatal() -> Iterator[None]:
    """No restart brings back an input, and its error needs no traceback."""
    try:
        yield
    except Damaged as error:
        raise Fatal(str(error)) from None


def _secure(inputs: list[Inventory], keep_alive: Callable[[], None]) -> None:
    """Make the run independent of its models' sources, whose files are still cached."""
    has_moved, thread = threading.Event(), ThreadPoolExecutor(1)
    for part in inputs:
        securing = thread.submit(part.secure, has_moved.set)
        wait_while_moving(securing, has_moved, keep_alive)
        securing.result()


def _buffer_bytes(memory_limit: int | None) -> int:
    """Host memory for a checkpoint on its way to disk: a third of what this rank has to spare,
    since a sleeping worker may take another."""
    spare = psutil.virtual_memory().available // int(os.environ["LOCAL_WORLD_SIZE"])
    if memory_limit:
        spare = min(spare, memory_limit - psutil.Process().memory_info().rss)
    return spare // 3


if __name__ == "__main__":
    serve(main)

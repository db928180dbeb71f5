"""One task of `eval`, which scores a checkpoint with a rollout worker's engine and rewards."""

import logging
import os
import tempfile
from dataclasses import replace
from pathlib import Path

from ...config.schema import Config
from ...protocol.run.parts import model_of
from ...protocol.run.side import SideFolder
from ...rollout.engines.table import start_engine
from ..hardware import found_hardware
from ..needs import job_needs
from ..node.environment import NodeEnvironment
from ..plan.placement import Plan, make_extra_plan
from .task import serve_side

log = logging.getLogger("slurmrl")


def main(side: SideFolder, index: int) -> None:
    step = side.steps[index]
    if side.scores(step):
        return  # it was requeued just as it had finished
    config, order, run = side.config.evaluation, side.order(), side.run.as_of_now()
    model_of(run).require()
    checkpoint, placement = side.checkpoint(index), make_extra_plan(config)
    facts = replace(
        run.facts, longest_prompt=order.longest_prompt, longest_prompts=order.longest_prompts
    )
    needs = job_needs(config, facts, placement, run.model)
    plan = needs.judge(found_hardware(config, placement), is_new_run=False).enforce()
    assert plan and plan.worker
    on_gpu = _become_worker(config, placement, plan.tensor_parallel)

    # These come late, since numpy reads the number of threads as it is imported.
    from ...data.order import derive_seed
    from ...rollout.evaluation import evaluate
    from ...rollout.main import make_producer
    from ...rollout.weights.replica import Replica
    from .eval_results import EvaluationResults

    seed = derive_seed(config.seed, "eval")
    engine = start_engine(run.model, config, facts, seed, on_gpu, plan.worker)
    engine.on_replicas(Replica.load_checkpoint, run.root, checkpoint)
    engine.set_version(f"step-{step}", step)
    results = EvaluationResults(side, step)
    done = results.keep_whole_prompts()
    log.info("evaluating step %d on %d prompts, of which %d are done", step, order.prompts, done)
    producer = make_producer(config, run, side.prepared_data(), engine, order.split)
    patience, block = config.cluster.patience_seconds, plan.block_rows(order.samples)
    results.add(evaluate(producer, order.prompts, order.samples, patience, done, block))
    results.conclude()


def _become_worker(config: Config, placement: Plan, tensor_parallel: int) -> bool:
    """Take on a worker's environment before torch reads it, and return whether it has GPUs."""
    node = NodeEnvironment(placement, 0, Path(tempfile.gettempdir()), os.environ)
    environment = node.for_worker(0, tensor_parallel, config)
    os.environ.clear()
    os.environ.update(environment)
    return node.on_gpu


if __name__ == "__main__":
    serve_side(main)

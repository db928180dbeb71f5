"""Run as several ranks by test_learner.py: real DeepSpeed updates, saves and loads, on CPUs."""

import json
import os
import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist

from slurmrl.config import memory
from slurmrl.config.schema import Config, Trainer
from slurmrl.trainers import storage
from slurmrl.trainers.learner import Learner
from slurmrl.trainers.team import make_lane, seal_if_written
from slurmrl.trainers.writer import Writer


def save(team, folder, base=None):
    learner, writer, state = team.learner, team.writer, {}
    if "state" in folder.name:
        writer.write_checkpoint(folder, storage.own_state(learner))
        state = {"optimizer_steps": learner.optimizer_steps()}
    else:
        assert writer.compare(storage.own_weights(learner), bool(base)) == bool(base)
        writer.write_version(folder, bool(base))
    assert writer.has_finished.wait(60)
    writer.has_finished.clear()
    if dist.get_rank() == 0:
        assert seal_if_written(team, folder, "test", base, state)
    dist.barrier()


def perform(folder, lanes, name, model, trainer, actions, stored_dtype="float32", sgd=False):
    config = Config(trainer=Trainer(**{"dtype": "float32"} | trainer))
    config.rollout.temperature = 0.7
    optimizer = (lambda parameters: torch.optim.SGD(parameters)) if sgd else None
    learner = Learner(
        config, Path(model), stored_dtype, torch.device("cpu"), lambda: None, optimizer
    )
    results = []
    writer = Writer(learner.device, 2 * memory.SHARD_BYTES, trainer.get("offload_optimizer"), lanes)
    team = SimpleNamespace(learner=learner, writer=writer)
    for action, *arguments in actions:
        if action == "update":
            batches, tokens, lr = arguments
            results.append(learner.update(batches[dist.get_rank()], tokens, lr))
        elif action == "load":
            storage.read_checkpoint(learner, folder / arguments[0])
        else:
            save(team, folder / f"{name}.{action}", *(f"{name}.{base}" for base in arguments))
    (folder / f"{name}.{dist.get_rank()}.json").write_text(json.dumps(results))
    learner.engine.destroy()


if __name__ == "__main__":
    jobs_file = Path(sys.argv[1])
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", f"file://{jobs_file}.meet", rank=rank, world_size=ranks)
    memory.SHARD_BYTES = 100_000  # several files, even for a tiny model
    lanes = (make_lane(), make_lane())
    for job in pickle.loads(jobs_file.read_bytes()):
        print("==", job["name"], flush=True)
        perform(jobs_file.parent, lanes, **job)
    os._exit(0)

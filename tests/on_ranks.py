"""Run as several ranks by test_learner.py: real DeepSpeed updates, saves and loads, on CPUs."""

import json
import os
import pickle
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from slurmrl.config.schema import Config, Trainer
from slurmrl.protocol.manifest import Manifest, seal
from slurmrl.trainers import storage
from slurmrl.trainers.learner import Learner


def save(learner, write, folder):
    shards = [None] * dist.get_world_size()
    dist.all_gather_object(shards, write(learner, folder))
    if dist.get_rank() == 0:
        state = {"optimizer_steps": learner.optimizer_steps()} if "state" in folder.name else {}
        seal(
            folder, Manifest("test", None, {k: v for own in shards for k, v in own.items()}, state)
        )
    dist.barrier()


def perform(folder, name, model, trainer, actions, stored_dtype="float32", sgd=False):
    config = Config(trainer=Trainer(**trainer))
    config.rollout.temperature = 0.7
    optimizer = (lambda parameters: torch.optim.SGD(parameters)) if sgd else None
    learner = Learner(
        config, Path(model), stored_dtype, torch.device("cpu"), lambda: None, optimizer
    )
    results = []
    for action, *arguments in actions:
        if action == "update":
            batches, tokens, lr = arguments
            results.append(learner.update(batches[dist.get_rank()], tokens, lr))
        elif action == "load":
            storage.read_checkpoint(learner, folder / arguments[0])
        else:
            write = storage.write_checkpoint if "state" in action else storage.write_weights
            save(learner, write, folder / f"{name}.{action}")
    (folder / f"{name}.{dist.get_rank()}.json").write_text(json.dumps(results))
    learner.engine.destroy()


if __name__ == "__main__":
    jobs_file = Path(sys.argv[1])
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", f"file://{jobs_file}.meet", rank=rank, world_size=ranks)
    storage.SHARD_BYTES = 200_000  # several files, even for a tiny model
    for job in pickle.loads(jobs_file.read_bytes()):
        print("==", job["name"], flush=True)
        perform(jobs_file.parent, **job)
    os._exit(0)

"""Run as several ranks by the tests: real DeepSpeed updates, saves and loads, on CPUs or GPUs."""

import json
import os
import pickle
import sys
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist

from slurmrl.config import buffers
from slurmrl.config.schema import Algorithm, Config, Distill, Lora, Teacher, Trainer
from slurmrl.trainers.parallel import storage
from slurmrl.trainers.parallel.learner import Learner
from slurmrl.trainers.parallel.team import make_lane, seal_if_written
from slurmrl.trainers.state.writer import Writer

ON_GPU = os.environ.get("DS_ACCELERATOR") != "cpu"
DEVICE = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if ON_GPU else torch.device("cpu")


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


def inspect(learner):
    frozen = [learner._reference, *(learner._teachers._models if learner._teachers else [])]
    group = learner.engine.optimizer.dp_process_group
    return {
        "compiles": learner.networks.main.compiles,
        "timeout": group._get_backend(DEVICE).options._timeout.total_seconds(),
        "frozen_elements": [
            sum(getattr(each, "ds_tensor", each).numel() for each in model.parameters())
            for model in filter(None, frozen)
        ],
    }


def perform(
    folder, lanes, name, model, trainer, actions, stored_dtype="float32", sgd=False, **method
):
    """A list among the `trainer`'s settings has a value for each rank."""
    own = {k: v[dist.get_rank()] if isinstance(v, list) else v for k, v in trainer.items()}
    config = Config(
        trainer=Trainer(**{"dtype": "float32"} | own),
        algorithm=Algorithm(kl=method.get("kl", 0)),
        lora=Lora(method.get("lora")),
        distill=Distill([Teacher(str(path)) for path in method.get("teachers", [])]),
    ).with_values({"rollout.temperature": 0.7})
    torch.manual_seed(0)
    optimizer = (lambda parameters: torch.optim.SGD(parameters)) if sgd else None
    learner = Learner(config, Path(model), stored_dtype, DEVICE, lambda: None, optimizer)
    results = []
    writer = Writer(
        learner.device, 2 * buffers.SHARD_BYTES, trainer.get("offload_optimizer"), lanes
    )
    team = SimpleNamespace(learner=learner, writer=writer)
    for action, *arguments in actions:
        if action == "update":
            batches, tokens, lr = arguments
            results.append(learner.update(batches[dist.get_rank()], tokens, lr))
        elif action == "annotate":
            found = learner.annotate(arguments[0][dist.get_rank()], arguments[1])
            results.append([{key: each.tolist() for key, each in own.items()} for own in found])
        elif action == "inspect":
            results.append(inspect(learner))
        elif action == "load":
            storage.read_checkpoint(learner, folder / arguments[0])
        else:
            save(team, folder / f"{name}.{action}", *(f"{name}.{base}" for base in arguments))
    (folder / f"{name}.{dist.get_rank()}.json").write_text(json.dumps(results))
    learner.engine.destroy()


if __name__ == "__main__":
    jobs_file = Path(sys.argv[1])
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if ON_GPU:
        torch.cuda.set_device(DEVICE)
    backend, timeout = "nccl" if ON_GPU else "gloo", timedelta(seconds=4321)
    dist.init_process_group(backend, f"file://{jobs_file}.meet", timeout, ranks, rank)
    buffers.SHARD_BYTES = 100_000  # several files, even for a tiny model
    lanes = (make_lane(), make_lane())
    for job in pickle.loads(jobs_file.read_bytes()):
        print("==", job["name"], flush=True)
        perform(jobs_file.parent, lanes, **job)
    os._exit(0)

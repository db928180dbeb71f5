"""Run as several ranks by the tests: real DeepSpeed updates, saves and loads, on CPUs or GPUs."""

import json
import os
import pickle
import sys
from copy import deepcopy
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from slurmrl.config import buffers
from slurmrl.config.schema import Algorithm, Config, Distill, Lora, Teacher, Trainer
from slurmrl.trainers.parallel import restoring, storage
from slurmrl.trainers.parallel.cuts import has_replicas
from slurmrl.trainers.parallel.ranks import make_write_queue
from slurmrl.trainers.state.writer import StateWriter
from slurmrl.trainers.text.batching import add_extras, completions_of
from slurmrl.trainers.text.learner import TextLearner

ON_GPU = os.environ.get("DS_ACCELERATOR") != "cpu"
DEVICE = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if ON_GPU else torch.device("cpu")


def save(learner, writer, folder, base=None):
    state = {}
    if "state" in folder.name:
        writer.write_checkpoint(folder, storage.state_files(learner))
        state = {"optimizer_steps": learner.optimizer_steps()}
    else:
        assert writer.compare(storage.weight_files(learner), bool(base)) == bool(base)
        writer.write_version(folder, bool(base))
    assert writer.has_finished.wait(60)
    writer.has_finished.clear()
    if dist.get_rank() == 0:
        assert writer.seal_if_written(folder, "test", base, state)
    dist.barrier()


def resume(learner, folder):
    """The first version is published before the warm-up, which must not change it."""

    def published():
        files = storage.weight_files(learner)
        return {name: t.clone() for _, tensors in files for name, t in tensors.items()}

    restoring.restore_weights(learner, folder)
    first = published()
    learner.warm_up()
    restoring.restore_moments(learner, folder)
    torch.testing.assert_close(first, published(), rtol=0, atol=0)


def update(learner, batches, tokens, lr):
    return learner.update(batches[dist.get_rank()], tokens, lr, weight=tokens)


def learn(learner, batches, networks, lr, early=()):
    """An update as the loop would make it, on micro-batches that are dealt out in turn. The
    trees that come `early` go to the first shard of the data."""
    mesh, tokens = learner.mesh, sum(len(c.token_ids) for b in batches for c in completions_of(b))
    batches = [*map(deepcopy, batches)] + [[]] * (-len(batches) % mesh.data_shards)
    own = batches[mesh.data_shard_of(mesh.rank) :: mesh.data_shards]
    if networks:
        add_extras(own, [each for batch in own for each in learner.annotate(batch, networks)])
    if early:
        assert learner.accumulate([[] if mesh.data_shard_of(mesh.rank) else early], tokens, 3)
    return learner.update(own, tokens, lr)


def inspect(learner):
    frozen = [learner._reference, *(learner._teachers._models if learner._teachers else [])]
    group = learner.engine.optimizer.dp_process_group
    return {
        "elements": sum(getattr(p, "ds_tensor", p).numel() for p in learner.model.parameters()),
        "node_shards": sum(
            getattr(p, "ds_secondary_tensor", None) is not None for p in learner.model.parameters()
        ),
        "compiles": learner.networks.main.compiles,
        "timeout": group._get_backend(DEVICE).options._timeout.total_seconds(),
        "misaligned": [
            name
            for name, each in learner.model.named_parameters()
            if (each.dim() > 1 and each.numel() and each.data_ptr() % 16)
            or (not has_replicas(each) and getattr(each, "ds_tensor", each).storage_offset() % 8)
        ],
        "frozen_elements": [
            sum(getattr(each, "ds_tensor", each).numel() for each in model.parameters())
            for model in filter(None, frozen)
        ],
    }


def perform(
    folder, queues, name, model, trainer, actions, stored_dtype="float32", sgd=False, **method
):
    """A list among the `trainer`'s settings has a value for each rank."""
    own = {k: v[dist.get_rank()] if isinstance(v, list) else v for k, v in trainer.items()}
    config = Config(
        trainer=Trainer(**{"dtype": "float32"} | own),
        algorithm=Algorithm(kl=method.get("kl", 0)),
        lora=method.get("lora", Lora()),
        distill=Distill([Teacher(str(path)) for path in method.get("teachers", [])]),
    ).with_values({"rollout.temperature": 0.7, "model.images": method.get("images")})
    config = config.with_values({"mtp.train": method.get("mtp", False), **method.get("values", {})})
    torch.manual_seed(0)
    optimizer = (lambda parameters: torch.optim.SGD(parameters)) if sgd else None
    resumes = bool(actions) and actions[0][0] == "load"
    learner = TextLearner(
        config, Path(model), stored_dtype, DEVICE, lambda: None, optimizer, resumes, not resumes
    )
    results = []
    writer = StateWriter(
        learner.device, 2 * buffers.SHARD_BYTES, trainer.get("offload_optimizer"), queues
    )
    for action, *arguments in actions:
        if action in ("update", "learn"):
            result = (learn if action == "learn" else update)(learner, *arguments)
            plain = {name: getattr(result, name) for name in ("grad_norm", "skipped", "peak_bytes")}
            results.append(result.sums.losses | result.sums.totals | result.replicated | plain)
        elif action == "accumulate":
            batches, tokens = arguments
            assert learner.accumulate(batches[dist.get_rank()], tokens, tokens)
        elif action == "annotate":
            found = learner.annotate(arguments[0][dist.get_rank()], arguments[1])
            results.append([{key: each.tolist() for key, each in own.items()} for own in found])
        elif action == "inspect":
            results.append(inspect(learner))
        elif action == "load":
            resume(learner, folder / arguments[0])
        else:
            save(
                learner,
                writer,
                folder / f"{name}.{action}",
                *(f"{name}.{base}" for base in arguments),
            )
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
    queues = (make_write_queue(), make_write_queue())
    for job in pickle.loads(jobs_file.read_bytes()):
        print("==", job["name"], flush=True)
        perform(jobs_file.parent, queues, **job)
    # A rank's last collective under NCCL may end while its neighbours still need its sockets.
    dist.barrier(dist.new_group(backend="gloo"))
    os._exit(0)

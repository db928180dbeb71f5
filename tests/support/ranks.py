"""Starting real ranks on a list of jobs, and reading what they leave."""

import json
import os
import pickle
import subprocess
import sys

import torch
from harness import SUPPORT, wait_for
from plain import make_trees

from slurmrl.protocol.weights.deltas import read_version

ON_CPUS = {"DS_ACCELERATOR": "cpu"}
TREES = make_trees(seed=0, count=4)
TOKENS = sum(len(each.token_ids) for tree in TREES for each in tree.completions)
# Three trees in two micro-batches, against one tree and an empty micro-batch.
UNEVEN = [[TREES[:1], TREES[1:3]], [TREES[3:], []]]


def many_gpus(count):
    """The environment for so many GPUs. If there are fewer, one stands for them all."""
    if torch.cuda.device_count() >= count:
        return {}
    path = filter(None, [str(SUPPORT / "many_gpus"), os.environ.get("PYTHONPATH")])
    devices = ",".join(map(str, range(count)))
    return {"PYTHONPATH": os.pathsep.join(path), "CUDA_VISIBLE_DEVICES": devices}


def on_ranks(ranks, folder, jobs, environment=ON_CPUS):
    jobs_file = folder / f"jobs-{jobs[0]['name']}"
    jobs_file.write_bytes(pickle.dumps(jobs))
    common = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    common |= {"WORLD_SIZE": str(ranks), "LOCAL_SIZE": str(ranks), **os.environ, **environment}
    common.setdefault("LOCAL_WORLD_SIZE", str(min(ranks, 2)))
    processes = [
        subprocess.Popen(
            [sys.executable, SUPPORT / "scripts/on_ranks.py", jobs_file],
            env=common | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
        )
        for rank in range(ranks)
    ]

    def all_ended_or_one_failed():
        codes = [process.poll() for process in processes]
        return None not in codes or any(codes)

    try:
        wait_for("the ranks", all_ended_or_one_failed, seconds=max(600, 30 * len(jobs)))
    finally:
        for process in processes:
            process.kill()
    assert [process.wait() for process in processes] == [0] * ranks


def tensors(folder):
    return dict(read_version([folder]))


def results(out, name, ranks=2):
    return [json.loads((out / f"{name}.{rank}.json").read_text()) for rank in range(ranks)]

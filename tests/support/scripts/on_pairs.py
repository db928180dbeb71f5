"""Each layout of a worker takes the versions that each layout of the trainer has published.

python on_pairs.py FOLDER NAME...      FOLDER holds `model`, and each NAME.full and NAME.delta
"""

import os
import sys
from pathlib import Path

from on_shards import check_shards, without_subprocesses

from slurmrl.protocol.weights.deltas import read_version
from slurmrl.protocol.weights.manifest import read_manifest

# A worker's GPUs, and whether they hold whole experts.
WORKERS = [(1, False), (2, False), (4, False), (2, True), (4, True)]


def main(folder, *names):
    shares = {}
    for name in names:
        versions = [Path(folder, f"{name}.{kind}") for kind in ("full", "delta")]
        assert any(shard["spans"] for shard in read_manifest(versions[1]).shards.values())
        tensors = dict(read_version(versions))
        for worker in WORKERS:
            with without_subprocesses():
                shares[worker] = check_shards(Path(folder), versions, tensors, *worker)
    print(f"{len(names) * len(WORKERS)} pairs agree. A rank read", shares, flush=True)
    assert shares[4, True] < shares[4, False] < shares[2, False] < 0.8 * shares[1, False]


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)

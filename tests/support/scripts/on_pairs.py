"""Each layout of a worker takes the versions that each layout of the trainer has published.

python on_pairs.py FOLDER NAME...      FOLDER holds `model`, and each NAME.full and NAME.delta
"""

import os
import sys
from pathlib import Path

from on_shards import check_shards, without_subprocesses
from transformers import AutoConfig

from slurmrl.models.families import family_of
from slurmrl.protocol.weights.deltas import read_version
from slurmrl.protocol.weights.manifest import read_manifest

# A worker's GPUs, and whether they hold whole experts.
WORKERS = [(1, False), (2, False), (4, False), (2, True), (4, True)]


def main(folder, *names):
    shares, mixers = {}, family_of(AutoConfig.from_pretrained(Path(folder, "model"))).mixers
    workers = [each for each in WORKERS if all(mixer.splits_over(each[0]) for mixer in mixers)]
    for name in names:
        versions = [Path(folder, f"{name}.{kind}") for kind in ("full", "delta")]
        assert any(shard["spans"] for shard in read_manifest(versions[1]).shards.values())
        tensors = dict(read_version(versions))
        for worker in workers:
            with without_subprocesses():
                shares[worker] = check_shards(Path(folder), versions, tensors, *worker)
    print(f"{len(names) * len(workers)} pairs agree. A rank read", shares, flush=True)
    # At worst, as in gpt-oss, two of an expert's three matrices are cut by columns and read whole.
    assert shares[2, True] < shares[2, False] < 5 / 6 * shares[1, False]


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)

"""The ranks' threads check a checkpoint between them."""

import pytest
import torch

from slurmrl.protocol.weights import manifest
from slurmrl.protocol.weights.tensors import write_shard
from slurmrl.trainers.state.checking import FolderCheck


@pytest.mark.parametrize("ranks", [1, 3])
def test_exactly_one_rank_finds_a_flipped_bit_in_any_file(tmp_path, monkeypatch, ranks):
    monkeypatch.setattr(manifest, "_BLOCK_BYTES", 64)  # a tensor takes several, and part of one
    tensors = {"a": torch.arange(50.0), "empty": torch.zeros(0)}
    shards = {f"state-{i}": write_shard(tmp_path / f"state-{i}", tensors) for i in range(27)}
    manifest.seal(tmp_path, manifest.Manifest("checkpoint", None, shards, {}))

    def found():
        checks = [FolderCheck(tmp_path, rank, ranks) for rank in range(ranks)]
        return [damage for check in checks if (damage := check.damage(lambda: None))]

    assert found() == []
    for index, path in enumerate(tmp_path.glob("state-*")):
        content = bytearray(whole := path.read_bytes())
        content[-1 - 7 * index] ^= 1
        path.write_bytes(content)
        assert found() == [f"{path} is damaged: the hash of a does not match"]
        path.write_bytes(whole)

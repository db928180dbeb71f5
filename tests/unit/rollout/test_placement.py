"""The watcher on each way in which a loader may treat a tensor. on_shards.py has vLLM's own."""

from unittest.mock import patch

import pytest
import torch
from versions import Publisher, nudge

from slurmrl.protocol.weights.deltas import expected_checksums
from slurmrl.protocol.weights.manifest import read_manifest
from slurmrl.protocol.weights.pieces import checksums
from slurmrl.rollout.weights.placement import LoadWatcher
from slurmrl.rollout.weights.replica import Replica


def by_assignment(held, given):
    held[:2], held[2:] = given[2:], given[:2]


def by_expert(held, given):
    for half in (slice(0, 2), slice(2, 4)):
        for expert in range(4):
            held[expert, half].copy_(given[expert, half])


def converted_in_place(held, given):
    held.copy_(given)
    held.copy_(-held.exp())


# The published tensor's shape and dtype, the loader, and how many pieces lie in the model itself.
LOADERS = {
    "assigned": ((4, 1, 4), torch.bfloat16, by_assignment, 2),
    "by expert": ((4, 4, 4), torch.bfloat16, by_expert, 1),
    "transposed": ((4, 4, 4), torch.bfloat16, lambda h, g: h.copy_(g.mT.contiguous()), 4),
    "converted before": ((4, 4), torch.bfloat16, lambda h, g: h.copy_(g.flip(0) + 1), 0),
    "converted in place": ((4,), torch.bfloat16, converted_in_place, 0),
    "changed": ((4, 4), torch.bfloat16, lambda h, g: h.copy_(g.mul_(2)), 0),
    "rounded": ((4, 4), torch.float32, lambda h, g: h.copy_(g), 0),
}


def follow(folder, shape, dtype, loader):
    """After two deltas: the held tensor, the published, the replica, and whether sums agree."""
    torch.manual_seed(0)
    model = torch.nn.ParameterList([torch.zeros(shape, dtype=torch.bfloat16)])
    held = model[0].data

    def load_weights(tensors):
        for name, tensor in tensors:
            if name == "used":
                loader(held, tensor)

    def load(tensors):
        with LoadWatcher(model, torch.bfloat16) as watcher:
            load_weights(watcher.watch(tensors))
        return watcher.placement(lambda own: load_weights((n, t.clone()) for n, t in own.items()))

    # A float32 tensor gains its further bits only as it trains.
    tensors = {"used": torch.randn(shape).bfloat16().to(dtype), "skipped": torch.ones(9999)}
    publisher, replica = Publisher(folder), Replica(load, torch.device("cpu"))
    sums = replica.load_share(publisher.publish(tensors))
    for _ in range(2 if sums else 0):
        tensors["used"] *= 1.1
        replica.stage(publisher.publish(nudge(tensors, 0.01)), None)
        sums = replica.apply()
    expected = expected_checksums(read_manifest(publisher.folders[-1]))
    return held, tensors["used"], replica, checksums(sums) == {"used": expected["used"]}


@pytest.mark.parametrize("way", LOADERS)
def test_deltas_leave_what_a_whole_load_gives(tmp_path, way):
    *case, pieces_in_model = LOADERS[way]
    held, published, replica, sums_agree = follow(tmp_path, *case)
    case[-1](expected := torch.zeros_like(held), published.clone())
    assert torch.equal(held, expected) and sums_agree and replica.unused() == {"skipped"}
    memory = [piece.matrix.untyped_storage() for piece in replica._placement.pieces]
    assert memory.count(held.untyped_storage()) == pieces_in_model


def test_a_model_that_converts_too_much_gets_no_copies_and_fails_the_checksums(tmp_path):
    with patch("slurmrl.rollout.weights.placement._MOST_COPIED_BYTES", 31):
        *_, replica, sums_agree = follow(tmp_path, *LOADERS["converted before"][:3])
    assert not sums_agree and not replica._placement.pieces


def test_the_matrices_of_a_model_that_is_stored_in_float32_are_not_held_twice():
    model = torch.nn.ParameterList([torch.zeros(4, 4, dtype=torch.bfloat16)])
    with LoadWatcher(model, torch.float32) as watcher:
        for _, tensor in watcher.watch([("matrix", torch.ones(4, 4))]):
            model[0].data.copy_(tensor)
    (piece,) = watcher.placement(print).pieces
    assert piece.matrix.data_ptr() == model[0].data_ptr()

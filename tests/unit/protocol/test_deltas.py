"""Deltas: their bits, their checksums, and the shards that they are applied to."""

import errno
import fcntl
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from versions import Publisher, nudge

from slurmrl.protocol.files import Damaged
from slurmrl.protocol.weights import deltas, node_cache
from slurmrl.protocol.weights.manifest import read_manifest
from slurmrl.protocol.weights.pieces import BITS, Piece, checksums, partial_sums
from slurmrl.protocol.weights.tensors import write_shard

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.int64, torch.uint8]
LAYOUTS = st.tuples(st.lists(st.integers(0, 9), max_size=3), st.sampled_from(DTYPES))


def bits(tensor):
    return tensor.view(BITS[tensor.itemsize]).cpu()


def random_bits(shape, dtype):
    """NaNs, infinities and both zeros among them."""
    limits = torch.iinfo(BITS[dtype.itemsize])
    return torch.randint(limits.min, limits.max, shape, dtype=BITS[dtype.itemsize]).view(dtype)


@given(st.lists(LAYOUTS, min_size=1, max_size=5), st.floats(0, 1), st.integers(1, 99))
def test_any_change_to_any_bits_arrives_exactly(tmp_path_factory, layouts, share, span):
    torch.manual_seed(span)
    old = {f"t{i}": random_bits(*layout).to(DEVICE) for i, layout in enumerate(layouts)}
    new = {
        name: torch.where(torch.rand(t.shape) < share, bits(random_bits(t.shape, t.dtype)), bits(t))
        .view(t.dtype)
        .to(DEVICE)
        for name, t in old.items()
    }
    path, after = tmp_path_factory.getbasetemp() / "delta", deltas.Snapshot(new)
    with patch.dict(deltas.SPAN_ELEMENTS, {DEVICE: span}):
        spans = list(after.changes_since(deltas.Snapshot(old)))
    pieces = [Piece.whole(*item) for item in old.items()]
    before = checksums(partial_sums(pieces))  # which also waits for a GPU
    assert (before == after.checksums) == (not spans)
    deltas.apply(
        deltas.read_delta(path, deltas.write_delta(path, spans), deltas.by_name(pieces)), pieces
    )
    assert all(torch.equal(bits(old[name]), bits(new[name])) for name in old)
    assert checksums(partial_sums(pieces)) == after.checksums


def test_a_reader_gets_only_the_spans_that_reach_into_its_pieces(tmp_path):
    old = {name: random_bits((8, 4), torch.bfloat16) for name in "ab"}
    new = {name: random_bits((8, 4), torch.bfloat16) for name in "ab"}
    with patch.dict(deltas.SPAN_ELEMENTS, cpu=8):
        spans = list(deltas.Snapshot(new).changes_since(deltas.Snapshot(old)))
    entry = deltas.write_delta(tmp_path / "delta", spans)
    pieces = [Piece("b", 3, 0, old["b"][3:6], torch.bfloat16)]
    read = deltas.read_delta(tmp_path / "delta", entry, deltas.by_name(pieces))
    assert [span.parts for span in read] == [[("b", 2, 2, 4)], [("b", 4, 2, 4)]]
    deltas.apply(read, pieces)
    assert torch.equal(bits(old["b"][3:6]), bits(new["b"][3:6]))


def test_a_checksum_sees_every_bit_and_every_swap_and_is_the_same_for_shards():
    matrix = random_bits((6, 4), torch.bfloat16)

    def of(*pieces):
        return checksums(partial_sums(list(pieces)))["m"]

    seen = {whole := of(Piece.whole("m", matrix))}
    for place in range(24 * 16):
        flipped = bits(matrix).clone()
        flipped.view(-1)[place // 16] ^= torch.tensor(1 << place % 16).to(torch.int16)
        seen.add(of(Piece.whole("m", flipped.view(torch.bfloat16))))
    seen |= {of(Piece.whole("m", matrix.flip(axis))) for axis in (0, 1)}
    assert len(seen) == 1 + 24 * 16 + 2
    left, right = (Piece("m", 0, c, matrix[:, c : c + 2], matrix.dtype) for c in (0, 2))
    assert of(left, right) == of(left, right, right) == whole != of(left)
    assert of(left, right, Piece("m", 0, 2, matrix[:, :2], matrix.dtype)) != whole


def test_the_checksum_is_part_of_the_format():
    pieces = [Piece.whole("m", torch.arange(6.0).bfloat16().view(2, 3))]

    def multiplier(index):
        value = index * 0x9E3779B97F4A7C15 % 2**64
        value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
        return value ^ value >> 31 | 1

    total = sum(
        value * multiplier(2 * row + 1) * multiplier(2 * column + 2)
        for row, values in enumerate(bits(pieces[0].matrix).tolist())
        for column, value in enumerate(values)
    )
    assert checksums(partial_sums(pieces)) == {"m": f"{total % 2**64:016x}"}


def test_the_library_reads_what_we_write(tmp_path):
    tensors = {"a": torch.ones(3, dtype=torch.uint8), "b": torch.rand(2, 3).T, "c": torch.tensor(7)}
    write_shard(tmp_path / "file", tensors)
    torch.testing.assert_close(load_file(tmp_path / "file"), tensors)


@pytest.fixture
def published(tmp_path):
    torch.manual_seed(0)
    weights = {"w": (torch.randn(300, 1000) / 50).bfloat16()}
    publisher = Publisher(tmp_path / "weights")
    for _ in range(7):
        publisher.publish(nudge(weights, 0.015))
    return publisher, weights


def test_a_delta_is_small_or_else_full_weights_take_its_place(published):
    publisher, weights = published
    full, delta = (read_manifest(folder) for folder in publisher.folders[:2])
    assert (full.base, delta.base) == (None, "1-v000000")
    assert delta.size < 0.012 * full.size
    assert read_manifest(publisher.publish(nudge(weights, 0.5))).base is None
    assert read_manifest(publisher.publish(weights)).size < 100


def test_weights_that_are_not_finite_are_not_published(published):
    publisher, weights = published
    assert publisher.writer.compare([("", {"bound": torch.tensor(torch.inf)})], False) is False
    weights["w"][5, 5] = float("nan")
    with pytest.raises(FloatingPointError, match="w is no longer finite"):
        publisher.publish(weights)


def test_a_chain_with_a_gap_is_found_out(published):
    publisher, weights = published
    assert torch.equal(dict(deltas.read_version(publisher.folders))["w"], weights["w"])
    with pytest.raises(Damaged, match="do not add up"):
        dict(deltas.read_version(publisher.folders[::2]))


def test_a_node_reads_a_delta_once_and_keeps_a_few(published, tmp_path):
    folders, cache = published[0].folders, tmp_path / "cache"
    with patch.object(shutil, "copyfile", wraps=shutil.copyfile) as copy:
        for folder in folders:
            with ThreadPoolExecutor(8) as workers:
                list(workers.map(node_cache.fetch, [folder] * 8, [cache] * 8))
    copied = [os.path.basename(call.args[0]) for call in copy.call_args_list]
    assert sorted(copied) == ["delta.safetensors"] * 6 + ["manifest.json"] * 7
    assert sorted(path.name for path in cache.glob("1-*")) == [each.name for each in folders[-4:]]


@pytest.mark.parametrize(
    "fault",
    [
        patch.object(shutil, "copyfile", side_effect=OSError(errno.ENOSPC, "full")),
        patch.object(shutil, "disk_usage", return_value=SimpleNamespace(free=1000)),
        patch.object(fcntl, "flock", side_effect=OSError(errno.ENOSYS, "no locks")),
    ],
)
def test_a_node_whose_disk_will_not_do_reads_the_shared_copy(published, tmp_path, fault):
    folder = published[0].folders[1]
    with fault:
        assert node_cache.fetch(folder, tmp_path / "cache") == folder
    assert os.listdir(tmp_path / "cache") == [".lock"]

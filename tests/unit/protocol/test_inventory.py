"""A run's model begins as hard links to its source, and must not change along with that."""

import errno
import os
import shutil

import pytest
import torch
from safetensors.torch import save

from slurmrl.models.files import freeze_model
from slurmrl.protocol import files
from slurmrl.protocol.run import copies, file_facts
from slurmrl.protocol.run.directory import Run
from slurmrl.protocol.run.file_facts import EVERY_BYTE
from slurmrl.protocol.run.inventory import Inventory
from slurmrl.protocol.run.parts import model_of

FIRST, SECOND = (save({"w": torch.full([1 << 22], value)}) for value in (1.0, 2.0))


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    (path := tmp_path / "source/model.safetensors").write_bytes(FIRST)
    return path


def freeze(source):
    """Returns a function that opens the manifest anew, and the path of the run's weights."""
    root = source.parents[1] / "run"
    listing = freeze_model(source.parent, root / "model")
    Inventory(root, root / "model").record(listing)
    return lambda: Inventory(root, root / "model"), root / "model" / source.name


def forbid_reading_whole(monkeypatch):
    for module in (copies, file_facts):
        monkeypatch.setattr(
            module, "read_blocks", lambda path, tick: pytest.fail(f"it read {path}")
        )


def test_the_login_node_reads_no_large_file_and_a_job_reads_it_once(source, monkeypatch):
    with monkeypatch.context() as patch:
        forbid_reading_whole(patch)
        model, weights = freeze(source)
        model().require()
    model().secure()
    forbid_reading_whole(monkeypatch)
    model().secure()
    weights.unlink()
    assert model().restore() == [weights] and weights.samefile(source)


def test_once_a_job_has_begun_the_source_may_be_overwritten(source):
    model, weights = freeze(source)
    model().secure()
    source.write_bytes(SECOND)
    assert weights.read_bytes() == FIRST and not model().find_damage(EVERY_BYTE)
    assert os.listdir(weights.parent) == [weights.name]
    weights.unlink()
    assert model().restore() == []


def test_a_forks_link_to_a_secured_model_causes_no_second_copy(source, tmp_path):
    model, weights = freeze(source)
    model().secure()
    os.link(weights, of_fork := tmp_path / "fork.safetensors")
    model().secure()
    assert weights.samefile(of_fork)
    weights.unlink()
    model().restore()  # as a link to the source, which is not safe
    model().secure()
    assert not weights.samefile(source)


@pytest.mark.parametrize("content", [SECOND, SECOND[:99]], ids=["same size", "shorter"])
def test_a_source_that_is_overwritten_while_the_job_waits_is_refused_by_name(source, content):
    model, _ = freeze(source)
    source.write_bytes(content)
    with pytest.raises(files.Damaged, match=f"has changed along with {source}"):
        model().require()


def test_a_read_only_source_stays_linked_and_one_changed_byte_is_noticed(source):
    source.chmod(0o444)
    model, weights = freeze(source)
    model().secure()
    assert weights.samefile(source)
    os.utime(source, (1, 1))  # as people do to keep a cleaner away
    model().require()
    model().secure()
    source.chmod(0o644)
    source.write_bytes(FIRST[:100_000] + b"\xff" + FIRST[100_001:])  # between two samples
    assert model().find_damage(EVERY_BYTE)
    with pytest.raises(files.Damaged, match="has changed along with"):
        model().secure()


def test_without_room_for_a_copy_the_link_stays_and_is_guarded(source, monkeypatch, caplog):
    def full(path):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    model, weights = freeze(source)
    monkeypatch.setattr(files, "sync", lambda path: path.parent == weights.parent and full(path))
    model().secure()
    assert os.listdir(weights.parent) == [weights.name] and "stays a link" in caplog.text
    source.write_bytes(SECOND)
    assert model().find_damage()


def test_a_copy_never_takes_most_of_the_free_space(source, monkeypatch):
    model, weights = freeze(source)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: (1 << 40, 0, len(FIRST) * 3 // 2))
    model().secure()
    assert weights.samefile(source) and model().listing[weights].hash


def test_a_quota_that_holds_only_some_shards_keeps_no_copy(tmp_path, monkeypatch):
    sources = [tmp_path / name for name in ("a", "b")]
    (folder := tmp_path / "run/model").mkdir(parents=True)
    listing = {}
    for path in sources:
        path.write_bytes(FIRST)
        listing[folder / path.name] = copies.link_file(path, folder / path.name, needs_copy=True)
    Inventory(folder.parent, folder).record(listing)

    def sync(path):
        if path.name.startswith(".b."):
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    monkeypatch.setattr(files, "sync", sync)
    Inventory(folder.parent, folder).secure()
    assert sorted(os.listdir(folder)) == ["a", "b"]
    assert all((folder / path.name).samefile(path) for path in sources)


def test_refreshed_code_shares_the_copy_of_an_unchanged_model(source, monkeypatch):
    model, weights = freeze(source)
    model().secure()
    root = weights.parents[1]
    Inventory(root, root / "2").record(freeze_model(source.parent, root / "2", model().listing))
    with monkeypatch.context() as patch:
        forbid_reading_whole(patch)
        Inventory(root, root / "2").secure()
    assert (root / "2" / source.name).samefile(weights)
    source.write_bytes(SECOND)
    freeze_model(source.parent, root / "3", model().listing)
    assert (root / "3" / source.name).read_bytes() == SECOND


def test_a_file_added_to_the_export_of_format_1_is_not_asked_of_its_model(tmp_path):
    run = Run(tmp_path)
    for folder in (run.model, run.export):
        folder.mkdir()
        (folder / "config.json").write_text("{}")
        (folder / "model.safetensors").write_bytes(FIRST)
    (run.export / "chat_template.jinja").write_text("")
    assert not model_of(run).find_damage()
    assert list(model_of(run, going_by_export=True).find_damage()) == [
        run.model / "chat_template.jinja"
    ]

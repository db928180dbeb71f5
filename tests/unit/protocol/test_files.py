"""File operations on a filesystem that fails, or misreports what it did."""

import errno
import os
from pathlib import Path

import pytest

from slurmrl.protocol import files
from slurmrl.protocol.run.submission import place_of


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(files, "_RETRY_DELAYS", (0, 0, 0))


def failing(real, code, times, takes_effect=False):
    """A function that fails on its first calls, with or without doing its work."""
    calls = []

    def call(*arguments, **options):
        calls.append(arguments)
        if len(calls) > times:
            return real(*arguments, **options)
        if takes_effect:
            real(*arguments, **options)
        raise OSError(code, os.strerror(code))

    return call


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EIO])
@pytest.mark.parametrize("owner, name", [(os, "listdir"), (Path, "read_bytes")])
def test_an_error_is_retried_then_raised_and_never_means_absent(
    tmp_path, monkeypatch, code, owner, name
):
    (path := tmp_path / "file").write_bytes(b"x")
    monkeypatch.setattr(owner, name, failing(getattr(owner, name), code, times=7))
    with pytest.raises(OSError, match=os.strerror(code)):
        files.read_bytes(path)
    assert files.read_bytes(path) == b"x"


def test_what_a_listing_lacks_is_looked_up_unless_polling(tmp_path, monkeypatch):
    for name in "12356":
        (tmp_path / name).write_bytes(b"x")
    monkeypatch.setattr(os, "listdir", lambda folder: ["2", "5"])
    assert files.list_numbers(tmp_path) == [1, 2, 3, 5, 6]
    assert (files.read_bytes(tmp_path / "1"), files.read_bytes(tmp_path / "4")) == (b"x", None)
    monkeypatch.delattr(os, "lstat")  # NFS would remember a failed look-up
    assert files.list_numbers(tmp_path, polling=True) == [2, 5]
    assert files.read_bytes(tmp_path / "1", polling=True) is None
    monkeypatch.undo()


def test_a_file_that_is_listed_but_cannot_be_opened_is_not_absent(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "listdir", lambda folder: ["file"])
    with pytest.raises(OSError, match="listed, but cannot be opened"):
        files.read_bytes(tmp_path / "file")


@pytest.mark.parametrize("code", [errno.ENOENT, errno.EEXIST, errno.EIO])
def test_a_rename_or_a_link_that_succeeds_and_reports_failure(tmp_path, monkeypatch, code):
    for name in ("replace", "link"):
        monkeypatch.setattr(os, name, failing(getattr(os, name), code, 99, takes_effect=True))
    files.write_atomic(tmp_path / "a", b"x")
    files.link(tmp_path / "a", tmp_path / "b")
    files.rename(tmp_path / "b", tmp_path / "c")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a": b"x", "c": b"x"}
    with pytest.raises(FileNotFoundError):
        files.rename(tmp_path / "b", tmp_path / "c")


def test_an_append_that_is_tried_again_adds_its_lines_once(tmp_path, monkeypatch):
    files.append(path := tmp_path / "log", b"one\n")
    real_open = Path.open

    def fails_at_close(path, mode):
        monkeypatch.undo()
        file = real_open(path, mode)
        file.close = failing(file.close, errno.EIO, times=1, takes_effect=True)
        return file

    monkeypatch.setattr(Path, "open", fails_at_close)
    files.append(path, b"two\n")
    assert path.read_bytes() == b"one\ntwo\n"


def test_a_whole_listing_takes_two_that_agree_and_is_never_empty(tmp_path, monkeypatch):
    listings = iter([["a"], ["a", "b"], [], [], ["a", "b"], ["b", "a"]])
    monkeypatch.setattr(os, "listdir", lambda folder: next(listings, []))
    assert files.list_all(tmp_path) == ["a", "b"]
    with pytest.raises(OSError, match="cut short"):
        files.list_all(tmp_path)


def test_a_run_that_its_owner_reaches_through_a_private_folder_is_no_copy(tmp_path, monkeypatch):
    def forbidden(*paths):
        raise PermissionError

    (record := tmp_path / "origin.json").write_text("{}")
    monkeypatch.setattr(os.path, "samefile", forbidden)
    assert place_of(record, "/home/owner/scratch/run") == "copied"
    monkeypatch.setattr(os, "getuid", lambda: record.stat().st_uid + 1)
    assert place_of(record, "/home/owner/scratch/run") == "here"

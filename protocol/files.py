"""The few file operations that hold on NFS and Lustre: rename, and exclusive create."""

import errno
import json
import os
import secrets
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
_VANISHED = (errno.ENOENT, errno.ESTALE)
_REOPEN_DELAYS = (0.01, 0.1, 0.5)


class Damaged(Exception):
    """A file is there, but does not hold what was written."""


def list_names(folder: Path) -> list[str]:
    """A folder's finished entries; none if the folder is gone."""
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError as error:
        if error.errno in _VANISHED:
            return []
        raise


def list_numbers(folder: Path) -> list[int]:
    return sorted(int(name) for name in list_names(folder) if name.isdecimal())


def read_bytes(path: Path) -> bytes | None:
    """None if the file is not there.

    The listing comes first because NFS would remember a failed look-up for a minute.
    """
    for delay in _REOPEN_DELAYS:
        if path.name not in list_names(path.parent):
            break
        if (content := read_listed(path)) is not None:
            return content
        time.sleep(delay)  # it was replaced between the listing and the read
    return None


def read_listed(path: Path) -> bytes | None:
    """Read a file that a listing has shown. None if it has gone since."""
    try:
        return path.read_bytes()
    except OSError as error:
        if error.errno in _VANISHED:
            return None
        raise


def read_record(path: Path, build: Callable[..., T]) -> T | None:
    """`build(**fields)` of a JSON object, or None if the file is not there."""
    content = read_bytes(path)
    return None if content is None else parse_record(content, build, path)


def read_required(path: Path, build: Callable[..., T]) -> T:
    """Read a record that must exist, and raise `Damaged` if it does not."""
    if (record := read_record(path, build)) is None:
        raise Damaged(f"{path} is missing")
    return record


def parse_record(content: bytes, build: Callable[..., T], path: Path) -> T:
    try:
        return build(**json.loads(content))
    except (ValueError, TypeError) as error:
        raise Damaged(f"{path} is damaged: {error}") from None


def write_atomic(path: Path, content: bytes, durable: bool = True) -> None:
    """Readers see the old content or the new. With `durable`, also after a power cut."""
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with temporary.open("wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        try:
            os.replace(temporary, path)
        except FileNotFoundError:
            if read_listed(path) != content:  # NFS may repeat a rename that had succeeded
                raise
    except OSError:
        with suppress(OSError):
            temporary.unlink()
        raise
    if durable:
        sync(path.parent)


def write_json(path: Path, value: Any, durable: bool = True) -> None:
    text = json.dumps(value, default=vars, allow_nan=False)
    write_atomic(path, f"{text}\n".encode(), durable)


def create_marker(path: Path) -> bool:
    """Create an empty file. Of all who try, at most one gets True."""
    try:
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666))
    except FileExistsError:
        return False
    return True


def create_folder(path: Path) -> bool:
    """Of all who try, at most one gets True."""
    try:
        path.mkdir()
    except FileExistsError:
        return False
    return True


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some filesystems cannot, for folders
            raise
    finally:
        os.close(descriptor)


def link_or_copy(source: Path, target: Path) -> None:
    """A second name for a file that never changes, at no cost where hard links work."""
    try:
        os.link(source.resolve(), target)
    except OSError:
        target.unlink(missing_ok=True)
        shutil.copyfile(source, target)
        sync(target)


def copy_contents(source: Path, target: Path) -> None:
    """A new folder with the files of `source`. Its modes are the umask's, not the original's."""
    target.mkdir()
    for path in source.iterdir():
        shutil.copyfile(path, target / path.name)


def remove(path: Path) -> None:
    """What cannot go now, because a reader on NFS holds it open, goes with a later sweep."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()


def is_disk_full(error: BaseException) -> bool:
    # By text, because safetensors wraps the system's error in one of its own.
    return any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))

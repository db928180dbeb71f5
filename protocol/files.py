"""File operations that hold on NFS and Lustre, where any call may fail, or misreport what it did.

- An error that may pass is retried here for some seconds, and then raised. It is never read as
  "empty" or "absent".
- A listing proves that a name is there, and never that it is not: it may be old, or cut short.
  `exists`, `read_bytes` and `list_numbers` therefore also look up what the listing lacks.
- NFS remembers a failed look-up. Whoever waits for another host's file passes `polling`, and goes
  by the listing alone. Nothing may be deleted or given up on such an answer.
"""

import errno
import json
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
_TRANSIENT = (errno.ESTALE, errno.EIO)
_RETRY_DELAYS = (0.01, 0.1, 0.5, 1.0, 2.0, 4.0)


class Damaged(Exception):
    """A file is there, but does not hold what was written."""


def retried(operation: Callable[..., T], *arguments: Any) -> T:
    """Call `operation` until it gets past transient errors. It must be safe to repeat."""
    for delay in _RETRY_DELAYS:
        try:
            return operation(*arguments)
        except OSError as error:
            if error.errno not in _TRANSIENT:
                raise
        time.sleep(delay)
    return operation(*arguments)


def list_names(folder: Path) -> list[str]:
    """The finished entries that one listing shows; none if there is no such folder."""
    try:
        return sorted(name for name in retried(os.listdir, folder) if not name.startswith("."))
    except FileNotFoundError:
        return []


def list_all(folder: Path, may_be_empty: bool = False) -> list[str]:
    """Every entry of a folder that no longer changes, for a caller that cannot know their names
    and must miss none. It takes two listings that agree."""

    def list_twice() -> list[str]:
        names, again = (sorted(os.listdir(folder)) for _ in range(2))
        if names != again or not (names or may_be_empty):
            raise OSError(errno.ESTALE, "Its listing is cut short", str(folder))
        return names

    return retried(list_twice)


def list_numbers(folder: Path, polling: bool = False) -> list[int]:
    """The entries of a folder whose names count up from 1."""
    numbers = {int(name) for name in list_names(folder) if name.isdecimal()}
    # Those before the first, in the gaps and after the last are looked up, until one is not there.
    for number in () if polling else sorted({0, *numbers}):
        while (number := number + 1) not in numbers and _look_up(folder / str(number)):
            numbers.add(number)
    return sorted(numbers)


def exists(path: Path, polling: bool = False) -> bool:
    """The listing comes first, since it makes NFS forget the look-ups that are out of date."""
    return path.name in list_names(path.parent) or (not polling and _look_up(path))


def _look_up(path: Path) -> bool:
    try:
        retried(os.lstat, path)
    except FileNotFoundError:
        return False
    return True


def read_bytes(path: Path, polling: bool = False) -> bytes | None:
    """None if the file is not there."""

    def read() -> bytes | None:
        try:
            return path.read_bytes()
        except FileNotFoundError:
            if polling or not exists(path):
                return None
            # It has just been replaced, or this host still remembers a failed look-up.
            raise OSError(errno.ESTALE, "It is listed, but cannot be opened", str(path)) from None

    return retried(read) if exists(path, polling) else None


def read_listed(path: Path) -> bytes | None:
    """Read a file that a listing has shown. None if it has gone since."""
    try:
        return retried(path.read_bytes)
    except FileNotFoundError:
        return None


def read_record(path: Path, build: Callable[..., T], polling: bool = False) -> T | None:
    """`build(**fields)` of a JSON object, or None if the file is not there."""
    content = read_bytes(path, polling)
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


def hidden_name(path: Path) -> Path:
    """A new name beside `path` for unfinished work, which `list_names` does not show."""
    return path.with_name(f".{path.name}.{secrets.token_hex(8)}")


def is_unfinished(name: str) -> bool:
    """Whether `hidden_name` made this name."""
    return bool(re.fullmatch(r"\..+\.[0-9a-f]{16}", name))


def write_atomic(path: Path, content: bytes, durable: bool = True) -> None:
    """Readers see the old content or the new. With `durable`, also after a power cut."""
    temporary = hidden_name(path)

    def write() -> None:
        with temporary.open("wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())

    try:
        retried(write)
        _move(temporary, path)
    except OSError as error:
        remove(temporary)
        error.filename = error.filename or str(path)  # a failed write or close names no file
        raise
    if durable:
        sync_folder(path.parent)


def write_json(path: Path, value: Any, durable: bool = True) -> None:
    text = json.dumps(value, default=vars, allow_nan=False)
    write_atomic(path, f"{text}\n".encode(), durable)


def append(path: Path, content: bytes) -> None:
    """Add to a file that has one writer. A retry first cuts off what the failed try has left."""
    end: int | None = None

    def write() -> None:
        nonlocal end
        with path.open("ab") as file:
            if end is None:
                end = file.seek(0, os.SEEK_END)
            else:
                file.truncate(end)
            file.write(content)

    retried(write)


def rename(source: Path, target: Path) -> None:
    """Move a file or a folder that nobody else moves or deletes."""
    retried(os.lstat, source)  # or a source that was never there would pass for one that has moved
    _move(source, target)


def _move(source: Path, target: Path) -> None:
    def move() -> None:
        try:
            os.replace(source, target)
        except OSError:
            # When the server's reply is lost, NFS sends the request again, and that one fails.
            if _look_up(source) or not _look_up(target):
                raise

    retried(move)


def link(source: Path, target: Path) -> None:
    """Give a file a second name. Raises OSError where hard links do not work."""
    try:
        retried(os.link, source, target)
    except OSError:
        if not (_look_up(target) and retried(os.path.samefile, source, target)):
            raise


def create_marker(path: Path) -> bool:
    """Create an empty file. Of all who try, at most one gets True.

    Perhaps none does: a creation whose reply was lost looks like somebody else's.
    """
    try:
        retried(lambda: os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666)))
    except FileExistsError:
        return False
    return True


def create_folder(path: Path) -> bool:
    """Create a folder unless it is there. The result means what that of `create_marker` does."""
    try:
        retried(os.mkdir, path)
    except FileExistsError:
        return False
    return True


def sync(path: Path) -> None:
    """Wait until a file is on disk. This is not retried: after a failure, Linux drops the data
    that it could not write, and a second call would succeed."""
    descriptor = retried(os.open, path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some filesystems cannot, for folders
            error.filename = str(path)
            raise
    finally:
        os.close(descriptor)


def sync_folder(folder: Path) -> None:
    """Wait until a folder's names are on disk."""
    retried(sync, folder)


def copy(source: Path, target: Path) -> None:
    """The copy is on disk when this returns. Its mode is the umask's, not the original's."""
    retried(lambda: sync(shutil.copyfile(source, target)))


def link_or_copy(source: Path, target: Path) -> None:
    """A second name for a file that never changes, at no cost where hard links work."""
    try:
        link(source.resolve(), target)
    except OSError:
        delete(target)
        copy(source, target)


def delete(path: Path) -> None:
    """Delete a file, where what follows depends on its being gone."""
    with suppress(FileNotFoundError):
        retried(os.unlink, path)


def remove(path: Path) -> None:
    """Try to delete a file or a folder. What cannot go now, perhaps because a reader on NFS holds
    it open, goes with a later sweep."""
    try:
        delete(path)
    except OSError:
        with suppress(OSError):
            shutil.rmtree(path, ignore_errors=True)


def is_disk_full(error: BaseException) -> bool:
    # By text, because safetensors wraps the system's error in one of its own.
    return any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))

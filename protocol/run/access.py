"""Keeps a folder as private as the files that its content is made from.

The folder's own mode is the gate, and also the only record: whatever writes into it later takes
its umask from that mode, so that a file stays private when it is moved out.
"""

import os
import stat
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...config.errors import BadInput

_GROUP, _OTHERS = stat.S_IRWXG, stat.S_IRWXO
_ACL = "system.posix_acl_access"
_umask_lock = threading.RLock()


def find_barriers(folder: Path, sources: Iterable[Path]) -> dict[int, Path]:
    """Find the classes of users that cannot read all sources, and so must stay out of `folder`.

    The result maps each class's permission bits to a file or folder that keeps it from a source.
    A folder above both does not count, since it guards both alike.
    """
    group = None if _has_acl(folder) else folder.stat().st_gid
    seen, barriers = set(folder.resolve().parents), dict[int, Path]()
    for source in map(Path.resolve, sources):
        for path in (source, *source.parents):
            if path in seen:
                break
            seen.add(path)
            with suppress(FileNotFoundError):
                for bits in _shut_out(path, group):
                    barriers.setdefault(bits, path)
    return barriers


def restrict(folder: Path, sources: Iterable[Path]) -> Path | None:
    """Close `folder` to whoever cannot read all of `sources`.

    If that changes its mode, return the file or folder that is the reason.
    """
    mode = stat.S_IMODE(folder.stat().st_mode)
    barriers = {bits: path for bits, path in find_barriers(folder, sources).items() if mode & bits}
    if not barriers:
        return None
    closed, reason = sum(barriers), barriers[max(barriers)]
    with suppress(OSError):  # some filesystems fail, and others do nothing
        folder.chmod(mode & ~closed)
    if folder.stat().st_mode & closed:
        raise BadInput(
            f"{reason} is private, and {folder} cannot be closed to other users. "
            "Choose a folder of your own, on a filesystem that has permissions."
        )
    return reason


@contextmanager
def as_private_as(*folders: Path) -> Iterator[None]:
    """Set a umask that closes new files to whoever cannot enter all of `folders`.

    Processes and Slurm jobs that start meanwhile inherit it.
    """
    modes = [folder.stat().st_mode for folder in folders]
    closed = sum(bits for bits in (_GROUP, _OTHERS) if not all(m & bits & 0o111 for m in modes))
    with _umask_lock:  # all threads share the umask, so they take turns
        usual = os.umask(_GROUP | _OTHERS)
        os.umask(usual | closed)
        try:
            yield
        finally:
            os.umask(usual)


def _shut_out(path: Path, group: int | None) -> list[int]:
    """Return the bits of those, `group` or all others, who cannot read or enter `path`."""
    status = path.stat()
    allowed = status.st_mode & (0o111 if stat.S_ISDIR(status.st_mode) else 0o444)
    if allowed & _GROUP and allowed & _OTHERS:
        return []
    # With an access list, the group's bits are only the most that its entries may grant.
    if allowed & _GROUP and status.st_gid == group and not _has_acl(path):
        return [_OTHERS]
    return [_GROUP, _OTHERS]


def _has_acl(path: Path) -> bool:
    with suppress(OSError):  # not every filesystem has extended attributes
        return _ACL in os.listxattr(path)
    return False

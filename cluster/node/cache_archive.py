"""Archives of compilers' caches, in the user's own cache folder. They hold code, so only what the
user alone can have written is unpacked.

There are no locks. An archive is replaced whole by a rename, and each of its files has a checksum.
"""

import os
import re
import secrets
import shutil
import time
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

FOLDER_VARIABLE = "SLURMRL_CACHE_DIR"
LARGEST_UNPACKED = 2 << 30
_OURS = re.compile(r"\w+-[0-9a-f]{32}\.zip(?P<unfinished>\.[0-9a-f]{16})?")
_ABANDONED_SECONDS = 3600
# Writes under way, locks, and vLLM's note of its environment variables, which may hold secrets.
_LEFT_OUT = re.compile(r"tmp\..*|.*\.(tmp|lock)|locks|cache_key_factors\.json")

Contents = dict[str, int]
"""The size of each file, by its path within a folder."""


class UnusableArchive(Exception):
    """The job does without it, and logs why."""


def cache_folder(environ: Mapping[str, str]) -> Path | None:
    """Return slurmrl's folder among the user's caches, or None for a user who has no home."""
    candidates = (
        environ.get(FOLDER_VARIABLE, ""),
        os.path.join(environ.get("XDG_CACHE_HOME", ""), "slurmrl"),
        os.path.join(environ.get("HOME") or os.path.expanduser("~"), ".cache/slurmrl"),
    )
    return next((Path(path) for path in candidates if os.path.isabs(path)), None)


def contents_of(folder: Path) -> Contents:
    """List what an archive of the folder would hold."""
    contents: Contents = {}
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not _LEFT_OUT.fullmatch(name)]
        for path in (Path(parent, name) for name in names if not _LEFT_OUT.fullmatch(name)):
            with suppress(FileNotFoundError):
                if path.is_file() and not path.is_symlink():
                    contents[str(path.relative_to(folder))] = path.stat().st_size
    return contents


class CacheArchive:
    """One archive, which may not exist yet. `name` is a word, a dash and 32 hexadecimal digits."""

    def __init__(self, cache: Path, name: str, room: int) -> None:
        """All archives in the `cache` together take at most `room` bytes."""
        self.path, self._room = cache / "compiled" / f"{name}.zip", room

    def unpack(self, folder: Path, before_use: Callable[[], None] = lambda: None) -> Contents:
        """Add its files to a folder that compilers may be using already, and return them.

        Entries name each other by absolute paths, even inside pickles. Those are replaced, which
        is why the folder's path must be as long as that of the one that was packed.
        """
        staging = folder.with_name(f"{folder.name}.unpacking")
        try:
            with self._open() as file, zipfile.ZipFile(file) as archive:
                packed, here = archive.comment, os.fsencode(folder)
                contents = {each.filename: each.file_size for each in archive.infolist()}
                if len(packed) != len(here) or not all(map(_stays_inside, contents)):
                    raise UnusableArchive("it is damaged")
                # The agent keeps its own files on that disk, and must never find it full.
                free = shutil.disk_usage(folder.parent).free
                if sum(contents.values()) > min(free / 2, LARGEST_UNPACKED):
                    raise UnusableArchive("the node's disk has too little room for it")
                for name in contents:
                    (staging / name).parent.mkdir(parents=True, exist_ok=True)
                    (staging / name).write_bytes(archive.read(name).replace(packed, here))
            before_use()
            _move_into(staging, folder)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        with suppress(OSError):
            os.utime(self.path)  # so that the archives in use are the last to be deleted
        return contents

    def pack(self, folder: Path, contents: Contents) -> None:
        """Replace the archive by these files of a folder, and make room for it."""
        if sum(contents.values()) > LARGEST_UNPACKED:
            self._give_up()
        self.path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path.parent.mkdir(mode=0o700, exist_ok=True)
        _require_private(self.path.parent.stat())
        self._prune()  # first too, or a full quota would never clear
        unfinished = self.path.with_name(f"{self.path.name}.{secrets.token_hex(8)}")
        try:
            with open(unfinished, "xb", opener=_open_privately) as file:
                with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
                    archive.comment = os.fsencode(folder)
                    for name, size in contents.items():
                        if len(content := (folder / name).read_bytes()) != size:
                            raise UnusableArchive(f"{name} is still being written")
                        archive.writestr(name, content)
                        if file.tell() > self._room:
                            self._give_up()
                file.flush()
                os.fsync(file.fileno())
            unfinished.replace(self.path)
        finally:
            unfinished.unlink(missing_ok=True)
        self._prune()

    def delete(self) -> None:
        self.path.unlink(missing_ok=True)

    def _give_up(self) -> None:
        """Entries only ever accumulate. The next job starts anew, and keeps just what it uses."""
        self.delete()
        raise UnusableArchive("they have outgrown their room")

    @contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        with self.path.open("rb") as file:
            _require_private(self.path.parent.stat())
            _require_private(os.fstat(file.fileno()))
            yield file

    def _prune(self) -> None:
        """Delete what killed jobs left unfinished, and the stalest archives until the rest fit."""
        archives: dict[Path, os.stat_result] = {}
        for path in self.path.parent.iterdir():
            with suppress(FileNotFoundError):  # another job prunes too
                if (match := _OURS.fullmatch(path.name)) and not match["unfinished"]:
                    archives[path] = path.stat()
                elif match and time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                    path.unlink()
        used = 0
        for path in sorted(archives, key=lambda p: (p != self.path, -archives[p].st_mtime)):
            if (used := used + archives[path].st_size) > self._room:
                path.unlink(missing_ok=True)


def _require_private(status: os.stat_result) -> None:
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise UnusableArchive("others could have written to it, or to its folder")


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _stays_inside(name: str) -> bool:
    return not os.path.isabs(name) and ".." not in Path(name).parts


def _move_into(source: Path, target: Path) -> None:
    """Rename whole folders where that is possible, so that no compiler sees part of an entry."""
    if not target.exists():
        with suppress(OSError):  # a compiler has just made it
            source.rename(target)
    if source.is_dir():
        # Triton takes an entry for whole once it has the file that lists the others.
        for child in sorted(source.iterdir(), key=lambda path: path.name.startswith("__grp__")):
            _move_into(child, target / child.name)

"""From a path, folder or glob to data files, and opening them through any compression."""

import bz2
import gzip
import lzma
import os
import re
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePath
from typing import IO, Any

from ...config.errors import BadInput
from ...config.limits import EXPANSION
from ...config.references import COMPRESSIONS, FORMATS
from ...config.schema import Source
from ...config.schema.robot import DATA_SET_INFO
from .card import CARD, Subset, glob_matches, read_card
from .layout import FolderLayout, Selection
from .split_names import is_for_training, splits_by_name

_DATASET_DICT = "dataset_dict.json"
_NOT_DATA = (
    CARD, _DATASET_DICT, "config.json", "dataset_info.json", "dataset_infos.json", "state.json",
)  # fmt: skip
_UNREADABLE_TABLES = (".xls", ".ods", ".avro", ".orc")
_ANY_UNPACKED_BYTES = 512 << 20


@dataclass(frozen=True)
class DataFile:
    """A file on disk, or a member of a zip archive."""

    path: Path
    member: str | None = None
    """The member's name, if `path` is an archive."""
    archive: zipfile.ZipFile | None = field(default=None, compare=False)
    """That archive, if it is open already."""

    def __str__(self) -> str:
        return f"{self.path}/{self.member}" if self.member else str(self.path)

    @property
    def format(self) -> str | None:
        """The format that the name's ending gives, looking past that of a compression."""
        return FORMATS.get(uncompressed(str(self)).suffix.lower())

    @contextmanager
    def open(self, seekable: bool = False) -> Iterator[IO[bytes]]:
        """Open the decompressed bytes. To be `seekable`, they are unpacked to a temporary file."""
        with ExitStack() as stack:
            raw = stack.enter_context(self.path.open("rb"))
            file: IO[bytes] = raw
            if self.member:
                file = stack.enter_context((self.archive or zipfile.ZipFile(raw)).open(self.member))
            if decompress := _DECOMPRESSORS.get(PurePath(str(self)).suffix.lower()):
                file = stack.enter_context(decompress(file))
            if seekable and file is not raw:
                self._unpack(file, file := stack.enter_context(tempfile.TemporaryFile()))
            yield file

    def _unpack(self, source: IO[bytes], target: IO[bytes]) -> None:
        most = max(_ANY_UNPACKED_BYTES, EXPANSION * self.path.stat().st_size)
        while target.write(source.read(1 << 20)):
            if target.tell() > most:
                raise BadInput(f"{self}: it unpacks to over {EXPANSION} times its size")
        target.seek(0)


def sharing_archive(files: list[DataFile]) -> Iterator[DataFile]:
    """Yield the files of one path. An archive stays open, since opening it reads all its names."""
    if not files[0].member:
        yield from files
        return
    with _archive(files[0].path) as archive:
        yield from (replace(file, archive=archive) for file in files)


def uncompressed(name: str) -> PurePath:
    """Return the name without an ending such as `.gz`."""
    path = PurePath(name)
    return path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path


def find_files(source: Source, key: str, for_training: bool) -> Selection[DataFile]:
    """Select the files that a local source names: a file, a glob, or a split of a folder or zip.

    `key` is the source's place in the config, for messages. `for_training` decides which split is
    the default.
    """
    try:
        return _find_files(Path(source.path), source, key, for_training)
    except OSError as error:  # to pass over it would leave rows out in silence
        name = error.filename or source.path
        raise BadInput(f"{key}: cannot read {name}: {error.strerror or error}") from None


def _find_files(path: Path, source: Source, key: str, for_training: bool) -> Selection[DataFile]:
    if path.is_dir() or (path.is_file() and path.suffix.lower() == ".zip"):
        return _in_folder(path, source, key, for_training)
    if source.split or source.subset:
        raise BadInput(f"{key}: only a folder or a hub data set has a split or a subset")
    if path.exists():
        return Selection([DataFile(path)])
    root = next(parent for parent in path.parents if parent.exists())  # its name may hold a [
    names = _glob(root, path.relative_to(root))
    found = _by_name(root, names)
    data, skipped = _data_among(found, source)
    if not data:
        raise BadInput(f"{key}: there is no {'data file' if names else 'file'} {path}")
    kinds = set(map(is_for_training, splits_by_name(data, ()).values()))
    return Selection(data, passed_over=skipped, is_mixed=len(kinds) > 1).map(found.__getitem__)


def _glob(root: Path, pattern: PurePath) -> list[Path]:
    """The standard library's takes a failed listing for an empty folder, and with `**` it goes
    round a circle of links."""
    found = [root]
    for place, part in enumerate(pattern.parts):
        if part == "**":
            rest, below = pattern.parts[place:], ((top, p) for top in found for p in _walk(top))
            return [path for top, path in below if glob_matches(rest, path.relative_to(top).parts)]
        found = [path for top in found for path in _entries(top) if fnmatchcase(path.name, part)]
    return found


def _walk(folder: Path, above: tuple[str, ...] = ()) -> Iterator[Path]:
    """Yield the files under a folder. Links are followed, except back to a folder `above`."""
    if (real := os.path.realpath(folder)) not in above:
        for path in _entries(folder):
            if not _is_hidden(PurePath(path.name)):  # a .venv alone may hold 100,000 files
                yield from _walk(path, (*above, real)) if _is_folder(path) else [path]


def _entries(folder: Path) -> list[Path]:
    try:
        return [folder / name for name in os.listdir(folder)]
    except (NotADirectoryError, FileNotFoundError, PermissionError):  # such as lost+found
        return []


def _is_folder(path: Path) -> bool:
    with suppress(PermissionError):
        return path.is_dir()
    return False


def _in_folder(path: Path, source: Source, key: str, for_training: bool) -> Selection[DataFile]:
    found = _by_name(path, list(_walk(path)) if path.is_dir() else [path])
    data, skipped = _data_among(found, source)
    if not data:
        raise BadInput(f"{key}: there is no data file in {path}")
    saved = {name.parent for name in found if name.name == _DATASET_DICT}
    selection = FolderLayout(source, key, for_training, saved).choose(data, _card(found, data))
    selection.passed_over += skipped
    stems: dict[PurePath, DataFile] = {}
    for name in selection.files:
        file = found[name]
        if (twin := stems.setdefault(uncompressed(str(name)).with_suffix(""), file)) != file:
            raise BadInput(f"{key}: {twin} and {file} may hold the same rows. Choose with a glob.")
    return selection.map(found.__getitem__)


def _by_name(root: Path, paths: list[Path]) -> dict[PurePath, DataFile]:
    """Return each file and each member of an archive, by its path relative to `root`."""
    shown = (path for path in sorted(paths) if not _is_hidden(path.relative_to(root)))
    files = (file for path in shown for file in _unzipped(path))
    return {PurePath(str(file)).relative_to(root): file for file in files}


def _card(found: dict[PurePath, DataFile], data: list[PurePath]) -> list[Subset]:
    """Read the outermost README above all the data, since an archive often wraps one folder."""
    for folder in reversed(PurePath(os.path.commonpath([n.parent for n in data]), CARD).parents):
        if card := found.get(folder / CARD):
            with suppress(FileNotFoundError, PermissionError), card.open() as file:
                return read_card(file, folder, str(card))
    return []


def _data_among(
    found: dict[PurePath, DataFile], source: Source
) -> tuple[list[PurePath], list[PurePath]]:
    """Return the data files, and the files that are skipped though they may hold rows."""
    data, skipped = list[PurePath](), list[PurePath]()
    for name, file in found.items():
        is_readable = file.format or "format" in source.args
        if not (is_readable or name.suffix.lower() in _UNREADABLE_TABLES) or _is_litter(name):
            continue
        # Spark and Delta begin the names of their own records with `_`.
        is_private = any(part.startswith("_") for part in name.parts)
        (data if is_readable and not is_private else skipped).append(name)
    return data, skipped


def _is_hidden(name: PurePath) -> bool:
    """`~$` marks Excel's lock."""
    return any(part.startswith((".", "__", "~$")) for part in name.parts)


def _is_litter(name: PurePath) -> bool:
    """`cache-` marks what the datasets library leaves beside its files."""
    is_cache = bool(re.match(r"cache-\w+\.arrow", name.name))
    return _is_hidden(name) or name.name in _NOT_DATA or is_cache


def _unzipped(path: Path) -> list[DataFile]:
    if _is_folder(path):
        return []
    if path.suffix.lower() != ".zip":
        return [DataFile(path)]
    with _archive(path) as archive:
        members = sorted(archive.namelist())
    return [DataFile(path, name) for name in members if name and not name.endswith("/")]


def _archive(path: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path)
    except (OSError, zipfile.BadZipFile, ValueError, NotImplementedError) as error:
        raise BadInput(f"cannot read {path}: {error}") from None


def _zstd(file: IO[bytes]) -> Any:
    import pyarrow  # zstandard's reader, and so fsspec's, takes a file that is cut short for whole

    return pyarrow.CompressedInputStream(file, "zstd")


_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": _zstd, ".zstd": _zstd,
}  # fmt: skip


def is_lerobot(path: str) -> bool:
    return os.path.isabs(path) and os.path.isfile(os.path.join(path, DATA_SET_INFO))


def lerobot_files(folder: Path, parts: Sequence[str] = ("meta", "data", "videos")) -> list[Path]:
    """By default, all of a LeRobot data set from which a run may take something."""
    return sorted(path for part in parts for path in (folder / part).rglob("*") if path.is_file())

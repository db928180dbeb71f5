"""Copying the user's code into a run, with the modules and files beside it that it uses."""

import ast
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from ..config.errors import BadInput
from ..config.secrets import SHORTEST, is_secret
from .watching import FileWatch

MOST_BYTES, MOST_FILES = 1 << 29, 5000
"""The limits on what is copied from one folder, besides the code."""
_MOST_CODE_FILES, _MOST_BYTES_A_MODULE = 20_000, 16 << 20
_LITTER = ("__pycache__", ".git")
_IN_USE = {"run.json", "pyvenv.cfg", "conda-meta"}  # these mark a run, or a Python installation
_PATTERN = re.compile(r"(?=.*\*)[\w.*-]+\.\w+")  # with a suffix, or f"{seconds}s" would be one
_CREDENTIALS = re.compile(r"\.env(\..*)?|.*\.env|\.netrc|(credentials|secrets)(\.\w+)?")
_ENTRY = re.compile(r"""\b([\w-]{1,64})["']?\s*[:=]\s*["']?([^\s"',]+)""")
_CREDENTIAL_BYTES = 8192


class CodeSnapshot:
    """The files to freeze for some Python files of one folder. Only `write` changes the disk.

    The modules that they import are copied, and so are the files that a string in the code names.
    What is too large, or holds credentials, is linked.
    """

    def __init__(self, files: Iterable[Path], run: Path) -> None:
        """Find what `files` need. A folder that holds the directory `run` is never taken whole."""
        waiting = list(files)
        self._folder, self._run = waiting[0].parent, run.resolve()
        self._names: set[str] = set()
        self._patterns: set[str] = set()
        self._bytes_left, self._files_left = MOST_BYTES, MOST_FILES
        self._folders: set[Path] = set()
        self._links: set[Path] = set()
        self._copies: set[Path] = set()
        self.too_large: list[Path] = []
        """These are linked, so a later change to them reaches the run."""
        self.credentials: list[Path] = []
        """These are linked, so that no secret is written down again."""
        self._watch = FileWatch()
        self._add_code(waiting)
        self._around_code = {folder for file in self._copies for folder in file.parents}
        for folder in sorted({file.parent for file in self._copies}):
            self._add_named(folder)

    @property
    def sources(self) -> list[Path]:
        """The files that the run is made from. Credentials only give access, so none counts."""
        return [*sorted(self._copies), *self.too_large]

    def write(self, target: Path) -> None:
        """Make the copies and links under `target`, in the layout of the original folder."""
        for folder in {*self._folders, *(path.parent for path in self._copies | self._links)}:
            (target / folder.relative_to(self._folder)).mkdir(parents=True, exist_ok=True)
        for path in self._copies:
            try:
                self._watch.add(path)  # code is watched from when its imports were read
                with self._watch.reading(path):
                    _copy(path, target / path.relative_to(self._folder))
            except OSError as error:
                raise BadInput(f"cannot copy {path} into the run: {error.strerror}") from None
        for path in self._links:
            (target / path.relative_to(self._folder)).symlink_to(path)

    def _add_code(self, waiting: list[Path]) -> None:
        """Add the files and all that they import from the folder, and note the names in their
        strings."""
        self._copies.update(waiting)
        imported: set[str] = set()
        while waiting:
            self._watch.add(file := waiting.pop())
            nodes, found = _nodes(file), set[Path]()
            for module in _imports(nodes) - imported:
                imported.add(module)
                found.update(self._folder.glob(f"{module}.py"))
                found.update(self._folder.glob(f"{module}/**/*.py"))
            names = {part for text in _strings(nodes, file) for part in text.split("/")}
            self._names |= names
            # Only code that looks for its own folder can mean a file there by a pattern.
            if any(isinstance(node, ast.Name) and node.id == "__file__" for node in nodes):
                self._patterns |= set(filter(_PATTERN.fullmatch, names))
            # A script that the code runs has imports of its own.
            scripts = [file.parent / name for name in names if name.endswith(".py")]
            found = set(filter(os.path.isfile, [*found, *scripts])) - self._copies
            self._copies |= found
            waiting += found
            if len(self._copies) > _MOST_CODE_FILES:
                raise BadInput(
                    f"the code in {self._folder} has more than {_MOST_CODE_FILES:,} Python files. "
                    "Install its packages in the environment instead."
                )

    def _add_named(self, folder: Path) -> None:
        """Add the entries that the code names: files before folders, and small ones first, since
        not all may fit."""
        named = filter(self._is_named, _entries(folder))
        for path in sorted(named, key=lambda path: (os.path.isdir(path), _size(path), path)):
            if path not in self._copies and path not in self._folders and path not in self._links:
                self._add(path)

    def _is_named(self, path: Path) -> bool:
        return path.name in self._names or any(fnmatchcase(path.name, p) for p in self._patterns)

    def _add(self, path: Path) -> None:
        if (contents := self._contents_that_fit(path)) is not None:
            self._bytes_left -= sum(map(_size, contents))
            self._files_left -= len(contents)
            for entry in contents:
                self._add_one(entry)
        elif self._can_split(path):
            self._folders.add(path)
            self._add_named(path)
            self._link_large(_entries(path))
        else:
            self._link_large([path])

    def _add_one(self, path: Path) -> None:
        if os.path.isdir(path):
            self._folders.add(path)
        elif not (os.path.isfile(path) and os.access(path, os.R_OK)):
            self._links.add(path)  # such as a socket
        elif _is_credential(path):
            self._links.add(path)
            self.credentials.append(path)
        else:
            self._copies.add(path)

    def _link_large(self, paths: list[Path]) -> None:
        taken = (self._folders, self._links, self._copies, self._around_code)
        for path in paths:
            if not any(path in each for each in taken) and not self._holds_run(path):
                self._links.add(path)
                self.too_large.append(path)
                self._files_left -= 1

    def _holds_run(self, path: Path) -> bool:
        return self._run.is_relative_to(os.path.realpath(path))

    def _contents_that_fit(self, path: Path) -> list[Path] | None:
        """Return `path` and all in it, or None as soon as that passes the limits."""
        if self._holds_run(path):
            return None
        contents, size = [path], 0
        for item in contents:
            inner = _entries(item)
            contents += inner
            size += _size(item)
            is_in_use = any(entry.name in _IN_USE for entry in inner)
            if is_in_use or size > self._bytes_left or len(contents) > self._files_left:
                return None
        return contents

    def _can_split(self, folder: Path) -> bool:
        """Return whether a folder that is too large has entries that the code names, to copy
        singly."""
        entries = _entries(folder)
        is_in_use = any(entry.name in _IN_USE for entry in entries)
        fits = len(entries) <= self._files_left
        return fits and not is_in_use and any(entry.name in self._names for entry in entries)


def _copy(source: Path, target: Path) -> None:
    """Copy with the source's mode, less the umask, so that a program can still be run."""
    mode = source.stat().st_mode & 0o777 | 0o600
    with (
        source.open("rb") as original,
        open(target, "wb", opener=lambda path, flags: os.open(path, flags, mode)) as copy,
    ):
        shutil.copyfileobj(original, copy)


def _entries(path: Path) -> list[Path]:
    try:
        return [path / name for name in os.listdir(path) if name not in _LITTER]
    except OSError:  # it is a file, or not ours to read
        return []


def _size(path: Path) -> int:
    try:
        return path.stat().st_size if os.path.isfile(path) else 0
    except FileNotFoundError:  # copying it gives the better message
        return 0


def _is_credential(file: Path) -> bool:
    """Guess, from its name and its content, whether a small file holds a secret."""
    if _size(file) > _CREDENTIAL_BYTES or file.suffix == ".py":
        return False
    content = file.read_text(errors="replace").strip()
    entries = [entry for entry in _ENTRY.findall(content) if len(entry[1]) >= 2 * SHORTEST]
    is_one_word = re.fullmatch(r"[\w+/=.:~-]+", content)  # as in key.txt, or judge.key
    entries += [(name.upper() if is_one_word else "", content) for name in (file.stem, file.name)]
    return bool(_CREDENTIALS.fullmatch(file.name)) or any(is_secret(*entry) for entry in entries)


def _nodes(file: Path) -> list[ast.AST]:
    if _size(file) > _MOST_BYTES_A_MODULE:
        raise BadInput(f"{file} is larger than {_MOST_BYTES_A_MODULE >> 20} MiB")
    try:
        return list(ast.walk(ast.parse(file.read_bytes())))
    except OSError as error:
        raise BadInput(f"cannot read {file}: {error.strerror}") from None
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []  # importing it gives the better message


def _imports(nodes: list[ast.AST]) -> set[str]:
    """Return the top-level packages that the code imports."""
    names = []
    for node in nodes:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.append(node.module)
    return {name.partition(".")[0] for name in names}


def _strings(nodes: list[ast.AST], file: Path) -> Iterator[str]:
    """Yield the strings that may name files. An f-string has `*` for each value, and a bare suffix
    also stands for the name of `file` with that suffix."""
    for node in nodes:
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
            if re.fullmatch(r"\.\w+", node.value):
                yield file.stem + node.value
        elif isinstance(node, ast.JoinedStr):
            yield "".join(str(p.value) if isinstance(p, ast.Constant) else "*" for p in node.values)

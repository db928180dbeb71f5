"""Intercepts the filesystem calls of the machine's processes, and makes chosen ones fail.

It replaces the functions of `os` and the raw files under `open`, which pathlib, shutil and the
libraries all use. Code that opens files without Python is failed as a whole, where it is called.
"""

import builtins
import errno
import hashlib
import io
import linecache
import os
import signal
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.machinery import SourceFileLoader
from pathlib import Path

from .machine import Dead, machine, substitute

# Each function of `os` that is intercepted, with the position of its path or file descriptor.
FUNCTIONS = {
    **dict.fromkeys(["stat", "lstat", "fstat", "statvfs", "access", "readlink", "listxattr"], 0),
    **dict.fromkeys(["listdir", "scandir", "read", "pread", "write", "sendfile", "fsync"], 0),
    **dict.fromkeys(["mkdir", "rmdir", "unlink", "remove", "chmod", "utime", "ftruncate"], 0),
    **dict.fromkeys(["rename", "replace", "link", "symlink"], 1),
}
NEED_SPACE = {"create", "create-new", "write", "sendfile", "close", "fsync", "mkdir", "save_file"}
NEED_SPACE |= {"rename", "replace", "link", "symlink"}
LISTINGS = {"listdir", "scandir"}
# What NFS answers when it repeats a request that had succeeded.
SECOND_ANSWERS = dict.fromkeys(["rename", "replace", "unlink", "remove", "rmdir"], errno.ENOENT)
SECOND_ANSWERS |= dict.fromkeys(["link", "symlink", "mkdir", "create-new"], errno.EEXIST)

# Each fault, with the calls that can have it. A lasting one outlasts the retries. A lasting lack
# of space hits every call of every process, and any other lasting fault only its own call site.
FAULTS = {
    **dict.fromkeys(["ESTALE", "EIO", "ESTALE lasting"]),
    **dict.fromkeys(["ENOSPC", "EDQUOT", "EDQUOT lasting"], NEED_SPACE),
    "misreport": SECOND_ANSWERS,
    **dict.fromkeys(["short", "empty", "empty lasting"], LISTINGS),
    "crash": None,
}
# It ends once no call has met it for a while, and at the latest after the workers' patience.
PAUSE_SECONDS, LASTING_SECONDS = 0.11, 3.0

real = {name: getattr(os, name) for name in (*FUNCTIONS, "open", "close")}
real_open = io.open


@dataclass(frozen=True, eq=False)
class Site:
    """A call, and the frames of slurmrl that led to it, outermost first."""

    name: str
    """It depends on the text of those lines, and so survives edits elsewhere."""
    call: str
    stack: tuple[str, ...]

    @property
    def faults(self):
        return [fault for fault, calls in FAULTS.items() if calls is None or self.call in calls]

    @cached_property
    def is_retried(self):
        return any(frame.endswith(" retried") for frame in self.stack)


@cache
def owner(file):
    """Returns `slurmrl`, `library`, or None for Python's own modules and for this harness."""
    if file.startswith(SOURCE):
        return "slurmrl"
    return "library" if "site-packages" in file else None


@cache
def make_site(call, library_file, frames):
    stack, texts = [], [call, library_file]
    for code, line in reversed(frames):
        file = os.path.relpath(code.co_filename, ROOT)
        stack.append(f"{file}:{line} {code.co_name}")
        # A retry and the first try are the same site.
        text = "" if code.co_name == "retried" else linecache.getline(code.co_filename, line)
        texts += [file, code.co_name, text.strip()]
    stack += [f"a library, on {library_file}"] if library_file else []
    return Site(hashlib.sha1(repr(texts).encode()).hexdigest()[:10], call, tuple(stack))


def site_of(call, path):
    """A library's calls from one line of slurmrl are told apart by the file's name."""
    frames, library_file, frame = [], None, sys._getframe()
    while frame := frame.f_back:
        if (whose := owner(frame.f_code.co_filename)) == "slurmrl":
            frames.append((frame.f_code, frame.f_lineno))
        elif whose and not frames:
            library_file = os.path.basename(path)
    return make_site(call, library_file, tuple(frames))


ROOT = Path(__file__).parents[3]
SOURCE = tuple(f"{init.parent}/" for init in ROOT.glob("*/__init__.py"))


class Disk:
    """`choose` is asked at each call under `roots`, and returns the fault to begin, if any."""

    roots, descriptors = (), {}

    def watch(self, roots, choose):
        self.roots, self.choose = tuple(f"{root}/" for root in roots), choose
        self.last_fault = None
        self.recover()

    def recover(self):
        self.lasting = {}

    def watched(self, target, dir_fd=None):
        """The absolute path of a name or a descriptor, if its calls are subject to faults."""
        if not machine.process:  # this also stops a process that has ended
            return None
        if isinstance(target, int):
            return self.descriptors.get(target)
        path = os.fsdecode(target)
        if not path.startswith("/"):
            folder = os.getcwd() if dir_fd is None else self.descriptors.get(dir_fd, "")
            path = f"{folder}/{path}"
        return path if f"{path}/".startswith(self.roots) else None

    def fault_at(self, site):
        here, now = (site.name, machine.process), machine.now
        self.lasting = {key: each for key, each in self.lasting.items() if now <= each[1]}
        key = here if here in self.lasting or site.call not in NEED_SPACE else "everywhere"
        if key in self.lasting:
            fault, _, latest = self.lasting[key]
        elif (fault := self.choose(site)) and fault.endswith("lasting"):
            key, latest = (
                "everywhere" if FAULTS[fault] is NEED_SPACE else here,
                now + LASTING_SECONDS,
            )
        else:
            return fault
        until = min(latest, now + PAUSE_SECONDS) if key == here else latest
        self.lasting[key] = fault, until, latest
        return fault

    def call(self, name, path, act, on_failure=None):
        """Make the call that `act` stands for, unless a fault is due."""
        fault = (self.fault_at(site_of(name, path)) or "").removesuffix(" lasting")
        if not fault:
            return act()
        self.last_fault = fault
        if fault in ("short", "empty"):
            entries = sorted(act(), key=lambda entry: getattr(entry, "name", entry))
            kept = entries[:-1] if fault == "short" else []
            return kept if name == "listdir" else Entries(kept)
        if fault == "misreport":
            result = act()
            if name == "create-new":
                real["close"](result)
        elif on_failure:
            on_failure(fault)
        if fault == "crash":
            machine.process.end(-signal.SIGKILL)
            raise Dead
        if name == "access":
            return False
        code = SECOND_ANSWERS[name] if fault == "misreport" else getattr(errno, fault)
        raise OSError(code, os.strerror(code), path)


disk = Disk()


class Entries:
    """What `os.scandir` returns."""

    def __init__(self, entries):
        self.entries = iter(entries)

    def __iter__(self):
        return self

    def __next__(self):
        return next(self.entries)

    def close(self, *error):
        pass

    __enter__, __exit__ = __iter__, close


def intercepted(name, function, position=0):
    def call(*arguments, **options):
        target = arguments[position] if len(arguments) > position else options.get("path", ".")
        if path := disk.watched(target, options.get("dir_fd")):
            return disk.call(name, path, lambda: function(*arguments, **options))
        return function(*arguments, **options)

    return call


def open_descriptor(target, flags, mode=0o777, *, dir_fd=None):
    def act():
        return real["open"](target, flags, mode, dir_fd=dir_fd)

    if not (path := disk.watched(target, dir_fd)):
        disk.descriptors.pop(descriptor := act(), None)
        return descriptor
    name = "create-new" if flags & os.O_EXCL else "create" if flags & os.O_CREAT else "open"
    disk.descriptors[descriptor := disk.call(name, path, act)] = path
    return descriptor


def close_descriptor(descriptor):
    disk.descriptors.pop(descriptor, None)
    real["close"](descriptor)


class File(io.FileIO):
    """A raw file under a watched folder. Python's buffers sit on top of it, as usual."""

    def __init__(self, path, mode, opener):
        self.path = path
        super().__init__(path, mode, opener=opener or (lambda *a: open_descriptor(*a, 0o666)))
        self.size = real["fstat"](self.fileno()).st_size

    def call(self, name, act, on_failure=None):
        return disk.call(name, self.path, act, on_failure) if machine.process else act()

    def readinto(self, buffer):
        return self.call("read", lambda: io.FileIO.readinto(self, buffer))

    def readall(self):
        return self.call("read", super().readall)

    def read(self, size=-1):
        return self.call("read", lambda: io.FileIO.read(self, size))

    def truncate(self, size=None):
        return self.call("ftruncate", lambda: io.FileIO.truncate(self, size))

    def write(self, data):
        def tear(fault):
            if fault == "crash":
                io.FileIO.write(self, bytes(data)[: len(data) // 2])

        return self.call("write", lambda: io.FileIO.write(self, data), tear)

    def close(self):
        def lose_half(fault):  # NFS may send what was written only now
            if fault != "crash":
                written = real["fstat"](self.fileno()).st_size - self.size
                io.FileIO.truncate(self, self.size + written // 2)

        if not self.closed:
            try:
                if self.writable():
                    self.call("close", lambda: None, lose_half)
            finally:
                disk.descriptors.pop(self.fileno(), None)
                super().close()


def open_file(
    file, mode="r", buffering=-1, encoding=None, errors=None, newline=None, closefd=True,
    opener=None,
):  # fmt: skip
    if isinstance(file, int) or not (path := disk.watched(file)):
        return real_open(file, mode, buffering, encoding, errors, newline, closefd, opener)
    raw = File(path, mode.replace("t", "").replace("b", ""), opener)
    if not buffering:
        return raw
    kind = io.BufferedReader if "r" in mode else io.BufferedWriter
    buffered = (io.BufferedRandom if "+" in mode else kind)(raw)
    return buffered if "b" in mode else io.TextIOWrapper(buffered, encoding, errors, newline)


def write_log(path, text):
    """A process's log was opened for it, so only the write can fail."""

    def act():
        with suppress(FileNotFoundError), real_open(path, "a") as file:
            file.write(text)

    return disk.call("write", path, act) if disk.watched(path) else act()


def install():
    import safetensors
    import safetensors.torch
    from transformers import modeling_utils, tokenization_utils_tokenizers

    real["fsync"] = lambda descriptor: None  # no story cuts the power
    for name, position in FUNCTIONS.items():
        setattr(os, name, intercepted(name, real[name], position))
    os.open, os.close = open_descriptor, close_descriptor
    io.open = builtins.open = open_file

    get_data = intercepted("import", SourceFileLoader.get_data, 1)
    SourceFileLoader.get_data = get_data
    safe_open = intercepted("safe_open", safetensors.safe_open)
    substitute({safetensors.safe_open: safe_open})
    modeling_utils.safe_open = safetensors.torch.safe_open = safe_open
    save_file = safetensors.torch.save_file
    substitute({save_file: intercepted("save_file", save_file, 1)})
    tokenizer = tokenization_utils_tokenizers.TokenizerFast
    tokenizer.from_file = staticmethod(intercepted("from_file", tokenizer.from_file))

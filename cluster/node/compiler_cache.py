"""Carries the caches of Triton, Inductor and vLLM from one job to the next.

Processes use a folder on the node's disk. A thread of the agent fills it from an archive while they
still import their libraries, and archives it again when it has grown. Nothing waits for that
thread, so a home folder that is slow, full or stuck costs only the time to compile.
"""

import getpass
import logging
import os
import platform
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module, metadata
from pathlib import Path

import xxhash

from ...config.schema import Config
from ...protocol.clock import awake_time
from ...protocol.run.attempt import Failure
from ...runtime.children import output_of
from .cache_archive import CacheArchive, Contents, cache_folder, contents_of

log = logging.getLogger("slurmrl")

_FOLDERS = {
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "VLLM_CACHE_ROOT": "vllm",
}
_LIBRARIES = ("torch", "triton", "vllm", "transformers", "fla-core")
# Inductor's keys leave out the code behind a custom operator, such as its backward pass.
_COMPILED_PACKAGES = ("models", "rollout", "trainers")
_OF_KERNELS = re.compile(r"triton|inductor|dynamo|CUDA|HIP|SIG(SEGV|ILL|ABRT)")
_PATH_BYTES = 72  # enough for any scratch folder that the keeper makes
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS, _CLOSING_SECONDS = 10.0, 600.0, 20.0


def compiler_variables(scratch: Path, role: str) -> dict[str, str]:
    """Return the environment variables that point a role's compilers at their caches."""
    folder = _folder(scratch, role)
    variables = {name: str(folder / part) for name, part in _FOLDERS.items()}
    return variables | {"TRITON_CACHE_AUTOTUNING": "1"}  # tuning takes longer than compiling


def is_torchs_default(name: str, value: str) -> bool:
    """Whether a variable names the cache that torch picks by itself. It sets that as it is
    imported, so a job from a notebook inherits it, though the user has chosen nothing."""
    with suppress(KeyError, OSError):  # a container's user may have no name
        return name in _FOLDERS and f"torchinductor_{getpass.getuser()}" in Path(value).parts
    return False


def _folder(scratch: Path, role: str) -> Path:
    """Its path has the same length in every job, which `CacheArchive.unpack` relies on."""
    is_anew = (scratch / f"{role}.distrusted").exists()
    path = os.fsencode(scratch / f"{role}-{int(is_anew)}")
    return Path(os.fsdecode(path.ljust(_PATH_BYTES, b"_")))


class CompilerCache:
    """One role's caches on one node. The marks in `scratch` outlast an agent that is killed."""

    def __init__(self, scratch: Path, role: str) -> None:
        self._scratch, self._role = scratch, role
        self._unpacked = scratch / f"{role}.unpacked"
        self._distrusted = scratch / f"{role}.distrusted"
        self._has_worked = self._has_failed = self._is_closing = False
        self._wake, self._is_idle = threading.Event(), threading.Event()
        self._is_idle.set()

    def open(self, config: Config, model: Path, on_gpu: bool, saves: bool) -> None:
        """Begin to unpack the archive for this model. Of a job's nodes, one `saves` for all."""
        room, cache = int(config.cluster.compiler_cache_gb * 2**30), cache_folder(os.environ)
        if not (room and cache and (on_gpu or config.trainer.compile)):
            return

        def work() -> None:
            with self._doing_without("are not kept"):
                self._keep(CacheArchive(cache, f"{self._role}-{_key(model, on_gpu)}", room), saves)
            self._is_idle.set()

        self._is_idle.clear()
        threading.Thread(target=work, name=f"{self._role} cache", daemon=True).start()

    def note_progress(self) -> None:
        """The role has done real work with these caches, so they are fit to be archived."""
        self._has_worked = True

    def note_failure(self, failure: Failure) -> None:
        """Drop what was unpacked, and its archive, if they may have caused the failure.

        Two like exceptions end a run, so the restart after the first must not meet the same entry.
        """
        if failure.kind in ("peer", "memory", "room"):
            return
        is_suspect = self._has_failed or not self._has_worked or _OF_KERNELS.search(failure.message)
        self._has_failed = True
        if is_suspect and self._unpacked.exists() and not self._distrusted.exists():
            log.warning("the %s goes on without the kernels that earlier jobs compiled", self._role)
            self._has_worked = False
            self._distrusted.touch()
            self._wake.set()

    def close(self) -> None:
        """Archive what is new, but do not wait long for that."""
        self._is_closing = True
        self._wake.set()
        self._is_idle.wait(_CLOSING_SECONDS)

    def _keep(self, archive: CacheArchive, saves: bool) -> None:
        archived, pause, is_dropped = self._unpack(archive), _FIRST_PAUSE_SECONDS, False
        seen, is_last = archived, False
        while not is_last:
            self._wake.wait(pause)
            self._wake.clear()
            is_last = self._is_closing
            if self._distrusted.exists() and not is_dropped:
                archived, is_dropped = {}, True
                with self._doing_without(f"stay in {archive.path}"):
                    archive.delete()
            if not (saves and self._has_worked):
                continue
            before, seen = seen, contents_of(folder := _folder(self._scratch, self._role))
            # Not while a compiler is at work, whose entry may lack some of its files.
            if seen.keys() - archived.keys() and (seen == before or is_last):
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
                with self._doing_without(f"were not saved in {archive.path}"):
                    archive.pack(folder, seen)
                    archived = seen
                    log.info("the %s's compiled kernels are saved in %s", self._role, archive.path)

    def _unpack(self, archive: CacheArchive) -> Contents:
        """Return what the archive is known to hold."""
        if self._unpacked.exists():
            return {}
        with self._doing_without(f"in {archive.path} are not used"):
            if archive.path.exists():
                began, folder = awake_time(), _folder(self._scratch, self._role)
                contents = archive.unpack(folder, before_use=self._unpacked.touch)
                size, seconds = sum(contents.values()) / 1e6, awake_time() - began
                message = "start: unpacking the %s's compiled kernels, %.0f MB, took %.1f s"
                log.info(message, self._role, size, seconds)
                return contents
        return {}

    @contextmanager
    def _doing_without(self, consequence: str) -> Iterator[None]:
        """A damaged archive can raise nearly anything, and none of it may harm the run."""
        try:
            yield
        except Exception as error:
            log.warning("the %s's compiled kernels %s: %s", self._role, consequence, error)


def _key(model: Path, on_gpu: bool) -> str:
    """Hash all that compiled code depends on. The model only keeps each archive small."""
    facts = [sys.version, platform.machine(), *platform.libc_ver(), _processor(on_gpu)]
    facts += [each.version for name in _LIBRARIES for each in metadata.distributions(name=name)]
    digest = xxhash.xxh3_128("\n".join(facts).encode())
    for config in sorted(model.rglob("config.json")):  # a pipeline has one for each network
        digest.update(config.read_bytes())
    for package in _COMPILED_PACKAGES:
        folder = Path(import_module(f"...{package}", __package__).__path__[0])
        for path in sorted(folder.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _processor(on_gpu: bool) -> str:
    """The kind of GPU with its driver, or else the CPU's instructions."""
    if on_gpu:
        query = ("--query-gpu=name,driver_version", "--format=csv,noheader")
        names = output_of("nvidia-smi", *query) or output_of("rocm_agent_enumerator")
        return "\n".join(sorted(set(names.splitlines())))
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line for line in lines if line.startswith(("flags", "Features"))), "")

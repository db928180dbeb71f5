"""The first code inside the sandbox. It and the modules that it imports are passed as text."""

import json
import os
import resource
import sys
from functools import partial
from types import ModuleType
from typing import Any

_PR_SET_DUMPABLE = 4


def confine(limits: dict[str, Any]) -> None:
    """Give up root, if the launcher names a user, and set the kernel's limits for good."""
    if limits["user"]:
        os.setgroups([])
        os.setgid(limits["user"])
        os.setuid(limits["user"])
    for kind, most in (
        (resource.RLIMIT_AS, limits["memory_bytes"]),
        (resource.RLIMIT_FSIZE, limits["output_bytes"]),
        (resource.RLIMIT_NPROC, limits["processes"]),
        (resource.RLIMIT_CORE, 0),
    ):
        if most is not None:
            resource.setrlimit(kind, (most, most))


def load(program: str, name: str) -> ModuleType:
    """Run the program as the module `name`."""
    module = sys.modules[name] = ModuleType(name)
    exec(compile(program, "solution", "exec"), vars(module))
    return module


def read_job(report: int) -> dict[str, Any]:
    """Take the job out of the report file, so that the program cannot read it there."""
    job = json.loads(os.pread(report, os.fstat(report).st_size, 0))
    os.ftruncate(report, 0)  # from here on, a failure is the program's
    return job


def test_apart(report: int) -> dict[str, Any]:
    """Run the tests here and the program in a child process, and return the job if they pass.

    The child is forked before the job is read, so its memory never holds the tests, or the proof
    that they passed.
    """
    import ctypes

    from .bridge import Bridge
    from .unit_tests import run_apart

    # Closes this process's memory and files to others of the same user.
    if ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0):
        raise OSError("cannot protect the tests' process")
    (requests, to_program), (replies, to_tests) = os.pipe(), os.pipe()
    sources, to_loader = os.pipe()
    is_program = not os.fork()
    for end in (report, to_program, replies, to_loader) if is_program else (requests, to_tests):
        os.close(end)
    if is_program:
        try:
            # Or its own children would keep the tests waiting, once it has died.
            nowhere = os.open(os.devnull, os.O_RDWR)
            for end in (requests, to_tests):
                os.register_at_fork(after_in_child=partial(os.dup2, nowhere, end))
            with open(sources) as file:
                program = json.load(file)
            Bridge(requests, to_tests, load(program, "solution")).serve()
        finally:
            os._exit(1)
    job = read_job(report)
    with open(to_loader, "w") as file:
        json.dump(job["program"], file)
    run_apart(job["setup"], job["tests"], Bridge(replies, to_program).ask)
    return job


def main() -> None:
    """Run the job. A failed test raises, so the proof is written only if all have passed."""
    report, settings = int(os.environ.pop("REPORT")), json.loads(os.environ.pop("SETTINGS"))
    confine(settings)
    if settings["tests"] is None:
        load(read_job(report)["program"], "__main__")
        return
    if settings["tests"] == "apart":
        job = test_apart(report)
    else:
        from .unit_tests import run_together

        job = read_job(report)
        run_together(job["setup"], job["tests"], lambda: vars(load(job["program"], "solution")))
    sys.stdout.flush()
    os.pwrite(report, job["proof"].encode(), 0)  # a program that exits early never gets here
    os._exit(0)

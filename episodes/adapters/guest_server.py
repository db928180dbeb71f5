"""The main program of a guest. It uses only the standard library, since its Python has no slurmrl.

Its control socket first brings a module's file and the arguments of its `load`. After that, a
seed with a socket starts a session, in which each line of JSON calls a method of what was loaded.
If that has a method `serve`, it is given the socket instead.
"""

import ctypes
import fcntl
import importlib.util
import inspect
import json
import os
import random
import select
import shutil
import signal
import socket
import sys
import tempfile
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

_HERE = Path(__file__).parent
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def main() -> None:
    # This folder has modules that are named like the libraries.
    sys.path[:] = [folder for folder in sys.path if Path(folder).resolve() != _HERE.resolve()]
    control = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    library, module, key, args = json.loads(control.recv(1 << 20))
    # Loading may take minutes. If the other end closes meanwhile, SIGIO ends this process.
    fcntl.fcntl(control, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(control, fcntl.F_SETFL, os.O_ASYNC)
    try:
        if not importlib.util.find_spec(library):
            advice = f"Name a Python that has it, in {key}."
            raise SystemExit(f"{sys.executable} has no package {library}. {advice}")
        if (name := str(args.get("id", ""))).endswith(".py"):
            sys.path.insert(0, folder := os.path.dirname(name))
            known = os.environ.get("PYTHONPATH")  # it may start itself again, as a tool's server
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, known]))
            args["id"] = Path(name).stem
        loaded = _import_file(Path(module)).load(**args)
    except BaseException as error:
        control.send(json.dumps(_failure(error)).encode())
        return
    fcntl.fcntl(control, fcntl.F_SETFL, 0)
    control.send(b"{}")
    for number in (signal.SIGTERM, signal.SIGINT):  # Slurm warns every process, and the job decides
        signal.signal(number, lambda *_: None)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that the kernel reaps the sessions
    while (received := socket.recv_fds(control, 64, 1))[0]:
        if not os.fork():
            try:
                control.close()
                _supervise(loaded, int(received[0]), socket.socket(fileno=received[1][0]))
            finally:
                os._exit(0)
        with socket.socket(fileno=received[1][0]) as channel, suppress(OSError):
            channel.send(b"+")  # the session has begun


def _import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _supervise(loaded: Any, seed: int, channel: socket.socket) -> None:
    """Serves a session in a child. Once either side has ended, it kills all that the child has
    started, and deletes its temporary files."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    channel.set_inheritable(False)
    scratch, (child_is_gone, held_by_child) = tempfile.mkdtemp(prefix="episode-"), os.pipe()
    if not os.fork():
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.environ["TMPDIR"] = tempfile.tempdir = scratch
        random.seed(seed)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(seed % 2**32)
        getattr(loaded, "serve", partial(_serve, loaded))(channel)
        return
    os.close(held_by_child)
    ends = select.poll()
    ends.register(channel, select.POLLRDHUP)
    ends.register(child_is_gone, select.POLLHUP)
    ends.poll()
    with suppress(ChildProcessError):  # none is left
        while True:
            for pid in _children():
                os.kill(pid, signal.SIGKILL)
            os.wait()
    shutil.rmtree(scratch, ignore_errors=True)


def _children() -> list[int]:
    with suppress(OSError):
        return list(map(int, Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()))
    found = []  # not every kernel has that file
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):
            if int(stat.read_text().rpartition(")")[2].split()[1]) == os.getpid():
                found.append(int(stat.parent.name))
    return found


def _serve(loaded: Any, channel: socket.socket) -> None:
    def send(answer: dict[str, Any]) -> None:
        channel.sendall(json.dumps(answer).encode() + b"\n")

    for method, arguments in map(json.loads, channel.makefile("rb")):
        try:
            if inspect.isgenerator(result := getattr(loaded, method)(*arguments)):
                for item in result:
                    send({"item": item})
                result = None
            send({"result": result})
        except BaseException as error:
            send(_failure(error))


def _failure(error: BaseException) -> dict[str, str]:
    """An error's text, and its fault as in `episodes.faults`. A SystemExit is a plain refusal."""
    if isinstance(error, SystemExit) and isinstance(error.code, str):
        return {"error": error.code[-8000:]}
    report = traceback.TracebackException.from_exception(error)
    ours = (str(_HERE.parent), "<frozen", f"{Path(os.__file__).parent}/asyn")
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    text = "".join(report.format()).removeprefix("Traceback (most recent call last):\n").rstrip()
    is_service = any(word in text for word in ("Connect", "Timeout", "gaierror"))
    fault = "service" if is_service else "machine" if isinstance(error, OSError) else "code"
    return {"error": text[-4000:], "fault": fault}


if __name__ == "__main__":
    main()
    os._exit(0)  # a clean exit would wait for any threads that the environment has left

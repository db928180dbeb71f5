"""Starting Python processes without paying for their imports each time.

A cold rank spends most of a test's time importing torch, transformers and DeepSpeed. So a server
imports them once, and forks in place of each new interpreter. The fork is made to look like a new
process: it has its own command line, environment, files and signals, it imports slurmrl anew, it
runs an injected `sitecustomize`, and it is a real child of whoever started it. It starts its own
ranks and workers in the same way.

Jobs under Slurm start cold, since Slurm could neither signal nor track a fork of a server outside
the job. So does everything on a GPU, or with COLD_TESTS=1.
"""

import atexit
import ctypes
import gc
import importlib.util
import inspect
import json
import os
import re
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import weakref
from contextlib import suppress
from functools import cache
from pathlib import Path

LIBRARIES = """
    torch deepspeed peft torch._inductor.compile_fx transformers.models.llama.modeling_llama
    transformers.models.auto.tokenization_auto transformers.tokenization_utils_tokenizers
"""
# The libraries read these as they are imported, so the server needs a rank's values of them.
AT_IMPORT = {
    "DS_ACCELERATOR": "cpu",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
# A process that wants other values of these needs a new interpreter.
READ_AT_START = re.compile(r"(HF_|LC_|LD_|LANG|HOME|PYTHON(?!PATH$)).*")
# /proc shows a process the memory that held its first arguments and variables, so make it roomy.
ROOM = "_" * 60_000
PR_SET_CHILD_SUBREAPER = 36

execute_cold = subprocess.Popen._execute_child
usual_environment = {}
starting = threading.Lock()
kept = []  # the parent's objects, whose files must not be closed under the child's own


def enable():
    """From now on, `subprocess` starts a Python script, a module of slurmrl or `dispatch_job`
    from the server where it can. Call this before any test changes an environment variable."""
    if not usual_environment:
        usual_environment.update(os.environ)
    subprocess.Popen._execute_child = execute_by_server


def execute_by_server(process, *arguments):
    """How the tests' own process starts its children."""
    request, streams = fork_request(arguments)
    if request is None or request["preexec"] or not suits_server(request["env"]):
        return execute_cold(process, *arguments)
    with starting:
        channel, libc = server(), ctypes.CDLL(None)
        # The server forks twice. The orphan goes to the nearest subreaper, which is then us.
        libc.prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        try:
            socket.send_fds(channel, [json.dumps(request).encode()], streams)
            pid = int(channel.recv(32))
        finally:
            libc.prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
    attach(process, pid, arguments)


def by_name(arguments):
    """Names the two dozen positional arguments of `Popen._execute_child`."""
    return inspect.signature(execute_cold).bind(None, *arguments).arguments


def fork_request(arguments):
    """Returns what a fork needs to stand in for the command, and its stdin, stdout and stderr.

    The request is None for a command that has to be executed as usual.
    """
    given = by_name(arguments)
    if given["shell"] or given["pass_fds"] or given["uid"] is not None:
        return None, []
    if not isinstance(given["args"], list | tuple):
        return None, []
    command = [os.fsdecode(word) for word in given["args"]]
    if Path(command[0]).name == "dispatch_job":
        if Path(command[0]).parent != Path(sys.executable).parent:
            return None, []
        command = [sys.executable, *command]
    is_module = command[1:3] == ["-P", "-m"] and command[3].startswith("slurmrl.")
    if command[0] != sys.executable or (command[1].startswith("-") and not is_module):
        return None, []
    if is_module and command[3].endswith("server"):  # users' code gets a clean interpreter
        return None, []
    umask = re.search(r"Umask:\s+(\d+)", Path("/proc/self/status").read_text())[1]
    request = {
        "command": command,
        "cwd": os.path.abspath(given["cwd"] or "."),
        "env": dict(os.environ if given["env"] is None else given["env"]),
        "umask": int(umask, 8),
        "session": given["start_new_session"],
        "group": given["process_group"],
        "preexec": given["preexec_fn"],
    }
    streams = (given[name] for name in ("p2cread", "c2pwrite", "errwrite"))
    return request, [number if stream == -1 else stream for number, stream in enumerate(streams)]


def attach(process, pid, arguments):
    """Makes the Popen object `process` stand for the fork, as if it had started that itself."""
    given = by_name(arguments)
    process.pid, process._child_created = pid, True
    pipes = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
    process._close_pipe_fds(*(given[name] for name in pipes))


def read_at_start(env):
    return {name: value for name, value in env.items() if READ_AT_START.fullmatch(name)}


def suits_server(env):
    """Whether the server's imports are what a new interpreter with these variables would make."""
    if env.get("COLD_TESTS") or shutil.which("nvidia-smi"):
        return False
    return read_at_start(AT_IMPORT | env) == read_at_start(usual_environment | AT_IMPORT)


@cache
def server():
    """Returns the socket to the server, which ends when this process does."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    env = usual_environment | AT_IMPORT | {"ROOM": ROOM}
    with theirs:
        command = [sys.executable, "-P", __file__, ROOM]
        kept.append(subprocess.Popen(command, stdin=theirs.fileno(), cwd="/", env=env))
    assert ours.recv(32) == b"ready"
    return ours


def fork_children():
    """Import the libraries, and from now on start this process's children as forks of it."""
    os.environ.update(AT_IMPORT)
    # As `runtime.process.serve` does, keep the libraries from importing these two to no purpose.
    sys.modules.update(mlflow=None, sklearn=None)
    for name in LIBRARIES.split():
        importlib.import_module(name)
    del sys.modules["mlflow"], sys.modules["sklearn"]
    subprocess.Popen._execute_child = execute_by_fork
    gc.freeze()


def serve():
    """The server's main function: fork for each request on stdin."""
    fork_children()
    channel = socket.socket(fileno=os.dup(0))
    channel.send(b"ready")
    while True:
        message, streams, _, _ = socket.recv_fds(channel, 1 << 20, 3)
        if not message:
            return
        answer, tell = os.pipe()
        if not (middle := os.fork()):
            middle = os.getpid()
            if pid := os.fork():
                os.write(tell, str(pid).encode())
                os._exit(0)
            while os.getppid() == middle:  # a child may check who its parent is
                time.sleep(0.001)
            run_request(json.loads(message), streams)
        os.waitpid(middle, 0)
        channel.send(os.read(answer, 32))
        for descriptor in (answer, tell, *streams):
            os.close(descriptor)


def execute_by_fork(process, *arguments):
    """How a warm process starts its children."""
    request, streams = fork_request(arguments)
    if request is None:
        return execute_cold(process, *arguments)
    if not (pid := os.fork()):
        run_request(request, streams)
    attach(process, pid, arguments)


def run_request(request, streams):
    """Runs the request in this fork, and ends the process as the interpreter would."""
    status = 1
    try:
        reset_process(request, streams)
        reset_interpreter(request["command"])
        if request["command"][1] == "-P":
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(sys.argv[0], run_name="__main__")
        status = 0
    except SystemExit as ending:
        status = ending.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(BaseException):
            threading._shutdown()
            atexit._run_exitfuncs()
            sys.stdout.flush()
        os._exit(status)


def reset_process(request, streams):
    """What `exec` would do."""
    for number, stream in enumerate([os.dup(stream) for stream in streams]):
        os.dup2(stream, number)
    os.closerange(3, 1 << 20)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) == signal.SIG_DFL:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if request["session"]:
        os.setsid()
    if request["group"] >= 0:
        os.setpgid(0, request["group"])
    if request["preexec"]:
        request["preexec"]()
    os.umask(request["umask"])
    os.chdir(request["cwd"])
    os.environ.clear()
    ctypes.CDLL(None).clearenv()
    os.environ.update(request["env"])
    # The last fields of /proc/self/stat bound the arguments and the variables that `ps` shows.
    # If the arguments' last byte is not zero, Linux shows them up to the first byte that is.
    bounds = [int(field) for field in Path("/proc/self/stat").read_text().split()[-5:-1]]
    variables = "\0".join(f"{name}={value}" for name, value in request["env"].items())
    overwrite(*bounds[:2], " ".join(request["command"]), filler=b" ")
    overwrite(*bounds[2:], variables, filler=b"\0")


def overwrite(start, end, text, filler):
    content = (os.fsencode(text)[: end - start - 2] + b"\0").ljust(end - start, filler)
    ctypes.memmove(start, content, len(content))


def reset_interpreter(command):
    """Forgets all but the installed libraries, and then starts as Python does."""
    installed = (sys.prefix, sys.base_prefix)
    kept.append(modules := dict(sys.modules))
    for name, module in modules.items():
        file = getattr(module, "__dict__", {}).get("__file__")
        is_library = not isinstance(file, str) or not os.path.isabs(file)
        is_library = is_library or file.startswith(installed) or name == "__main__"
        if module is None or name.partition(".")[0] == "slurmrl" or not is_library:
            del sys.modules[name]
    kept.append([sys.stdin, sys.stdout, sys.stderr])
    sys.stdin = sys.__stdin__ = os.fdopen(0, closefd=False)
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", 1, closefd=False)
    sys.stderr = sys.__stderr__ = os.fdopen(2, "w", 1, errors="backslashreplace", closefd=False)
    atexit._clear()
    weakref.finalize._registry.clear()
    weakref.finalize._registered_with_atexit = False
    tempfile.tempdir = None
    gc.freeze()
    is_module = command[1] == "-P"
    sys.orig_argv, sys.argv = command, command[3 if is_module else 1 :]
    added = [os.path.abspath(p) for p in os.environ.get("PYTHONPATH", "").split(":") if p]
    sys.path[:] = [*added, *(path for path in BASE_PATH if path not in added)]
    sys.path_importer_cache.clear()
    sys.modules.pop("sitecustomize", None)
    if importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")
    if not is_module:
        sys.path.insert(0, os.path.dirname(command[1]))


BASE_PATH = list(sys.path)

if __name__ == "__main__":
    serve()

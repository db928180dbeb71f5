"""The keeper, which is the process that a back end starts on each node.

It does so little that it should not fail. It starts the agent, starts it again if it dies, counts
down the job's time, and kills what an agent leaves behind, since children can outlive a Slurm step.
"""

import argparse
import os
import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from ...protocol.clock import awake_time
from ...protocol.exchange.mailbox import tell_seconds_left
from ...runtime import children

_LONGEST_TMPDIR = 40  # vLLM makes sockets in it, and their paths hold 107 bytes
_MAX_ERRORS, _ERROR_WINDOW_SECONDS = 3, 600
_POLL_SECONDS = 0.2


def parse_arguments(arguments: list[str]) -> argparse.Namespace:
    """Parse the keeper's command line, which it passes on to the agent unchanged."""
    parser = argparse.ArgumentParser()
    parser.add_argument("run", type=Path)
    parser.add_argument("--submission", type=int, required=True)
    parser.add_argument("--launch", required=True)
    parser.add_argument("--node", type=int, default=int(os.environ.get("SLURM_NODEID", 0)))
    parser.add_argument("--extra", type=int)
    parser.add_argument("--job-end", type=lambda text: int(text) if text.isdecimal() else None)
    return parser.parse_args(arguments)


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """Create a folder on the node's disk, for mailboxes, caches and temporary files."""
    parent = None if len(tempfile.gettempdir()) <= _LONGEST_TMPDIR else "/tmp"
    return tempfile.TemporaryDirectory(prefix="slurmrl-", dir=parent, ignore_cleanup_errors=True)


def main() -> int:
    children.adopt_orphans()
    children.allow_many_files()
    children.on_parent_death(signal.SIGTERM)
    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    errors: list[float] = []
    if job_end := parse_arguments(sys.argv[1:]).job_end:
        job_end += awake_time() - time.time()  # Slurm too moves the end by each suspension
    with scratch_folder() as scratch:
        while (code := _run_agent(scratch, job_end, signals)) and not signals:
            if code > 0:  # only the agent's exceptions count, and not being killed
                now = awake_time()
                errors = [*(each for each in errors if now - each < _ERROR_WINDOW_SECONDS), now]
                if len(errors) >= _MAX_ERRORS:
                    return code
            print(f"the agent ended with status {code}; starting it again", flush=True)
            time.sleep(0.5)
    return 0


def _run_agent(scratch: str, job_end: float | None, signals: list[int]) -> int:
    """Return the agent's exit status, once it and all its descendants are gone. `signals` gets
    an entry when the keeper is told to end."""
    command = children.python_command("cluster.node.agent", scratch, *sys.argv[1:])
    agent, passed_on = children.start_child(command), 0
    while (ended := os.waitpid(-1, os.WNOHANG))[0] != agent.pid:
        if ended[0]:
            continue  # an orphan that we adopted
        if passed_on < len(signals):
            passed_on += 1
            os.kill(agent.pid, signal.SIGTERM)
        if job_end:
            with suppress(OSError):
                tell_seconds_left(Path(scratch), job_end - awake_time())
        time.sleep(_POLL_SECONDS)
    agent.returncode = os.waitstatus_to_exitcode(ended[1])
    for _ in range(5):  # again, for what was forked meanwhile
        psutil.wait_procs(children.kill_descendants(os.getpid()), timeout=5)
    return agent.returncode


if __name__ == "__main__":
    sys.exit(main())

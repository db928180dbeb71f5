"""The output of a run's jobs, ranks and workers, chosen by role and by node."""

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from ..cluster.plan.placement import make_plan
from ..cluster.state import job_state, last_submission
from ..config.errors import BadInput
from ..protocol.exchange.heartbeats import hosts, node_name
from ..protocol.files import list_names
from ..protocol.run.directory import Run
from ..tracking.log import Tail

LogRole = StrEnum("LogRole", "trainer rollout teacher reward job")


@dataclass(frozen=True)
class _LogFile:
    path: Path | None
    """It is None for a process that is planned, but has not started."""
    role: str
    node: str | None = None
    """It is None for the main job's log, which all of its nodes share."""
    host: str | None = None

    def matches(self, role: str | None, node: str | None) -> bool:
        if role not in (None, self.role):
            return False
        if node is None or node.isdecimal():
            return node is None or self.node == node_name(int(node))
        return node in (self.node, self.host, self.host and self.host.partition(".")[0])


def logs(
    run: Run, role: str | None = None, node: str | None = None, follow: bool = False
) -> Iterator[tuple[str, str]]:
    """Yield each line with the name of its log. With `follow`, go on until the run ends.

    `role` is a `LogRole`, and `node` is a node's number, name or host.
    """
    if role or node is not None:
        _check_choice(run, role, node, follow)
    tails: dict[Path, Tail] = {}
    while True:
        is_last_pass = not follow or not job_state(last_submission(run)).is_alive
        for _ in range(10):  # Slurm is asked less often than the files are read
            began = time.thread_time()
            for file in _log_files(run, with_hosts=node is not None):
                if (path := file.path) and file.matches(role, node):
                    tail, name = tails.setdefault(path, Tail(path)), path.stem
                    for line in tail.lines(is_last_pass):
                        yield name, line.replace(b"\0", b"").rstrip(b"\n").decode(errors="replace")
            if is_last_pass:
                return
            # Thousands of logs are read less often, to spare the login node and the filesystem.
            time.sleep(min(max(0.5, 10 * (time.thread_time() - began)), 10))


def _check_choice(run: Run, role: str | None, node: str | None, may_wait: bool) -> None:
    """Refuse a role and a node that match no log, nor with `may_wait` one that is yet to come."""
    files = [*_log_files(run, with_hosts=True), *(_planned_log_files(run) if may_wait else ())]
    if any(file.matches(role, node) for file in files):
        return
    choices = dict.fromkeys(
        f"\n  {_flags(file.role, file.node)}" + (f" (or {file.host})" if file.host else "")
        for file in files
    )
    advice = f"Choose from:{''.join(choices)}" if choices else "Nothing has been logged yet."
    raise BadInput(f"no log matches {_flags(role, node)}. {advice}")


def _flags(role: str | None, node: str | None) -> str:
    return " ".join(f"--{k} {v}" for k, v in (("role", role), ("node", node)) if v is not None)


def _log_files(run: Run, with_hosts: bool) -> Iterator[_LogFile]:
    """Finding the hosts costs a read of every node's heartbeat."""
    for submission in run.submissions():
        yield from (_LogFile(log, "job") for log in submission.job_logs())
        for index, extra in submission.extras().items():
            yield from (_LogFile(log, "job", node_name(index, True)) for log in extra.job_logs())
    for attempt in run.attempts():
        host_of = hosts(attempt) if with_hosts else {}
        for name in list_names(attempt.logs):
            if match := re.fullmatch(r"(\w+)-(\w+)-.*\.log", name):
                yield _LogFile(attempt.logs / name, match[1], match[2], host_of.get(match[2]))


def _planned_log_files(run: Run) -> Iterator[_LogFile]:
    submission = last_submission(run)
    yield _LogFile(None, "job")
    for index, plan in enumerate(make_plan(submission.config).nodes):
        yield from (_LogFile(None, role, node_name(index)) for role in plan.roles)
    yield from (_LogFile(None, "rollout", node_name(i, True)) for i in submission.extras())

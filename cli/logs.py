"""`logs`: the output of a run's jobs, ranks and workers."""

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ..cluster.plan.placement import make_plan
from ..cluster.state import job_state, last_submission
from ..config.errors import BadInput
from ..protocol.exchange.heartbeats import hosts, node_name
from ..protocol.files import list_names
from ..protocol.run.directory import Run
from ..tracking.log import Tail
from .options import RunDir


class Role(StrEnum):
    trainer = "trainer"
    rollout = "rollout"
    teacher = "teacher"
    job = "job"


@dataclass(frozen=True)
class Source:
    path: Path | None
    """None for a process that is planned, but has not started."""
    role: str
    node: str | None
    """None for the main job's log, which all its nodes share."""
    host: str | None = None

    def matches(self, role: str | None, node: str | None) -> bool:
        if role not in (None, self.role):
            return False
        if node is None or node.isdecimal():
            return node is None or self.node == node_name(int(node))
        return node in (self.node, self.host, self.host and self.host.partition(".")[0])


def logs(
    run_dir: RunDir,
    follow: Annotated[bool, typer.Option("-f", "--follow", help="Until the run ends.")] = False,
    role: Annotated[Role | None, typer.Option(help="`job` is Slurm and the agents.")] = None,
    node: Annotated[
        str | None, typer.Option(metavar="N|HOST", help="A number, name or host, as in `status`.")
    ] = None,
) -> None:
    """Print what the job, the ranks and the workers have logged."""
    run, tails = Run.open(run_dir), dict[Path, Tail]()
    if role or node is not None:
        _check_choice(run, role, node, follow)
    while True:
        last = not follow or not job_state(last_submission(run)).is_alive
        for _ in range(1 if last else 10):  # Slurm is asked less often than the files are read
            for source in _sources(run, with_hosts=node is not None):
                if (path := source.path) and source.matches(role, node):
                    for line in tails.setdefault(path, Tail(path)).lines():
                        print(f"[{path.stem}] {line}", flush=follow)
            if last:
                return
            time.sleep(0.5)


def _check_choice(run: Run, role: str | None, node: str | None, may_wait: bool) -> None:
    sources = [*_sources(run, with_hosts=True), *(_planned(run) if may_wait else ())]
    if any(source.matches(role, node) for source in sources):
        return
    asked = " ".join(f"--{k} {v}" for k, v in (("role", role), ("node", node)) if v is not None)
    choices = dict.fromkeys(
        f"\n  --role {s.role}"
        + f" --node {s.node}" * bool(s.node)
        + f" (or {s.host})" * bool(s.host)
        for s in sources
    )
    advice = f"Choose from:{''.join(choices)}" if choices else "Nothing has been logged yet."
    raise BadInput(f"no log matches {asked}. {advice}")


def _sources(run: Run, with_hosts: bool) -> Iterator[Source]:
    for submission in run.submissions():
        yield from (Source(log, Role.job, None) for log in submission.job_logs())
        for index, extra in submission.extras().items():
            yield from (Source(log, Role.job, node_name(index, True)) for log in extra.job_logs())
    for attempt in run.attempts():
        placed = hosts(attempt) if with_hosts else {}
        for name in list_names(attempt.logs):
            if match := re.fullmatch(r"(\w+)-(\w+)-.*\.log", name):
                yield Source(attempt.logs / name, match[1], match[2], placed.get(match[2]))


def _planned(run: Run) -> Iterator[Source]:
    submission = last_submission(run)
    yield Source(None, Role.job, None)
    for index, plan in enumerate(make_plan(submission.config).nodes):
        roles = {Role.trainer: plan.ranks, Role.rollout: plan.workers, Role.teacher: plan.teaches}
        for role, present in roles.items():
            if present:
                yield Source(None, role, node_name(index))
    yield from (Source(None, Role.rollout, node_name(i, True)) for i in submission.extras())

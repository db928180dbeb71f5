"""Bringing the copies of runs up to date. The run directory stays the record."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from ..cluster.state import Queue, job_state, last_submission
from ..config.errors import BadInput, Fatal
from ..config.secrets import hide, known_secrets
from ..protocol.files import Damaged
from ..protocol.run.directory import Run
from ..tracking.mirrors.destinations import DESTINATIONS, Destination, RunCopy, destinations_of


def push(runs: Sequence[Run], to: Sequence[str] = ()) -> Iterator[tuple[Run, str]]:
    """Bring each run's copies up to date, and yield the run with the place of each copy.

    They are those that its config asks for, unless `to` names others. If any could not be sent,
    it raises Fatal once all have been tried.
    """
    if unknown := [name for name in to if name not in DESTINATIONS]:
        raise BadInput(f"--to must be one of {', '.join(DESTINATIONS)}, not {unknown[0]!r}")
    named, configs, problems = [DESTINATIONS[name] for name in dict.fromkeys(to)], {}, []
    for run in runs:
        try:
            configs[run] = last_submission(run).config
        except (BadInput, Fatal, Damaged, OSError) as error:
            problems.append(f"cannot sync {run.root}: {error}")
    wanted = {run: named or destinations_of(config) for run, config in configs.items()}
    if lacking := [str(run.root) for run in wanted if not wanted[run]]:
        raise BadInput(
            "--push: there is no tracking.uri, tracking.wandb or tracking.tensorboard in "
            f"{', '.join(lacking)}. Add `--to wandb` or `--to tensorboard`."
        )
    for destination in named:
        _check(destination)
    for run, config in configs.items():
        for destination in wanted[run]:
            try:
                _check(destination)
                copy = destination.open(run, config, in_job=False)
                if found := sync({run: copy}):
                    problems += found
                    continue
                place = copy.close()
            except Exception as error:  # one copy's trouble must not hold up the others
                cause = hide(str(error), known_secrets(config))
                problems.append(f"cannot sync {run.root}: {cause}")
            else:
                yield run, place
    if problems:
        raise Fatal("\n".join(problems))


def _check(destination: Destination) -> None:
    if advice := destination.advice_if_missing():
        raise BadInput(advice)
    destination.check_variables(os.environ)


def sync(mirrors: Mapping[Run, RunCopy]) -> list[str]:
    """Send each run's state and new records to its mirror. Returns what went wrong."""
    jobs, problems = [], []
    for run in mirrors:
        with suppress(OSError, Damaged):  # the loop below meets it again, and reports it
            jobs.append(last_submission(run))
    queue = Queue(jobs)
    for run, mirror in mirrors.items():
        try:
            mirror.sync(job_state(last_submission(run), queue).state)
        except Exception as error:  # one run's trouble must not hide the others
            problems.append(f"cannot sync {run.root}: {hide(str(error), mirror.secrets)}")
    return problems

"""Bringing MLflow's copies of runs up to date. The run directory stays the record."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from ..cluster.state import Queue, job_state, last_submission
from ..config.errors import BadInput, Fatal
from ..config.secrets import hide
from ..protocol.files import Damaged
from ..protocol.run.directory import Run
from ..tracking.mlflow.sync import Mirror, chart_link


def push(runs: Sequence[Run]) -> Iterator[tuple[Run, str]]:
    """Send each run to its `tracking.uri`, and yield it with a link to its charts.

    If any could not be sent, it raises Fatal once all have been tried.
    """
    uris, problems = {}, []
    for run in runs:
        try:
            uris[run] = last_submission(run).config.tracking.uri or ""
        except (BadInput, Fatal, Damaged, OSError) as error:
            problems.append(f"cannot sync {run.root}: {error}")
    if lacking := [str(run.root) for run, uri in uris.items() if not uri]:
        raise BadInput(f"--push: there is no tracking.uri in {', '.join(lacking)}")
    for run, uri in uris.items():
        if found := sync({run: (mirror := Mirror(run, uri))}):
            problems += found
        else:
            yield run, f"{chart_link(uri.rstrip('/') + '/', [mirror])}"
    if problems:
        raise Fatal("\n".join(problems))


def sync(mirrors: dict[Run, Mirror]) -> list[str]:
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

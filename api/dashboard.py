"""Bringing MLflow's copies of runs up to date. The run directory stays the record."""

from collections.abc import Iterator, Sequence

from ..cluster.state import Queue, job_state, last_submission
from ..config.errors import BadInput, Fatal
from ..config.secrets import hide
from ..protocol.run.directory import Run
from ..tracking.mlflow.sync import Mirror, chart_link


def push(runs: Sequence[Run]) -> Iterator[tuple[Run, str]]:
    """Send each run to its `tracking.uri`, and yield it with a link to its charts.

    If any could not be sent, it raises Fatal once all have been tried.
    """
    uris = {run: last_submission(run).config.tracking.uri or "" for run in runs}
    if lacking := [str(run.root) for run, uri in uris.items() if not uri]:
        raise BadInput(f"--push: there is no tracking.uri in {', '.join(lacking)}")
    problems = []
    for run, uri in uris.items():
        if found := sync({run: (mirror := Mirror(run, uri))}):
            problems += found
        else:
            yield run, f"{chart_link(uri.rstrip('/') + '/', [mirror])}"
    if problems:
        raise Fatal("\n".join(problems))


def sync(mirrors: dict[Run, Mirror]) -> list[str]:
    """Send each run's state and new records to its mirror. Returns what went wrong."""
    queue, problems = Queue(last for run in mirrors for last in run.submissions()[-1:]), []
    for run, mirror in mirrors.items():
        try:
            mirror.sync(job_state(last_submission(run), queue).state)
        except Exception as error:  # one run's trouble must not hide the others
            problems.append(f"cannot sync {run.root}: {hide(str(error), mirror.secrets)}")
    return problems

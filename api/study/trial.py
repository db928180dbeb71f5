"""Trying a few prompts or episodes in this process, as a run's worker would play them."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import psutil

from ...config.errors import BadInput
from ...config.schema import Config, Eval
from ...data.store import Rows, Summary
from ...rollout.foreground.main_thread import MainThread
from ...rollout.foreground.producer import Foreground
from ...rollout.foreground.served import ModelUrl
from ...rollout.foreground.text import TurnWatcher
from ..kinds import login_kind
from ..kinds.trying import KindTrial, TrialRequest
from ..login_node import log, warn

__all__ = ["ModelUrl", "TrialWatcher", "try_config"]
Record = dict[str, Any]


class TrialWatcher(TurnWatcher, Protocol):
    """Is told of each row as well as of each turn. It is called from another thread."""

    def begins(self, data_set: str, row: int, answer: Any) -> None: ...

    def scored(self, result: Record) -> None:
        """The row's entry in the list that `try_config` returns."""


def try_config(
    config: Config,
    watcher: TrialWatcher,
    prompts: int = 3,
    samples: int = 2,
    url: ModelUrl | None = None,
    output: Path | None = None,
) -> list[Record]:
    """Sample and score the first `prompts` rows of each training set.

    Only images and videos are left behind, in the folder `output` or else `try-samples`.
    Returns for each row its `data_set`, `row`, `samples`, the `errors` of rewards and environments,
    and `warnings`. The user's code runs on the calling thread, which should be the main one and
    have no running event loop.
    """
    config = _for_trial(config, prompts, samples)
    with tempfile.TemporaryDirectory() as folder, _leaving_no_process():
        request, rows = TrialRequest(watcher, prompts, url, output), Path(folder, "rows")
        rows.mkdir()
        trial, main = login_kind(config).trial(config, request, rows), MainThread()
        warn(Summary.read(rows).warnings)

        def work() -> list[Record]:
            with ExitStack() as cleanup:
                trial.start(foreground := Foreground(main, cleanup))
                return [*_try_rows(trial, Rows(rows, "train"), watcher, foreground.overdue)]

        return main.serve(work)


def _for_trial(config: Config, prompts: int, samples: int) -> Config:
    """Return the config without what only evaluation and the trainer need, or refuse it."""
    if config.algorithm.is_offline:
        raise BadInput(
            f"{config.algorithm.name} samples nothing, so there is nothing to try. "
            "`dispatch_job check` shows a row as it would be learnt."
        )
    if prompts < 1 or samples < 1:
        raise BadInput("--prompts and --samples must be at least 1")
    if config.cluster.container.image:
        log.warning("try runs in this Python, and not in cluster.container.image")
    values: dict[str, Any] = {
        "data.eval": [],
        "data.eval_fraction": 0.0,
        "eval": Eval(),
        "rollout.group_size": samples,
        "rollout.router_replay": False,
        "algorithm.score_centering": 0,
    }
    config = config.with_values(values)
    return config.with_values({f"{key}.concurrency": 1 for key in config.environments})


def _try_rows(
    trial: KindTrial, rows: Rows, watcher: TrialWatcher, overdue: list[str]
) -> Iterator[Record]:
    told: set[str] = set()
    for index in range(len(rows)):
        watcher.begins((row := rows[index]).data_set, row.number, row.answer)
        tried = trial.play(index, row)
        doubts = [*(f"{what}. A run would have ended it." for what in overdue), *tried.doubts]
        result = {"data_set": row.data_set, "row": row.number, "samples": tried.samples}
        result["errors"] = [*tried.failures.errors.values()]
        result["warnings"] = [doubt for doubt in dict.fromkeys(doubts) if doubt not in told]
        told.update(doubts)
        watcher.scored(result)
        yield result


@contextmanager
def _leaving_no_process() -> Iterator[None]:
    """In a run, whatever the user's code has started ends with the process that it ran in."""
    descendants = partial(psutil.Process().children, recursive=True)
    before = set(descendants())
    try:
        yield
    finally:
        for process in set(descendants()) - before:
            with suppress(psutil.Error):
                process.kill()

"""The login node's side of the Kind seam: checking a model, and preparing the rows for it."""

import os
from collections.abc import Callable, Iterator
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from ...cluster.stages import check_can_wait
from ...config.errors import BadInput
from ...config.schema import Config
from ...data.preparation.earlier import EarlierData
from ...models.files import weight_files
from ...protocol.run.directory import Facts, Run
from ...protocol.run.stages import ParentWeights
from ...rewards.batch import Batch

if TYPE_CHECKING:  # they are slow to import, and most commands need neither
    from .saved import SavedFile
    from .trying import KindTrial, TrialRequest


class Prepared(NamedTuple):
    """The model and the data of a job, ready to be frozen."""

    rows: Path
    """A temporary folder with the tokenized rows."""
    config: Config
    """It has the lengths that follow from the model."""
    model: Path
    facts: Facts
    first_prompt: str = ""
    adapter: Path | None = None
    """The one that a new run begins with."""
    episodes: tuple[dict[str, Any], ...] = ()
    """How the rehearsal went on each data set."""
    warnings: tuple[str, ...] = ()
    """The rehearsal's."""
    original: Path | None = None
    """The folder from which `model` was made, if that is a temporary one with other small files."""


class Trial(IntEnum):
    """How far the environments are tried. Each level includes those before it."""

    NONE = 0
    ROWS = 1
    """Each row is shown to its environment's `check_row`."""
    EPISODES = 2
    """Episodes are rehearsed."""


class LoginKind(Protocol):
    """`cluster/needs` has the rest of this side, since a job's nodes plan too."""

    def check_model(self, config: Config) -> Config:
        """Refuse a model whose files are not there, and fetch nothing. Returns the config with
        the folder that stands for the model in `check_first_rows`."""

    def check_first_rows(self, config: Config) -> None:
        """Check the first rows of each local data set, without the user's code."""

    def prepare(
        self, config: Config, rows: Path, run: Run | None, trial: int, earlier: EarlierData | None
    ) -> Prepared:
        """Fill the folder `rows`, beside which is room for what lasts as long. It runs in the
        child of `prepare_in_child`, as that describes."""

    def check_kept_rows(self, config: Config, run: Run) -> list[str]:
        """For a later job that changes the kind's own section and keeps the run's rows: refuse
        what the model or those rows do not allow. Returns warnings."""

    def sampling_report(self, config: Config, facts: Facts) -> dict[str, Any]:
        """The fields of `check --json` that say how the workers will sample. Others are null."""

    def without_method(self, config: Config) -> Config:
        """The config for a job that only evaluates, under the kind's plainest online method."""

    def evaluation_settings(self, config: Config) -> dict[str, Any]:
        """The fields of an evaluation's `Order` that say how it samples."""

    def trial(self, config: Config, request: "TrialRequest", rows: Path) -> "KindTrial":
        """Prepare `try`, with its rows in the folder `rows`."""

    def saved_samples(
        self, config: Config, file: "SavedFile", hide_torch: bool
    ) -> tuple[Config, Iterator[Batch]]:
        """Read a file for `score`. The config that comes back has what follows from the model."""


def check_folder_or_parent(config: Config, check: Callable[[Path], object]) -> None:
    """Apply a kind's check of the settings to `model.path`, unless that is a name on the hub."""
    path = config.model.path
    if parent := ParentWeights.named_by(path):
        if not parent.are_saved():
            check_can_wait(config, parent)
        check(parent.run.model)
    elif os.path.isabs(path):
        if not os.path.isdir(path):
            raise BadInput(f"model.path: there is no folder {path}")
        check(Path(path))
        weight_files(Path(path))

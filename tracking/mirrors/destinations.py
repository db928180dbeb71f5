"""The table of the tools that can get a copy of a run. Importing it imports none of them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Protocol

from ...config.errors import BadInput
from ...config.schema import Config
from ...protocol.run.directory import Run

SYNC_SECONDS = 10.0


class RunCopy(Protocol):
    """One run's copy in one tool. The process may be killed during any call."""

    secrets: list[str]
    """To be hidden in the text of its errors."""

    def sync(self, state: str) -> None:
        """Add what the copy lacks. After an error, the next call is the retry."""

    def hangs(self) -> bool:
        """Whether it is known that waiting for a last sync would be in vain."""

    def close(self) -> str:
        """Finish writing, and return where the user finds the copy."""


@dataclass(frozen=True)
class Destination:
    name: str
    """Also the name of its package, and of the extra that installs it if it is optional."""
    title: str
    key: str
    """The key of `tracking` that has a job keep the copy up to date."""
    module: str
    """It has `open_copy(run, config, in_job)`."""
    check_variables: Callable[[Mapping[str, str]], object] = lambda variables: None
    """Raises BadInput if the copy cannot be made with these environment variables."""

    def advice_if_missing(self) -> str | None:
        if find_spec(self.name):
            return None
        return (
            f"{self.title} needs the package {self.name}, which is not installed. "
            f"Run `pip install '.[{self.name}]'` in slurmrl's folder."
        )

    def open(self, run: Run, config: Config, in_job: bool) -> RunCopy:
        return import_module(self.module, __package__).open_copy(run, config, in_job)


def wandb_mode(variables: Mapping[str, str]) -> str:
    """`online` or `offline`. With no key here, wandb would prompt for one and write it down."""
    mode = variables.get("WANDB_MODE") or "online"
    if mode not in ("online", "offline"):
        raise BadInput(f"W&B needs WANDB_MODE to be online or offline, not {mode!r}")
    if mode == "online" and not variables.get("WANDB_API_KEY"):
        raise BadInput(
            "W&B needs its key: export WANDB_API_KEY in your shell. "
            "To only write W&B's files into the run directory, set WANDB_MODE=offline."
        )
    return mode


DESTINATIONS = {
    each.name: each
    for each in (
        Destination("mlflow", "MLflow", "uri", "..mlflow.sync"),
        Destination("tensorboard", "TensorBoard", "tensorboard", ".event_files"),
        Destination("wandb", "W&B", "wandb", ".wandb_copy", wandb_mode),
    )
}


def destinations_of(config: Config) -> list[Destination]:
    """Those that the config asks for."""
    return [each for each in DESTINATIONS.values() if getattr(config.tracking, each.key)]

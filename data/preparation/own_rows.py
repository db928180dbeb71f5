"""Data sets as their environments have them: rows that one brings, and rows that it checks."""

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any, Protocol

from ...config.schema import Config
from ..sets import DataSet, data_sets
from ..store import Row


class EnvironmentHooks(Protocol):
    """The caller's way to ask environments about rows, since this folder cannot import them."""

    def rows(self, set_key: str) -> Iterator[dict[str, Any]]:
        """Yield the rows of a data set that has no path."""

    def check(self, row: Row) -> None:
        """Raise BadInput if the row's environment cannot play it."""


class _EnvironmentsSet(DataSet):
    """A data set whose rows come from its environment, and not from files."""

    stored: Iterator[dict[str, Any]]

    def stored_rows(self) -> Iterator[tuple[str, dict[str, Any]]]:
        return ((f"{self.name}, row {n}", columns) for n, columns in enumerate(self.stored, 1))


def sets_by_key(
    config: Config, accepts_images: bool, hooks: EnvironmentHooks | None = None
) -> dict[str, DataSet]:
    """The config's data sets by `Row.set_key`. Without `hooks`, one that has no path is left as it
    is, and cannot be read."""
    data, inherited = config.data, {}
    for key in data.sources:
        prompts = (source.system_prompt for source in data.lineage(key).values())
        inherited[key] = replace(data.sources[key], system_prompt=next(filter(None, prompts), None))
    data = replace(data, eval=[*inherited.values()][len(data.train) :])
    sets = dict(
        zip(data.sources, data_sets(data, config.algorithm.name, accepts_images), strict=True)
    )
    for key, data_set in sets.items():
        if hooks and not data_set.source.path:
            given = {
                field.name: getattr(data_set, field.name) for field in fields(DataSet) if field.init
            }
            sets[key] = brought = _EnvironmentsSet(**given)
            # What the top level says of columns is meant for the user's own files.
            brought.prompt_key, brought.answer_key = "prompt", "answer"
            brought.template, brought.transform = (
                brought.source.prompt_template,
                brought.source.transform,
            )
            brought.stored = hooks.rows(key)
    return sets

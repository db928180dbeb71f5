"""Starting those runs of a sweep that do not exist yet, so that a sweep can be run again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from ...cluster.backends.base import JobStatus
from ...cluster.state import job_state, last_submission, newest_jobs
from ...config.errors import BadInput
from ...config.load import earlier_run_dirs
from ...config.schema import Config
from ...protocol.provenance import submitted
from ...protocol.run.directory import Run
from ...protocol.run.file_facts import hash_file, hash_sample
from ...protocol.run.parts import code_of, model_of
from ...protocol.run.stages import ParentWeights
from ...protocol.run.submission import Submission
from ...tracking.comparison.settings import EARLIER, config_settings, settings_of
from .. import new_run
from ..login_node.jobs import count_steps
from .provenance import files_of_set, sha256_of

_DIFFERENCES_SHOWN = 5


@dataclass(frozen=True)
class SweepRun:
    """One combination of a sweep, with its newest submission."""

    run: Run
    submission: Submission
    earlier: JobStatus | None = None
    """How the run stood, if it was there already. It has then been left as it is."""


def submit_sweep(configs: Sequence[Config], config_file: Path | None = None) -> Iterator[SweepRun]:
    """Yield the runs that exist, and then submit and yield each of the others.

    Nothing starts unless every config passes the quick checks, and every run that exists has its
    config's settings, model, code and data. Let a local run end before you take the next.
    """
    check = _SameRun()
    existing, new = _divide(configs, check)
    for config in new:
        new_run.dry_run(config)
    for run, submission, status in newest_jobs(existing):
        yield SweepRun(run, submission, status)
    for config in new:
        if found := check.find(config):  # another command has got to it meanwhile
            yield SweepRun(found, last := last_submission(found), job_state(last))
        else:
            yield SweepRun(*new_run.submit(config, config_file))


def dry_run_sweep(configs: Sequence[Config]) -> list[str]:
    """Return the batch script of each run that `submit_sweep` would start."""
    return [new_run.dry_run(config) for config in _divide(configs, _SameRun())[1]]


class _SameRun:
    """Tells whether a config's folder holds the run that the config describes."""

    def __init__(self) -> None:
        # A sweep's runs share their files, which may be large.
        self._hash, self._sample = cache(hash_file), cache(hash_sample)
        self._sha256 = cache(sha256_of)

    def find(self, config: Config) -> Run | None:
        """Return the run, or None if there is none. Raises BadInput for one that differs."""
        folder = Path(config.run_dir or "")
        if not (folder.is_dir() and Run(folder).exists()):
            return None
        last = last_submission(run := Run.open(folder))
        changed = (
            *self._changed_model(run),
            *self._changed_code(run, last),
            *self._changed_data(last),
        )
        if found := [*_changed_settings(config, run, last), *dict.fromkeys(changed)]:
            more = len(found) - _DIFFERENCES_SHOWN
            shown = [*found[:_DIFFERENCES_SHOWN], *([f"and {more} more"] if more > 0 else [])]
            raise BadInput(
                f"{folder} holds another run than this sweep asks for:\n  "
                + "\n  ".join(shown)
                + "\nChoose another run_dir, leave its values out of --sweep, or delete it."
            )
        return run

    def _changed_model(self, run: Run) -> Iterator[str]:
        """A warm start may have been trained again, under the same path."""
        parent = ParentWeights.named_by(run.facts.model_source)
        if parent and parent.run.id not in (each.id for each in run.parents()):
            yield f"it began from an earlier run at {parent.run.root}"
        for facts in model_of(run).listing.values():
            source = Path(facts.source or "")
            if facts.sample and source.is_file() and self._sample(source) != facts.sample:
                yield f"the weights in {source.parent} have changed since"

    def _changed_code(self, run: Run, last: Submission) -> Iterator[str]:
        for part in code_of(run, last):
            for copy, facts in part.listing.items():
                source = Path(facts.source or "")
                if copy.suffix == ".py" and source.is_file() and self._hash(source) != facts.hash:
                    yield f"{source} has changed since"

    def _changed_data(self, last: Submission) -> Iterator[str]:
        """Files that are gone say nothing against a run, which has its own copy of the rows."""
        for key, recorded in zip(
            last.config.data.sources, submitted(last).get("data", ()), strict=False
        ):
            for field, paths in files_of_set(last.config, key).items():
                if recorded[field] and self._sha256(paths) not in (None, recorded[field]):
                    yield f"{paths[0] if len(paths) == 1 else recorded['path']} has changed since"


def _divide(configs: Sequence[Config], check: _SameRun) -> tuple[list[Run], list[Config]]:
    """Return the runs that exist, and the configs that have none.

    A default folder is named after the time. The newest one of an earlier command then takes its
    place, if it holds some of these runs, and none that differs.
    """
    for folder in earlier_run_dirs(Path(configs[0].run_dir or "").parent):
        moved = [replace(c, run_dir=str(folder / Path(c.run_dir or "").name)) for c in configs]
        try:
            found = [*map(check.find, moved)]
        except BadInput:
            continue
        if any(found):
            configs = moved
            break
    else:
        found = [*map(check.find, configs)]
    new = [config for config, run in zip(configs, found, strict=True) if not run]
    return [*filter(None, found)], new


def _changed_settings(config: Config, run: Run, last: Submission) -> Iterator[str]:
    """Describe each setting in which the run differs, once submission has filled in the rest."""
    saved = last.config
    if config.model.path == saved.lora.path:  # an adapter, which has named its model
        config = config.with_values({"model.path": saved.model.path, "lora.path": saved.lora.path})
    asked = _identifying(count_steps(config, run.facts))
    has = _identifying(saved)
    for key in {**has, **asked}:
        is_left_open = key in config.derived or asked.get(key) in (None, [])
        if asked.get(key) != has.get(key) and not (is_left_open and key in saved.derived):
            yield f"it has {key}={has.get(key)}, not {asked.get(key)}"
    for name, values in settings_of(run, last).items():
        if name.endswith(EARLIER):
            yield f"before a resume, it trained with {name.removesuffix(EARLIER)}={values[0]}"


def _identifying(config: Config) -> dict[str, Any]:
    """Unlike `compare`, a sweep also tells runs apart by their seeds and their evaluations."""
    evaluation = {f"eval.{name}": value for name, value in vars(config.eval).items()}
    return config_settings(config) | evaluation | {"seed": config.seed}

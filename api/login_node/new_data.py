"""Giving a run other data than it has had, for a resume or a fork.

Prepared rows never change, since logs and running evaluations refer to them. The new ones go into a
folder of their own, which the next submission names.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from ...config.schema import Config
from ...config.schema.robot import DATA_SET_INFO
from ...data.preparation.earlier import EarlierData, FrozenSet, frozen_sets, recipes
from ...data.preparation.own_rows import sets_by_key
from ...data.store import Summary
from ...protocol import files
from ...protocol.run.access import as_private_as, find_barriers
from ...protocol.run.directory import Run
from ...protocol.run.inventory import Inventory
from ...protocol.run.parts import data_of
from ...protocol.run.stages import require_weights
from ...protocol.run.submission import Submission
from . import trials, warn
from .preparation import Prepared, Trial, prepare_in_child
from .sources import data_sources, freeze_rows, keep_private

_FACTS = ("rows", "longest_prompt", "longest_prompts", "episode_steps")


def change_data(
    run: Run,
    config: Config,
    undo: ExitStack,
    copies: dict[str, str],
    refresh: bool = False,
) -> tuple[Run, Config]:
    """Prepare and record the config's data sets, unless they are those that the run has.

    Returns the run and the config that the next submission must be published with. Until then
    nothing refers to the new rows, and `undo` removes them. A set that the run has had is copied
    and not read again, unless `refresh`. `copies` are those of the user's files that stay frozen.
    """
    earlier = EarlierData.for_config(config, _sets_so_far(run), refresh)
    warn(_edited_sources(earlier))
    folder = run.data
    present = [(s.key, s.report["name"], s) for s in earlier.sets if s.folder == folder]
    sets = sets_by_key(config, accepts_images=False)
    if present == [(key, each.name, earlier.kept.get(key)) for key, each in sets.items()]:
        return run, config
    unread = {key for key, each in sets.items() if each.split == "train"} - earlier.kept.keys()
    if unread and config.data.eval_fraction:  # or rows that were held out might be trained on
        for submission in run.data_submissions().values():
            data_of(run.as_of(submission)).require()

    require_weights(run)
    runnable = run.with_copies(config, copies)
    not_loaded = trials.load_functions(runnable)
    trial = Trial.NONE if not_loaded else Trial.ROWS
    with prepare_in_child(runnable, run, trial, earlier) as prepared:
        warn(Summary.read(prepared.rows).warnings)
        warn(not_loaded or trials.try_rewards(runnable, prepared.rows))
        sources = list(data_sources(_only_read(config, earlier), prepared.rows, run))
        keep_private(run.root, sources)
        if config.tracking.send_samples is None and find_barriers(run.root, sources):
            config = config.with_values({"tracking.send_samples": False})
        with as_private_as(run.root):
            data = Inventory(run.root, run.new_data_folder())
            for path in (data.folder, data.path):
                undo.callback(files.remove, path)
            data.record(freeze_rows(prepared.rows, data.folder, run))
    facts = {name: getattr(prepared.facts, name) for name in _FACTS}
    return run.with_data(data.folder.name, facts), config


@contextmanager
def prepare_again(run: Run, submission: Submission, refresh: bool) -> Iterator[Prepared]:
    """Prepare a submission's rows as `change_data` did, from those that came before."""
    config = run.with_frozen_code(submission)
    earlier = EarlierData.for_config(config, _sets_so_far(run, submission.number), refresh)
    with prepare_in_child(config, run, Trial.NONE, earlier) as prepared:
        yield prepared


def _sets_so_far(run: Run, before: float = float("inf")) -> list[FrozenSet]:
    """Those of all submissions below the number `before`, the newest first, if they are whole."""
    found: list[FrozenSet] = []
    for submission in reversed(run.data_submissions().values()):
        data = data_of(run.as_of(submission))
        if submission.number < before and not data.find_damage():
            found += frozen_sets(submission.config, data.folder)
    return found


def _only_read(config: Config, earlier: EarlierData) -> Config:
    """The config with only the data sets that are read from their sources."""
    read = {key: recipe for key, recipe in recipes(config).items() if key not in earlier.kept}
    train, eval = ([r for key, r in read.items() if split in key] for split in ("train", "eval"))
    return replace(config, data=replace(config.data, train=train, eval=eval, transform=None))


def _edited_sources(earlier: EarlierData) -> list[str]:
    """A user who has mended a file, and resumes, would otherwise believe that it is in use."""
    return [
        f"{each.recipe.path} was written to after the run froze it. The run keeps the rows that it "
        "has, unless you resume with --refresh-data."
        for each in earlier.kept.values()
        for path in (each.recipe.path, f"{each.recipe.path}/{DATA_SET_INFO}")
        if each.recipe.path
        and os.path.isfile(path)
        and os.path.getmtime(path) > os.path.getmtime(each.folder / "rows.jsonl")
    ]

"""The policy that a new robot run freezes: `model.path`, with all that its jobs need of it."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ...config.errors import BadInput
from ...config.schema import Config
from ...data.preparation.robots import DemonstrationSet, robot_sets
from ...data.robots.writing import statistics_of
from ...models.files import locate_model
from ...models.hub import fetch_policy
from ...models.robots import PolicyFolder
from ...models.robots.completing import completed, refitted
from ...models.robots.processors import ACTION


def locate_policy(path: str, check: Callable[[Path], object]) -> Path:
    return locate_model(path) if os.path.isabs(path) else fetch_policy(path, check)


def policy_to_freeze(config: Config, given: PolicyFolder, target: Path) -> PolicyFolder:
    """A base model, which has no statistics, takes those of the data from which it learns."""
    given.check_trained(config)
    if given.lacks_statistics and not config.algorithm.is_offline:
        raise BadInput(
            f"model.path has no statistics for {' and '.join(given.lacks_statistics)}, so its "
            "actions would have no units. It is a base model: train it with algorithm.name=sft "
            "first, which takes them from the data set."
        )
    policy = completed(given, config, target)
    return _fitted_to_data(config, policy) if policy.lacks_statistics else policy


def _fitted_to_data(config: Config, policy: PolicyFolder) -> PolicyFolder:
    """The first training set gives the shapes. One that has others is refused as it is stored."""
    sets = robot_sets(config, DemonstrationSet).values()
    sources = [each.open() for each in sets if each.split == "train"]
    shapes = sources[0].shapes
    keys = [key for key in shapes if policy.renames.get(key, key) in (*policy.states, ACTION)]
    alike = [each for each in sources if all(each.shapes.get(key) == shapes[key] for key in keys)]
    tables = [source.columns(keys) for source in alike]
    statistics = {key: statistics_of(np.concatenate([t[key] for t in tables])) for key in keys}
    try:
        return refitted(policy, shapes, statistics)
    except BadInput as error:
        raise BadInput(f"model.path cannot be fitted to {sources[0].folder}: {error}") from None

"""Making a policy's folder all that a run needs: for nodes without the hub, and for a new robot."""

import json
from pathlib import Path
from typing import Any

from ...config.errors import BadInput
from ...config.schema import Config
from ...protocol import files
from ..files import PREPROCESSOR, small_files, weight_files
from ..tensors.headers import read_settings
from . import read_policy
from .folder import CONFIG, PolicyFolder, Shapes, as_features
from .processors import ACTION, POSTPROCESSOR, RENAME, Statistics, write_processors


def completed(policy: PolicyFolder, config: Config, target: Path) -> PolicyFolder:
    """A copy in `target`, with links to the weights. It has what the policy names on the hub, and
    the settings with which the config acts, so that an export and a later stage act so too."""
    copies = {path.relative_to(policy.path): path for path in small_files(policy.path)}
    for name, path in (copies | policy.borrowed_files()).items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        files.copy(path, target / name)
    for path in weight_files(policy.path):
        (target / path.name).symlink_to(path)
    _change_settings(target, policy.changed_settings(config))
    return read_policy(target)


def refitted(policy: PolicyFolder, shapes: Shapes, statistics: Statistics) -> PolicyFolder:
    """Changes a policy's folder in place, to the cameras, sizes and statistics of a data set.

    Only the order of the cameras matters to a network, and not their names.
    """
    if policy.relative_dimensions:
        raise BadInput("its actions are relative, and a data set's statistics are not")
    renames = policy.renames
    offered = {renames.get(key, key): shape for key, shape in shapes.items()}
    cameras = [key for key, shape in offered.items() if len(shape) == 3]
    if set(cameras) <= policy.cameras.keys():
        cameras = [key for key in policy.cameras if key in cameras]
    if missing := [key for key in (*policy.states, ACTION) if key not in offered]:
        raise BadInput(f"the data set has no {missing[0]}")
    features = as_features({key: offered[key] for key in (*cameras, *policy.states, ACTION)})
    settings = _change_settings(policy.path, features)
    names = PREPROCESSOR, POSTPROCESSOR
    steps = {name: read_settings(policy.path / name)["steps"] for name in names}
    for step in (step for step in steps[PREPROCESSOR] if step.get("registry_name") == RENAME):
        step["config"] = {"rename_map": {key: renames[key] for key in renames if key in shapes}}
    renamed = {renames.get(key, key): each for key, each in statistics.items()}
    write_processors(policy.path, steps, settings, renamed)
    return read_policy(policy.path)


def _change_settings(folder: Path, changes: dict[str, Any]) -> dict[str, Any]:
    settings = read_settings(folder / CONFIG) | changes
    if changes:
        (folder / CONFIG).write_text(json.dumps(settings, indent=2))
    return settings

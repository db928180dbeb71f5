"""Writing a new small flow policy, with random weights, for SFT to begin from."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save

from ...config.errors import BadInput, suggest
from ...config.schema import Config
from . import read_policy
from .folder import CONFIG, Shapes, as_features
from .processors import Statistics, plain_steps, write_processors
from .types.small_flow import SmallFlowFolder

_LEAST_STD = 0.01


def write_small_flow(
    folder: Path, shapes: Shapes, statistics: Statistics, seed: int = 0, **settings: Any
) -> None:
    """`shapes` has that of `action`, and of all that it is to see: [size] or [height, width, 3].

    `statistics` has the `mean` and the `std` of each vector, and `settings` go into config.json.
    """
    usual = SmallFlowFolder.defaults
    for key in sorted(settings.keys() - usual.keys()):
        raise BadInput(f"a small flow policy has no setting {key!r}. {suggest(key, usual)}")
    executed = {"n_action_steps": settings.get("chunk_size", usual["n_action_steps"])}
    settings = {"type": "small_flow"} | usual | executed | settings | as_features(shapes)
    # What hardly varies in a few demonstrations would be huge in any other episode.
    floored = {
        key: {"mean": own["mean"], "std": np.maximum(own["std"], _LEAST_STD)}
        for key, own in statistics.items()
        if len(shapes.get(key, ())) == 1
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CONFIG).write_text(json.dumps(settings, indent=2))
    write_processors(folder, plain_steps(), settings, floored)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        weights = read_policy(folder).build(Config()).state_dict()
    (folder / "model.safetensors").write_bytes(save(weights))  # `save_file` would make it private

"""One config for each combination of `--sweep key=a,b`."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

from .errors import BadInput
from .limits import SWEEP_RUNS
from .load import flatten, load_config
from .schema import Config


def load_sweep(
    path: Path, overrides: Sequence[str], profiles: Sequence[Path], sweeps: Sequence[str]
) -> list[Config]:
    """Load a config for each combination, named after it. Without `sweeps` there is just one."""
    axes = dict(map(_axis, sweeps))
    if len(axes) < len(sweeps):
        raise BadInput("--sweep names a key twice. Give all its values at once: key=a,b")
    if math.prod(map(len, axes.values())) > SWEEP_RUNS:
        raise BadInput(f"--sweep gives more than {SWEEP_RUNS:,} runs, the most for one command")
    points = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    configs = [
        load_config(path, [*overrides, *map("=".join, point.items())], profiles) for point in points
    ]
    if not sweeps:
        return configs
    if len({str(flatten(config)) for config in configs}) < len(configs):
        raise BadInput("--sweep has two values that mean the same")
    labels = [_label(point) for point in points]
    if len(set(labels)) < len(labels):
        labels = [f"{number}-{label}" for number, label in enumerate(labels, 1)]
    have_own_folders = len({config.run_dir for config in configs}) == len(configs)
    named = []
    for config, label in zip(configs, labels, strict=True):
        run_dir = config.run_dir if have_own_folders else f"{config.run_dir}/{label}"
        tracking = replace(config.tracking, experiment=config.tracking.experiment or config.name)
        name = f"{config.name}-{label}"
        named.append(replace(config, name=name, run_dir=run_dir, tracking=tracking))
    return named


def _axis(text: str) -> tuple[str, list[str]]:
    """Split `key=a,b` into the key and its values. Commas in brackets or quotes do not split."""
    key, _, listed = text.partition("=")
    pieces, depth = [list[str]()], 0
    for part in re.findall(r"""'[^']*'|"[^"]*"|.""", listed, re.DOTALL):
        depth += {"[": 1, "{": 1, "]": -1, "}": -1}.get(part, 0)
        if part == "," and not depth:
            pieces.append([])
        else:
            pieces[-1].append(part)
    if not all(values := ["".join(value).strip() for value in pieces]):
        raise BadInput(f"--sweep takes key=a,b with no empty value, not {text!r}")
    return key, values


def _label(point: dict[str, str]) -> str:
    parts = (f"{key.rpartition('.')[2]}-{value[-40:]}" for key, value in point.items())
    return "_".join(re.sub(r"[^\w.]+", "-", part).strip("-") for part in parts)

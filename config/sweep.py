"""One config for each combination of `--sweep key=a,b`."""

import hashlib
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

from .errors import BadInput
from .limits import SWEEP_RUNS
from .load import flatten, load_config
from .schema import Config
from .text import read_lines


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
    # A combination keeps its folder when the sweep is run again with more values.
    uses = Counter(map(_label, points))
    labels = [_label(p) if uses[_label(p)] == 1 else f"{_label(p)}-{_digest(p)}" for p in points]
    have_own_folders = len({config.run_dir for config in configs}) == len(configs)
    if len(configs) == 1:  # it must get the folder that it would have among others
        written = "\n".join([*read_lines(path), *overrides])
        swept = "|".join(map(re.escape, axes))
        have_own_folders = "run_dir" in axes or bool(
            re.search(rf"run_dir.*\${{({swept})}}", written)
        )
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


def _digest(point: dict[str, str]) -> str:
    return hashlib.sha256(ascii(point).encode()).hexdigest()[:8]

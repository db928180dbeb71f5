"""The table of simulators. Login nodes import it, so it imports a simulator only to load it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from .base import Simulator, Unplayable


class SimulatorRow(NamedTuple):
    """Where our class for a simulator is, what that imports, and what pip calls that."""

    module: str
    name: str
    package: str
    requirement: str
    size: int = 1
    """For the plan, how many times a plain MuJoCo scene's memory one of them takes."""


SIMULATORS = {
    "gymnasium": SimulatorRow(".gymnasium_env", "GymnasiumSimulator", "gymnasium", "gymnasium"),
    "libero": SimulatorRow(".libero_env", "LiberoSimulator", "libero", "hf-libero", 3),
    "maniskill": SimulatorRow(
        ".maniskill_env", "ManiSkillSimulator", "mani_skill", "mani-skill", 3
    ),
    "metaworld": SimulatorRow(".meta_world", "MetaWorldSimulator", "metaworld", "metaworld"),
}


def load_simulator(name: str) -> Callable[..., Simulator]:
    """Imports what makes a `Simulator` from a task and arguments. `name` is in the table, or is
    the `file.py:function` or `module:function` that makes a Gymnasium environment from those."""
    source, _, function = name.rpartition(":")
    if not source and name not in SIMULATORS:
        raise Unplayable(f"{name!r} is not file.py:function, nor one of: {', '.join(SIMULATORS)}")
    row = SIMULATORS["gymnasium" if source else name]
    if not find_spec(row.package):
        raise Unplayable(
            f"{sys.executable} has no package {row.package}. Run `pip install {row.requirement}`, "
            "or name a Python that has it in robot.simulator_python."
        )
    simulator = getattr(import_module(row.module, __package__), row.name)
    if not source:
        return simulator
    if source.endswith(".py"):
        sys.path.insert(0, str(Path(source).parent))
        source = Path(source).stem
    if not callable(make := getattr(import_module(source), function, None)):
        raise Unplayable(f"{source} has no function {function!r}")
    return partial(simulator, factory=make)

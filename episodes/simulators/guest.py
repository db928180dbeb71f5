"""What a guest loads. It lends a Python without slurmrl this folder, as a package."""

import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

_PACKAGE = "slurmrl_simulators"


def load(**scene: Any) -> Any:
    package = sys.modules[_PACKAGE] = ModuleType(_PACKAGE)
    package.__path__ = [str(Path(__file__).parent)]
    return import_module(f"{_PACKAGE}.server").SimulationServer(**scene)

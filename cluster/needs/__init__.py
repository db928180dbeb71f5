"""What a job needs of memory and disk, which each kind of policy works out in its own way."""

from importlib import import_module
from pathlib import Path

from ...config.schema import Config
from ...protocol.run.directory import Facts
from ..plan.placement import Plan
from .base import JobNeeds

_KINDS = {"text": "TextNeeds", "diffusion": "DiffusionNeeds", "robot": "RobotNeeds"}
"""Each class is in the module of its kind's name, and a run imports only its own."""


def job_needs(config: Config, facts: Facts, placement: Plan, model: Path) -> JobNeeds:
    """Reads the model's shapes. Raises BadInput if it cannot run as the config asks."""
    module = import_module(f".{config.model.kind}", __name__)
    return getattr(module, _KINDS[config.model.kind])(config, facts, placement, model)

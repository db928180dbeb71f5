"""What a job needs of memory and disk, which each kind of policy works out in its own way."""

from pathlib import Path

from ...config.schema import Config
from ...protocol.run.directory import Facts
from ..plan.placement import Plan
from .base import JobNeeds
from .diffusion import DiffusionNeeds
from .text import TextNeeds

_KINDS: dict[str, type[JobNeeds]] = {"text": TextNeeds, "diffusion": DiffusionNeeds}


def job_needs(config: Config, facts: Facts, placement: Plan, model: Path) -> JobNeeds:
    """Reads the model's shapes. Raises BadInput if it cannot run as the config asks."""
    return _KINDS[config.model.kind](config, facts, placement, model)

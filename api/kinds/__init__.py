"""What the commands do differently for each kind of policy."""

from importlib import import_module

from ...config.schema import Config
from .base import LoginKind

_KINDS = {"text": "TextLogin", "diffusion": "DiffusionLogin", "robot": "RobotLogin"}
"""Each class is in the module of its kind's name, and a command imports only its run's."""


def login_kind(config: Config) -> LoginKind:
    return getattr(import_module(f".{config.model.kind}", __name__), _KINDS[config.model.kind])()

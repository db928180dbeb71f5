"""What the commands do differently for each kind of policy."""

from ...config.schema import Config
from .base import LoginKind
from .diffusion import DiffusionLogin
from .text import TextLogin

_KINDS: dict[str, LoginKind] = {"text": TextLogin(), "diffusion": DiffusionLogin()}


def login_kind(config: Config) -> LoginKind:
    return _KINDS[config.model.kind]

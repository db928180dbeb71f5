"""What the commands do differently for each kind of policy."""

from ...config.errors import BadInput
from ...config.kinds import KINDS
from ...config.schema import Config
from .base import LoginKind
from .diffusion import DiffusionLogin
from .text import TextLogin

_KINDS: dict[str, LoginKind] = {"text": TextLogin(), "diffusion": DiffusionLogin()}


def login_kind(config: Config) -> LoginKind:
    return _KINDS[config.model.kind]


def require_text(config: Config, command: str) -> None:
    """Refuse a command that serves only language models."""
    if config.model.kind != "text":
        title = KINDS[config.model.kind].title
        raise BadInput(f"`{command}` serves only language models, and model.path is {title}")

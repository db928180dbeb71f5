"""What a user can do, as functions. The commands in `cli` only parse, call these and print.

The names in `__all__` are the public interface, which docs/python.md describes. They are a thin
layer over this folder's modules, whose functions take a `Config` or a `Run`, return data, and raise
the errors of `config.errors`. None of them prints, exits, forks or handles signals, so all are safe
in a notebook. Warnings and progress go to the logger `slurmrl.api`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ..config.errors import BadInput, Fatal, RunFailed
from ..protocol.files import Damaged

if TYPE_CHECKING:
    from .public import compare, open_run, report, submit
    from .public.run import TrainingRun

__all__ = [
    "BadInput", "Damaged", "Fatal", "RunFailed", "TrainingRun", "compare", "open_run", "report",
    "submit",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command `status` need not load what `submit` uses."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(".public", __name__), name)


def __dir__() -> list[str]:
    return __all__

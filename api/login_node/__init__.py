"""The steps that the API's functions share, all of which run where the command was typed."""

import logging
from collections.abc import Iterable

log = logging.getLogger("slurmrl.api")


def warn(warnings: Iterable[str]) -> None:
    """Log what a step has returned. Steps return their warnings, since `check` reports them."""
    for warning in warnings:
        log.warning(warning)

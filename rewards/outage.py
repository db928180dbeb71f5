"""Telling a service that is down from a reward that fails on a completion."""

import errno

from ..config.errors import BadInput

BUSY_STATUSES = (408, 409, 425, 429)
# By name, since a user's reward may use any client: httpx, requests, aiohttp, urllib or OpenAI's.
_NO_CONNECTION = {
    "ConnectionError", "NetworkError", "RemoteProtocolError", "ConnectTimeout", "ReadTimeout",
    "ClientConnectionError", "APIConnectionError", "gaierror",
}  # fmt: skip
_FILESYSTEM_DOWN = (errno.ESTALE, errno.EIO, errno.ENOSPC, errno.EDQUOT)
_LONGEST_CHAIN = 16


class ServiceDown(BadInput):
    """A server could not be reached, or said that it is busy or broken."""

    retry_after = 0.0
    """The seconds for which the server asked to be left alone."""


def looks_like_outage(error: BaseException) -> bool:
    """Return whether the error, or one that led to it, is how a client reports a service down.
    A filesystem counts as a service."""
    cause: BaseException | None = error
    for _ in range(_LONGEST_CHAIN):
        if cause is None:
            break
        kinds = {kind.__name__ for kind in type(cause).__mro__}
        if isinstance(cause, ServiceDown) or kinds & _NO_CONNECTION or _has_busy_status(cause):
            return True
        if isinstance(cause, OSError) and cause.errno in _FILESYSTEM_DOWN:
            return True
        cause = cause.__cause__ or cause.__context__
    return False


def _has_busy_status(error: BaseException) -> bool:
    status = getattr(getattr(error, "response", None), "status_code", None)
    status = status or getattr(error, "status", None)
    return isinstance(status, int) and (status in BUSY_STATUSES or 500 <= status < 600)

"""Ports at which the processes of one role meet."""

import socket


def free_port() -> int:
    """Return a port that is free now. Nothing reserves it, so its user must survive a clash."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]

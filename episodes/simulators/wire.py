"""Messages between a worker and its simulators: pickles that any release of NumPy can read."""

from __future__ import annotations

import io
import pickle
import socket
from typing import Any

import numpy as np

_SIZE_BYTES = 8


class _PortablePickler(pickle.Pickler):
    """NumPy's own pickles name modules that its older releases lack."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return np.ndarray, (value.shape, value.dtype.str, bytearray(value.data))
        if isinstance(value, np.generic):
            return type(value.item()), (value.item(),)
        if isinstance(value, tuple):  # a named one, whose module the other side calls otherwise
            return tuple, (list(value),)
        return NotImplemented


def send(channel: socket.socket, message: Any) -> None:
    _PortablePickler(content := io.BytesIO(), protocol=5).dump(message)
    channel.sendall(content.tell().to_bytes(_SIZE_BYTES, "big") + content.getbuffer())


class MessageReader:
    """Gathers one message at a time, so that a peer that stops halfway holds up nobody."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel, self._held = channel, bytearray()

    def read(self) -> Any:
        """Receives once, and returns a message if that completes it. Raises EOFError at the end."""
        try:
            received = self._channel.recv(1 << 16)
        except ConnectionError:
            received = b""
        if not received:
            raise EOFError
        self._held += received
        if len(self._held) < _SIZE_BYTES + int.from_bytes(self._held[:_SIZE_BYTES], "big"):
            return None
        held, self._held = self._held, bytearray()
        return pickle.loads(memoryview(held)[_SIZE_BYTES:])

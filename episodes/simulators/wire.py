"""Messages between a worker and its simulators: JSON, then the bytes of the arrays in it.

Pickles would not do, since the two sides may have different releases of NumPy.
"""

from __future__ import annotations

import json
import math
import socket
import struct
from typing import Any

import numpy as np

_SIZES = struct.Struct("!QQ")  # of the JSON and of the arrays
_ARRAY = "__array__"


def send(channel: socket.socket, message: Any) -> None:
    arrays: list[bytes] = []

    def set_aside(value: np.ndarray | np.generic) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        arrays.append(value.tobytes())
        return {_ARRAY: [value.dtype.str, value.shape]}

    text = json.dumps(message, default=set_aside).encode()
    channel.sendall(b"".join([_SIZES.pack(len(text), sum(map(len, arrays))), text, *arrays]))


class MessageReader:
    """Gathers one message at a time, so that a peer that stops halfway holds up nobody."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel, self._held = channel, bytearray()

    def read(self) -> Any:
        """Receives once, and returns a message if that completes it. Raises EOFError at the end."""
        try:
            received = self._channel.recv(1 << 17)
        except ConnectionError:
            received = b""
        if not received:
            raise EOFError
        self._held += received
        if len(self._held) < _SIZES.size:
            return None
        text_size, arrays_size = _SIZES.unpack_from(self._held)
        if len(self._held) < (place := _SIZES.size + text_size) + arrays_size:
            return None
        held, self._held = self._held, bytearray()

        def put_back(fields: dict[str, Any]) -> Any:
            nonlocal place
            if _ARRAY not in fields:
                return fields
            dtype, shape = fields[_ARRAY]
            array = np.frombuffer(held, dtype, math.prod(shape), place)
            place += array.nbytes
            return array.reshape(shape).copy()

        return json.loads(held[_SIZES.size : place], object_hook=put_back)

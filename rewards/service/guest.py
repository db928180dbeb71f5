"""A script that runs `rewards.server` in a Python in which slurmrl is not installed.

It lends that Python slurmrl's source, and none of the packages that are installed beside it.
"""

import json
import os
import socket
import sys
import types
from importlib import import_module
from importlib.util import find_spec

_OLDEST_PYTHON = (3, 11)
_NEEDED = {
    "numpy": "numpy", "PIL": "pillow", "psutil": "psutil", "regex": "regex", "xxhash": "xxhash",
    "yaml": "pyyaml",
}  # fmt: skip


def _refuse(why: str) -> None:
    """Answer the first request with an error, and end."""
    channel = socket.socket(fileno=0)
    channel.makefile("rb").readline()
    reply = {"error": f"{sys.executable} {why}", "is_outage": False}
    channel.sendall(json.dumps(reply).encode() + b"\n")
    sys.exit(1)


def main() -> None:
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [folder for folder in sys.path if folder != here]
    if sys.version_info < _OLDEST_PYTHON:
        _refuse("is older than Python {}.{}, which a reward needs".format(*_OLDEST_PYTHON))
    missing = [package for module, package in _NEEDED.items() if not find_spec(module)]
    if missing:
        _refuse(f"lacks packages that a reward needs: pip install {' '.join(missing)}")
    package = sys.modules["slurmrl"] = types.ModuleType("slurmrl")
    package.__path__ = [os.path.dirname(os.path.dirname(here))]
    import_module("slurmrl.rewards.server").main()


if __name__ == "__main__":
    main()

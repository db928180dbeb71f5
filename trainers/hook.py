"""Calls `checkpoint.hook` in a process of its own, where it cannot stall or end training."""

import sys
from pathlib import Path

from ..protocol.node import become_child
from ..rewards.user_code import load_function

if __name__ == "__main__":
    become_child()
    load_function(sys.argv[1])(Path(sys.argv[2]))

"""The entry point that the tasks of `eval` and `export` share."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from ...config.errors import Fatal
from ...protocol.files import Damaged
from ...protocol.run.side import SideFolder
from ...runtime.children import start_logging
from ...runtime.process import describe


def serve_side(main: Callable[..., None]) -> NoReturn:
    """Call `main` with the side job's folder, the task's index and any further arguments."""
    start_logging()
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    folder, index, *more = sys.argv[1:]
    try:
        main(SideFolder(Path(folder)), int(index), *more)
    except Exception as error:
        failure = describe(Fatal(error) if isinstance(error, Damaged) else error)
        print(failure.message, file=sys.stderr)  # to the task's log, whose end the user is shown
        os._exit(1)  # a clean exit would wait for the rewards
    os._exit(0)

"""Downloading the model and tokenizing the data, in a child process.

The child runs the user's transforms, and may hide torch to start sooner. Neither may touch the
caller, which can be a notebook. The request and the reply are pickles in a private folder.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...config.errors import BadInput
from ...config.references import transforms
from ...config.schema import Config
from ...data.preparation.earlier import EarlierData
from ...models.files import hide_torch
from ...protocol.run.directory import Run
from ...runtime.children import become_child, python_command
from ..kinds import login_kind
from ..kinds.base import Prepared, Trial


@contextmanager
def prepare_in_child(
    config: Config,
    run: Run | None = None,
    trial: Trial = Trial.NONE,
    earlier: EarlierData | None = None,
) -> Iterator[Prepared]:
    """Prepare a new run, an evaluation of `run`, or with `earlier` its new data. The rows last
    until the block ends."""
    with tempfile.TemporaryDirectory() as folder:
        rows, request, reply = (Path(folder, name) for name in ("rows", "request", "reply"))
        rows.mkdir()
        request.write_bytes(pickle.dumps((config, rows, run, int(trial), earlier)))
        command = python_command("api.login_node.preparation", request, reply)
        # What a transform prints goes to standard error, away from a command's JSON.
        child = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=2)
        if child.returncode or not reply.exists():
            raise BadInput("preparing the data was killed, or a transform ended it")
        if isinstance(result := pickle.loads(reply.read_bytes()), Exception):
            raise result
        yield Prepared(*result)


def _serve(request: str, reply: str) -> None:
    become_child(runs_user_code=True)
    sys.stdout = sys.stderr  # which needs no flush at the end
    config, rows, run, trial, earlier = pickle.loads(Path(request).read_bytes())
    is_local = all(os.path.isabs(s.path) for s in config.data.sources.values() if s.path)
    has_classes = any(env.fn and not env.builtin for env in config.environments.values())
    # The user's code and the hub's reader may need torch.
    if is_local and not transforms(config) and not (trial and has_classes):
        hide_torch()
    try:
        result: object = tuple(login_kind(config).prepare(config, rows, run, trial, earlier))
    except Exception as error:
        if not isinstance(result := error, BadInput):  # a pickle loses the traceback
            error.add_note(traceback.format_exc())
    Path(reply).write_bytes(pickle.dumps(result))
    os._exit(0)  # a clean exit would wait for any threads that a transform has left


if __name__ == "__main__":
    _serve(*sys.argv[1:])

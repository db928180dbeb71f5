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
from enum import IntEnum
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from ...config.errors import BadInput
from ...config.references import transforms
from ...config.schema import Config
from ...data.preparation.earlier import EarlierData
from ...data.preparation.prepare import prepare
from ...data.store import Row, Rows
from ...episodes.rows import RowHooks
from ...models.files import hide_torch, locate_model
from ...protocol.run.directory import Facts, Run
from ...rewards.row_check import RewardCheck
from ...runtime.children import become_child, python_command
from .initial_adapter import settle_adapter, with_adapters_tokenizer, with_base_model


class Prepared(NamedTuple):
    """The model and the data of a job, ready to be frozen."""

    rows: Path
    """A temporary folder with the tokenized rows."""
    config: Config
    """It has the lengths that follow from the model."""
    model: Path
    facts: Facts
    first_prompt: str = ""
    adapter: Path | None = None
    """The one that a new run begins with."""
    episodes: tuple[dict[str, Any], ...] = ()
    """How the rehearsal went on each data set."""
    warnings: tuple[str, ...] = ()
    """The rehearsal's."""


class Trial(IntEnum):
    """How far the environments are tried. Each level includes those before it."""

    NONE = 0
    ROWS = 1
    """Each row is shown to its environment's `check_row`."""
    EPISODES = 2
    """Episodes are rehearsed."""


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


def _prepare(
    config: Config, rows: Path, run: Run | None, trial: int, earlier: EarlierData | None
) -> Prepared:
    hooks = RowHooks(config, checks_rows=trial >= Trial.ROWS)
    if run:
        of_run = None if earlier else run.data
        _, facts, config = prepare(config, run.model, rows, RewardCheck, of_run, hooks, earlier)
        return Prepared(rows, config, run.model, facts)
    config = with_base_model(config)
    config, adapter = settle_adapter(config, model := locate_model(config.model.path))
    shown = with_adapters_tokenizer(model, adapter, rows.with_name("model")) if adapter else model
    tokenizer, facts, config = prepare(config, shown, rows, RewardCheck, hooks=hooks)
    first = Rows(rows, "train" if config.data.train else "eval")[0]
    prepared = Prepared(rows, config, model, facts, row_as_text(tokenizer, first), adapter)
    if trial < Trial.EPISODES or not config.environments:
        return prepared
    from .rehearsal import rehearse  # the caller, which imports this module, needs no transformers

    found = rehearse(config, shown, facts, tokenizer, rows)
    prompts = {
        key: row_as_text(tokenizer, Row("", token_ids=ids))
        for key, ids in found.first_prompts.items()
    }
    return prepared._replace(
        first_prompt=prompts.get(first.set_key, prepared.first_prompt),
        episodes=tuple(
            each | {"first_prompt": prompts.get(key)} for key, each in found.reports.items()
        ),
        warnings=tuple(found.warnings),
    )


def row_as_text(tokenizer: Any, row: Row) -> str:
    """Decode a row's prompt, or its sequences with the tokens that count between « and »."""

    def decode(ids: list[int]) -> str:
        stretches = ((is_image, list(part)) for is_image, part in groupby(ids, lambda i: i < 0))
        return "".join(
            f"[{len(part)} of an image]" if is_image else tokenizer.decode(part)
            for is_image, part in stretches
        )

    texts = [] if row.sequences else [decode(row.token_ids)]
    for sequence in row.sequences:
        shared = sequence.get("shared", 0)
        bounds = pairwise([0, *(place - shared for span in sequence["spans"] for place in span)])
        parts = [decode(sequence["token_ids"][start:end]) for start, end in bounds]
        text = "".join(f"«{part}»" if i % 2 else part for i, part in enumerate(parts))
        texts.append(f"[{shared} tokens as above]{text}" if shared else text)
    return "\n".join(texts)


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
        result: object = tuple(_prepare(config, rows, run, trial, earlier))
    except Exception as error:
        if not isinstance(result := error, BadInput):  # a pickle loses the traceback
            error.add_note(traceback.format_exc())
    Path(reply).write_bytes(pickle.dumps(result))
    os._exit(0)  # a clean exit would wait for any threads that a transform has left


if __name__ == "__main__":
    _serve(*sys.argv[1:])

"""Before a later job starts: putting back what a run has lost, or refusing the job by name.

A file comes back only if it has the hash in its manifest, so no repair can change a result.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from ...config.errors import BadInput
from ...protocol import files
from ...protocol.run.access import as_private_as
from ...protocol.run.directory import Run
from ...protocol.run.inventory import Inventory
from ...protocol.run.parts import code_of, data_of, export_losses, model_of, records_of
from ...protocol.run.submission import FIRST_DATA, Submission
from ...protocol.weights.manifest import find_loss
from . import log, warn
from .new_data import prepare_again
from .preparation import Prepared, prepare_in_child


def restore_records(run: Run) -> None:
    """Call this before any submission is read. Without its origin, the newest would not count."""
    for records in records_of(run):
        _restore(records)


def ensure_model(run: Run, unless: Callable[[Path], bool] = lambda path: False) -> None:
    """`unless` names the files that the job can do without."""
    _restore(model := model_of(run))
    model.require(unless)


def ensure_code(run: Run) -> None:
    for code in code_of(run, run.submissions()[-1]):
        _restore(code)
        code.require()
        warn(code.broken_links())


def ensure_data(run: Run) -> None:
    """Lost rows are prepared again from their sources, which needs the model's tokenizer."""
    for submission in run.data_submissions().values():  # later rows are copied from earlier ones
        data = data_of(run.as_of(submission))
        for preparation in _preparations(run, submission):
            if any(facts.hash and data.is_lost(path) for path, facts in data.listing.items()):
                try:
                    with preparation as prepared:
                        _restore(data, made_again=prepared.rows)
                except BadInput as error:
                    log.warning(f"cannot prepare {data.folder} again: {error}")
    data_of(run).require()


def _preparations(run: Run, submission: Submission) -> Iterator[AbstractContextManager[Prepared]]:
    """The ways in which a submission's rows may have been made."""
    if submission.origin.data == FIRST_DATA:
        frozen = {"model.path": str(run.model), "lora.path": None}
        yield prepare_in_child(submission.config.with_values(frozen))
    else:
        yield from (prepare_again(run, submission, refresh) for refresh in (False, True))


def ensure_inputs(run: Run, with_code: bool) -> None:
    """All that a resume loads, apart from a checkpoint."""
    ensure_model(run)
    if with_code:
        ensure_code(run)
    ensure_data(run)


def has_results(run: Run) -> bool:
    """Whether a completed run still has all that it left. A resume makes the rest again."""
    for parent in (run.checkpoints, run.weights):
        name = (files.read_bytes(parent / "LATEST") or b"").decode(errors="replace").strip()
        if not name.isprintable() or find_loss(parent / name):
            return False
    return not export_losses(run)


def _restore(part: Inventory, made_again: Path | None = None) -> None:
    try:
        with as_private_as(part.root):
            restored = part.restore(made_again)
    except OSError as error:  # the disk may be full, and the job may not need the file
        log.warning(f"cannot restore {part.folder}: {error}")
        return
    if restored:
        more = f", as have {len(restored) - 1:,} more" if restored[1:] else ""
        log.warning(f"{restored[0]} was lost, and has been restored{more}")

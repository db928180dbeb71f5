"""Checking a whole run directory: pointers, manifests, and the ledger of tickets."""

from collections.abc import Iterator

from ..config.errors import Fatal
from ..protocol import files
from ..protocol.run.directory import Run
from ..protocol.weights.checkpoints import find_lineage, step_of
from ..protocol.weights.manifest import find_damage, is_sealed, read_manifest
from ..protocol.weights.versions import Catalog
from . import history


def find_problems(run: Run) -> Iterator[str]:
    """Yield a sentence for each thing that is wrong. It is safe while the run is live."""
    for check in (_attempts, _pointers, _folders, _ledger):
        try:
            yield from check(run)
        except (files.Damaged, Fatal, OSError) as error:
            yield str(error)


def _attempts(run: Run) -> Iterator[str]:
    # Of an earlier attempt's files, only its start still matters, and `_ledger` reads that.
    newest = run.attempt(run.highest_attempt())
    for read in (newest.record, newest.start, newest.failure, newest.pointer):
        try:
            read()
        except files.Damaged as error:
            yield str(error)


def _pointers(run: Run) -> Iterator[str]:
    """Every LATEST, and every checkpoint that is kept, must lead to a sealed folder."""
    for parent in (run.checkpoints, run.weights):
        if (content := files.read_bytes(parent / "LATEST")) is not None:
            name = content.decode(errors="replace").strip()
            if name not in files.list_names(parent) or not is_sealed(parent / name):
                yield f"{parent / 'LATEST'} names {name!r}, which is not a whole folder"
            elif parent == run.weights:
                yield from _missing_bases(run, name)
    if lineage := find_lineage(run):
        if lineage.warning:
            yield lineage.warning
        for name in lineage.checkpoints:
            if not is_sealed(run.checkpoints / name):
                yield f"the checkpoint {name} is kept, but it or its manifest is missing"


def _missing_bases(run: Run, name: str) -> Iterator[str]:
    try:
        Catalog(run.weights).route(name)
    except FileNotFoundError as error:
        if files.read_bytes(run.weights / "LATEST") == f"{name}\n".encode():  # or it was retired
            yield f"the weights {name} lack a version that they build on: {error}"


def _folders(run: Run) -> Iterator[str]:
    """Every sealed folder must match its manifest."""
    for parent in (run.checkpoints, run.weights):
        for folder in (parent / name for name in files.list_names(parent) if name != "LATEST"):
            # Without a manifest, a live trainer is writing or deleting it.
            if is_sealed(folder) and (damage := find_damage(folder)) and is_sealed(folder):
                yield damage


def _ledger(run: Run) -> Iterator[str]:
    """Each ticket is trained on, or dropped with a reason, in exactly one surviving step."""
    lineage = find_lineage(run)
    ends = {0: 0}
    for row in (record for record in history.surviving(run, "metrics") if "tickets" in record):
        step, (first, end) = row["step"], row["tickets"]
        if step != len(ends):
            yield f"the log has step {step} where step {len(ends)} should be"
            return
        if first != ends[step - 1]:
            yield f"step {step} begins with ticket {first}, not with {ends[step - 1]}"
        ends[step] = end
    for name in lineage.checkpoints if lineage else ():
        consumed = read_manifest(run.checkpoints / name).state["next_ticket"]
        if ends.get(step_of(name)) != consumed:
            yield f"{name} has consumed {consumed} tickets, but the log says otherwise"

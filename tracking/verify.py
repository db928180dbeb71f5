"""Checking a whole run directory, and working out what can still be done with it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from ..config.errors import BadInput, Fatal
from ..models.trained_weights import needs_model_to_export
from ..protocol import files
from ..protocol.run import parts
from ..protocol.run.directory import Run
from ..protocol.run.file_facts import EVERY_BYTE, QUICK
from ..protocol.run.inventory import Inventory
from ..protocol.run.side import SideFolder
from ..protocol.weights import checkpoints
from ..protocol.weights.manifest import all_damage, find_loss, is_sealed, read_manifest
from ..protocol.weights.versions import Catalog
from . import history
from .ledger import find_breaches

_UNREADABLE = (files.Damaged, Fatal, BadInput, OSError)
_PROVISOS = {"code": " if you have your files", "data": " if the data's sources are unchanged"}
_NEEDLESS = "Delete it, since the run can do without it."


@dataclass(frozen=True)
class _Finding:
    text: str
    advice: str = ""
    costs: Literal["all", "resume", "code", "data"] | Path | None = None
    """What is out of reach: every job, a resume, the frozen code, the prepared rows unless they
    can be made again, or one checkpoint."""


def find_problems(run: Run, quick: bool = False) -> Iterator[str]:
    """Yield a line for each thing that is wrong. It is safe while the run is live.

    With `quick`, tensors and other large files are checked only for their size and their header.
    """
    findings: list[_Finding] = []
    depth = QUICK if quick else EVERY_BYTE
    contents = (partial(check, depth=depth) for check in (_model, _data, _code, _folders, _export))
    checks: list[Callable[[Run], Iterator[_Finding]]] = [_submissions, _attempts, _pointers]
    checks += [*contents, _evaluations, _promise]
    for check in checks:
        try:
            findings.extend(check(run))
        except _UNREADABLE as error:
            if not any(finding.text == str(error) for finding in findings):
                findings.append(_Finding(str(error)))
    if findings:
        options = ", ".join(_options(run, {finding.costs for finding in findings})) or "nothing"
        for finding in dict.fromkeys(findings):
            sentences = (
                f"{finding.text.rstrip('.')}.",
                finding.advice,
                f"Can still do: {options}.",
            )
            yield " ".join(filter(None, sentences))


def _options(run: Run, costs: set[object]) -> Iterator[str]:
    """The commands that will work, given all that the damage costs."""
    if "all" in costs:
        return
    by_step = checkpoints.checkpoints_by_step(run)
    whole = [step for step, name in by_step.items() if run.checkpoints / name not in costs]
    try:
        lineage = checkpoints.find_lineage(run)
    except Fatal:
        lineage, costs = None, {*costs, "resume"}
    steps = [checkpoints.step_of(name) for name in lineage.checkpoints] if lineage else []
    # A step that the run has gone back from is the last resort.
    best = max(whole, key=lambda step: (step in steps, step), default=None)
    is_newest = bool(steps) and best == steps[-1]
    if "resume" not in costs and (best or not lineage):
        flags = f" --from-step {best}" if lineage and not is_newest else ""
        flags += " --refresh-code" if "code" in costs else ""
        provisos = " and".join(text for cost, text in _PROVISOS.items() if cost in costs)
        yield f"`resume{flags}`{provisos}"
    if best:
        yield "`export`" if is_newest else f"`export --step {best}`"


def _inspect(
    part: Inventory, has_manifest: bool, depth: float
) -> Iterator[tuple[Path | None, _Finding]]:
    """Yield each finding, with the file's path if that file cannot be had again."""
    if has_manifest or files.exists(part.path):
        try:
            part.read()
        except files.Damaged as error:
            yield None, _Finding(str(error), f"{part.folder} cannot be proved whole without it.")
    for path, text in part.find_damage(depth).items():
        if not part.can_restore(path, depth):
            yield path, _Finding(text)
            continue
        first = "The" if part.is_lost(path) else "Delete it, and the"
        source = part.listing[path].source or part.path
        yield None, _Finding(text, f"{first} next job that needs it restores it from {source}.")


def _submissions(run: Run) -> Iterator[_Finding]:
    copied = parts.records_of(run)
    for records in copied:
        yield from (finding for _, finding in _inspect(records, True, QUICK))
    restorable = {path for records in copied for path in records.find_damage()}
    used = 1
    with suppress(files.Damaged):  # `_attempts` reports it
        if record := run.attempt(run.highest_attempt()).record():
            used = record.submission
    last = run.submission(max([used, *(submission.number for submission in run.submissions())]))
    if any(path.parent == last.folder for path in restorable):
        return
    try:
        _ = last.origin, last.config
    except _UNREADABLE as error:
        yield _Finding(str(error), costs="all")
    for read in (last.ending, last.memory_plan, last.shortages):
        try:
            read()
        except files.Damaged as error:
            yield _Finding(str(error), _NEEDLESS)


def _model(run: Run, depth: float) -> Iterator[_Finding]:
    model = parts.model_of(run, going_by_export=True)
    for lost, finding in _inspect(model, run.format > 1, depth):
        if lost is None:
            yield finding
        else:
            can_export = parts.is_weights(lost) and not needs_model_to_export(run)
            advice = f"Put back the same file of {run.facts.model_source}, if you can get it."
            yield _Finding(finding.text, advice, "resume" if can_export else "all")
    if run.format == 1:  # it linked the weights to their source, and kept no hash of them
        frozen_at = (run.root / "run.json").stat().st_mtime
        for path in filter(Path.exists, model.listing):
            if (status := path.stat()).st_nlink > 1 and status.st_mtime > frozen_at + 60:
                yield _Finding(f"{path} is a link to a file that has been written to since")


def _data(run: Run, depth: float) -> Iterator[_Finding]:
    """Rows that a resume has replaced are still those of the earlier steps' samples."""
    for data in map(parts.data_of, [*map(run.as_of, run.data_submissions().values())] or [run]):
        is_used = data.folder == run.data
        for lost, finding in _inspect(data, run.format > 1, depth):
            if lost is None:
                yield finding
            elif data.listing[lost].hash:
                first = "The" if data.is_lost(lost) else "Delete it, and the"
                advice = f"{first} next job that needs it prepares it."
                yield _Finding(finding.text, advice, "data" if is_used else None)
            else:
                yield _Finding(finding.text, costs="resume" if is_used else None)


def _code(run: Run, depth: float) -> Iterator[_Finding]:
    """Only the newest submission's, since no job will run an older one's again."""
    for last in run.submissions()[-1:]:
        for code in parts.code_of(run, last):
            for lost, finding in _inspect(code, run.format > 1, depth):
                yield finding if lost is None else _Finding(finding.text, costs="code")
            yield from (_Finding(text, "Put that back.") for text in code.broken_links())


def _attempts(run: Run) -> Iterator[_Finding]:
    """Of an earlier attempt, only the logs of the steps that a checkpoint holds still matter."""
    newest = run.attempt(run.attempts_begun())
    for read in (newest.record, newest.failure, newest.pointer):
        try:
            read()
        except files.Damaged as error:
            yield _Finding(str(error), _NEEDLESS)
    if (lineage := checkpoints.find_lineage(run)) is None:
        return
    try:
        files.read_required(lineage.attempt.start_path, dict)
    except files.Damaged as error:
        yield _Finding(str(error), "Its checkpoints repeat what it said.")
    reached, saved = 0, checkpoints.saved_step(run)
    for number, last in (*lineage.history, [lineage.attempt.number, saved]):
        attempt = run.attempt(number)
        for log in (attempt.metrics, attempt.samples) if last > reached else ():
            if not files.exists(log):
                yield _Finding(f"{log} is missing", f"It logged steps {reached + 1} to {last}.")
        reached = last


def _pointers(run: Run) -> Iterator[_Finding]:
    """Every LATEST, and every checkpoint that is kept, must lead to a sealed folder."""
    for parent in (run.checkpoints, run.weights):
        advice, latest = "A resume writes it again.", parent / "LATEST"
        if (content := files.read_bytes(latest)) is None:
            if _has_completed(run):
                yield _Finding(f"{latest} is missing", advice)
            continue
        problem = _dead_end(run, parent, content.decode(errors="replace").strip())
        if problem and files.read_bytes(latest) == content:  # or a live trainer has moved on
            yield _Finding(f"{latest} {problem}", advice)
    if lineage := checkpoints.find_lineage(run):
        if lineage.warning:
            yield _Finding(lineage.warning)
        for folder in (run.checkpoints / name for name in lineage.checkpoints):
            if is_sealed(folder):
                continue
            now = checkpoints.find_lineage(run)  # a live trainer may have pruned it meanwhile
            if now and folder.name in now.checkpoints:
                yield _Finding(f"{find_loss(folder)}, though the run keeps it", costs=folder)


def _dead_end(run: Run, parent: Path, name: str) -> str | None:
    if not (name and name.isprintable()):
        return "names no folder"
    if not is_sealed(parent / name):
        return f"names {name!r}, but {find_loss(parent / name)}"
    try:
        if parent == run.weights:
            Catalog(run.weights).route(name)
    except (FileNotFoundError, files.Damaged) as error:
        return f"names weights that lack a version that they build on: {error}"
    return None


def _folders(run: Run, depth: float) -> Iterator[_Finding]:
    """Every sealed folder must match its manifest."""
    for parent in (run.checkpoints, run.weights):
        advice = "A resume publishes the weights again." if parent == run.weights else ""
        for folder in (parent / name for name in files.list_names(parent)):
            # Without a manifest, a live trainer is writing or deleting it.
            if folder.is_dir() and is_sealed(folder):
                damage = list(all_damage(folder, reads_tensors=depth == EVERY_BYTE))
                if is_sealed(folder):
                    yield from (_Finding(text, advice, folder) for text in damage)


def _export(run: Run, depth: float) -> Iterator[_Finding]:
    export, has_completed = parts.export_of(run), _has_completed(run)
    if not (has_completed or files.exists(export.path)):
        return
    manifest, found = files.read_bytes(export.path), list(_inspect(export, run.format > 1, depth))
    if files.read_bytes(export.path) == manifest:  # or a live trainer has replaced the export
        for lost, finding in found:
            first = "A" if lost and export.is_lost(lost) else "Delete the export, and a"
            yield _Finding(finding.text, f"{first} resume writes it again from the checkpoint.")


def _evaluations(run: Run) -> Iterator[_Finding]:
    """One that has scored anything must be whole. Deleting its whole folder is the user's right."""
    for number in files.list_numbers(run.root / "evals"):
        side = SideFolder(run.root / "evals" / str(number))
        try:
            side.check_results()
        except files.Damaged as error:
            yield _Finding(str(error), f"Delete {side.folder}, and run `eval` again.")


def _has_completed(run: Run) -> bool:
    with suppress(files.Damaged, IndexError):  # `_submissions` reports both
        return bool((ending := run.submissions()[-1].ending()) and ending.state == "completed")
    return False


def _promise(run: Run) -> Iterator[_Finding]:
    """Each checkpoint was trained once on every ticket that it took, and the log tells the same."""
    lineage, taken = checkpoints.find_lineage(run), {}
    for folder in (run.checkpoints / name for name in (lineage.checkpoints if lineage else ())):
        with suppress(FileNotFoundError, files.Damaged):  # reported already, or pruned meanwhile
            state = read_manifest(folder).state
            taken[state["step"]] = state["next_ticket"]
            yield from (
                _Finding(f"{folder}: {text}", costs=folder) for text in find_breaches(state)
            )
    step, end = 0, 0
    for row in (record for record in history.surviving(run, "metrics") if "tickets" in record):
        if row["step"] != step + 1:
            break
        (first, last), log = row["tickets"], run.attempt(row["attempt"]).metrics
        if first != end:
            yield _Finding(f"{log}: step {step + 1} begins with ticket {first}, not with {end}")
        step, end = step + 1, last
        if taken.get(step, end) != end:
            yield _Finding(f"{log}: step {step} ends at ticket {end}, unlike its checkpoint")
    else:
        if step >= max(taken, default=0):
            return
    log = next(attempt for attempt, last in history.surviving_attempts(run) if last > step).metrics
    if files.exists(log):  # or `_attempts` has reported it
        yield _Finding(f"{log} lacks step {step + 1}, or has it out of place")

"""Copying a run as it stood at one step, which is how a fork begins.

The copy keeps the numbers of the submissions and attempts that led to the step. It is therefore an
ordinary run that has stopped there, and every command can read its history.
"""

from contextlib import suppress
from itertools import islice
from pathlib import Path

from ..config.errors import Fatal
from ..protocol import files, provenance
from ..protocol.run import parts
from ..protocol.run.attempt import Attempt, Start
from ..protocol.run.copies import copy_tree
from ..protocol.run.directory import Run
from ..protocol.run.inventory import Inventory
from ..protocol.run.parent import Parent
from ..protocol.run.submission import Ending, Submission
from ..protocol.weights import checkpoints
from . import history
from .log import Tail, append

_RECORDS_AT_ONCE = 1000


class ForkPoint:
    """The part of a run that leads to a checkpoint, or with None to its start. It only reads the
    run, which may be training meanwhile."""

    def __init__(self, run: Run, checkpoint: str | None) -> None:
        self.run, self.checkpoint = run, checkpoint
        self.step = checkpoints.step_of(checkpoint) if checkpoint else 0
        self._attempts = self._attempts_to(checkpoint) if checkpoint else []
        self.submission = self._submission_that_went_on()
        """Its settings are those with which the run continued from the step."""

    def large_files(self) -> list[Path]:
        """Those of the model and of the checkpoint."""
        folders = [self.run.model]
        if self.checkpoint:
            folders.append(self.run.checkpoints / self.checkpoint)
        return [folder / name for folder in folders for name in files.list_names(folder)]

    def copy_to(self, fork: Run) -> None:
        """Fill a folder that was just created. It becomes a run only at the end."""
        if self.checkpoint:  # first, since a live run prunes it
            last = fork.attempt(self._attempts[-1].number)
            checkpoints.begin_with(fork, last, self.run.checkpoints / self.checkpoint)
        for attempt in self._attempts:
            self._copy_attempt(attempt, fork)
        submissions = [s for s in self.run.submissions() if s.number <= self.submission.number]
        inputs = {p.folder: p for s in submissions for p in parts.inputs_of(self.run, s)}
        for part in inputs.values():
            self._copy_part(part, fork)
        for submission in submissions:
            self._copy_submission(submission, fork)
        parent = Parent("fork", str(self.run.root), self.run.id, self.step)
        fork.record_parents([*self.run.parents(), parent])
        fork.identify(self.run.first_facts, self.run.format)

    def _attempts_to(self, checkpoint: str) -> list[Attempt]:
        """All attempts up to the one that trained the step. Later ones only inherited it."""
        try:
            lineage = checkpoints.lineage_of(self.run, checkpoint)
        except Fatal as error:
            raise checkpoints.CheckpointGone(str(error)) from None
        reached = (number for number, last in lineage.history if last >= self.step)
        return [self.run.attempt(n + 1) for n in range(next(reached, lineage.attempt.number))]

    def _submission_that_went_on(self) -> Submission:
        """That of the attempt which trained the next step, or else the newest."""
        surviving = history.surviving_attempts(self.run)
        went_on = [attempt for attempt, last in surviving if last > self.step]
        if not any(row["step"] > self.step for row in history.newest(self.run, "loss", 1)):
            went_on = []
        if self._attempts:
            reached = {attempt.number for attempt, last in surviving if last >= self.step}
            if self._attempts[-1].number not in reached:  # the run has gone back to before it
                went_on = self._attempts[-1:]
        with suppress(files.Damaged):
            if went_on and (record := went_on[0].record()):
                return self.run.submission(record.submission)
        return self.run.submissions()[-1]

    def _copy_attempt(self, attempt: Attempt, fork: Run) -> None:
        copy = fork.attempt(attempt.number)
        files.create_folder(copy.folder)
        self._copy_records(attempt.folder, fork, "attempt.json", "failure.json")
        if start := checkpoints.find_start(self.run, attempt):
            copy.record_start(Start(start.step, [], start.history))
        logs = attempt.metrics, attempt.samples, attempt.evaluations, attempt.evaluation_samples
        for log in logs:
            if files.exists(log):
                self._copy_log(log, fork)

    def _copy_log(self, log: Path, fork: Run) -> None:
        """Copy the records up to the step, and the images that they show."""
        target = self._in(fork, log)
        records = (each for each in Tail(log).records("step") if each["step"] <= self.step)
        append(target, [])
        while some := list(islice(records, _RECORDS_AT_ONCE)):
            append(target, some)
            for name in {name for record in some for name in record.get("images", ())}:
                files.create_folder(fork.images)
                with suppress(FileNotFoundError):  # training does not need it
                    if not files.exists(fork.images / name):
                        files.link_or_copy(self.run.images / name, fork.images / name)
        files.sync(target)

    def _copy_part(self, part: Inventory, fork: Run) -> None:
        """Link what never changes. The manifest goes first, since a live job may be securing the
        model, and must not be said to have done so for a link that was made before."""
        files.create_folder(self._in(fork, part.path.parent))
        self._copy_records(part.path.parent, fork, part.path.name)
        is_code = part.folder.is_relative_to(self.run.root / "code")

        def stays(path: Path) -> bool:
            if is_code:  # which may write beside itself
                return path in part.listing and bool(part.listing[path].sample)
            return part.folder != self.run.model or parts.is_weights(path)

        if files.exists(part.folder):  # or the fork's first job restores it, if it can
            copy_tree(part.folder, self._in(fork, part.folder), links=stays)

    def _copy_submission(self, submission: Submission, fork: Run) -> None:
        """Without its markers and with an ending, the copy is never taken to have a job."""
        copy = fork.submission(submission.number)
        files.create_folder(copy.folder)
        ending = submission.ending()  # after a failure, a resume tries each memory plan again
        copy.end(ending if ending and ending.state == "failed" else Ending("stopped"))
        for shortage in submission.shortages():
            copy.record_shortage(shortage)
        self._copy_records(submission.folder, fork, "config.yaml", "origin.json")
        self._copy_records(submission.folder, fork, *provenance.record_names(submission))
        manifest = Inventory(self.run.root, submission.folder).path
        self._copy_records(manifest.parent, fork, manifest.name)

    def _copy_records(self, folder: Path, fork: Run, *names: str) -> None:
        for path in (folder / name for name in names):
            if (content := files.read_bytes(path)) is not None:
                files.write_atomic(self._in(fork, path), content)

    def _in(self, fork: Run, path: Path) -> Path:
        return fork.root / path.relative_to(self.run.root)

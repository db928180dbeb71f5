"""The run directory, which holds all of a run's state. docs/protocol.md gives its layout."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ...config.errors import BadInput
from ...config.references import frozen_references, user_file
from ...config.schema import Config
from .. import files
from .access import as_private_as
from .attempt import Attempt, AttemptRecord
from .file_facts import FileFacts, Listing, survey
from .inventory import Inventory
from .memory import MemoryPlan
from .parent import Parent
from .submission import FIRST_DATA, Submission

FORMAT = 2
_RESERVE_BYTES, _JOB_BYTES = 1 << 20, 1 << 22
_OWNED = re.compile(r"(\d+)-(step-|v)\d+(\.full)?")


@dataclass(frozen=True)
class Facts:
    """What the login node found out about the model and the data."""

    model_source: str
    parameters: int
    stored_dtype: str
    stop_token_ids: list[int]
    context_length: int | None
    longest_prompt: int
    rows: dict[str, int]
    cached_per_token: int | None = None
    """The elements that a token adds to the KV cache. Format 1 has this in place of `mixers`."""
    teacher_parameters: int = 0
    unloaded_parameters: int = 0
    """Those in the model's files that the run never loads, and that only its export gets."""
    model_bytes: int | None = None
    """The size of the model's weights as they came, which may be quantized."""
    mixers: list[dict[str, Any]] = field(default_factory=list)
    """The fields of each layer's `Mixer`, so that a node can plan without transformers."""
    longest_prompts: dict[str, int] = field(default_factory=dict)
    """Each data set's, by its key in the config, if it was recorded."""
    trains: bool = True
    """False for a directory that `eval` made for a bare model."""
    episode_steps: int | None = None
    """The most that a robot's simulator allows in any of the tasks, if it could be asked."""

    def prompts_by_set(self, config: Config) -> dict[str, int]:
        """The longest prompt of each prepared data set, or a bound on it."""
        return self.longest_prompts or dict.fromkeys(config.for_sets(), self.longest_prompt)

    def of_split(self, config: Config, split: str) -> "Facts":
        """With only the prompts of the data sets that have rows in the split."""
        prefix = "data." if split == "eval" and config.data.eval_fraction else f"data.{split}."
        by_set = {k: n for k, n in self.prompts_by_set(config).items() if k.startswith(prefix)}
        return replace(self, longest_prompt=max(by_set.values()), longest_prompts=by_set)


class Run:
    """The paths and records of one run directory. Constructing it reads and creates nothing."""

    def __init__(self, root: Path) -> None:
        self.root = Path(os.path.abspath(root))
        self.model = self.root / "model"
        self.adapter = self.model / "adapter"
        """The one that the run begins with, if any. It counts as a part of the model."""
        self._data: tuple[str, dict[str, Any]] | None = None
        self.weights = self.root / "weights"
        self.checkpoints = self.root / "checkpoints"
        self.requests = self.root / "requests"
        self.export = self.root / "export"
        self.held = self.root / "held"
        """Hard links to its parent's checkpoint, until a stage has taken the weights from it."""
        self.images = self.root / "images"
        self._spare_identity = self.root / "manifests" / "run.json"

    @classmethod
    def open(cls, root: Path) -> "Run":
        """Return an existing run, or raise `BadInput` if this release cannot read one there."""
        run = cls(root)
        # A run that has trained and then lost run.json is told apart, so that the error names it.
        if not run.root.is_dir() or not (run.exists() or files.exists(run.attempt(1).start_path)):
            raise BadInput(f"{root} is not a run directory")
        if run.format > FORMAT:
            raise BadInput(f"{root} was written by a newer slurmrl. Upgrade to open it.")
        return run

    def exists(self) -> bool:
        return files.exists(self.root / "run.json")

    def create(self) -> None:
        """Create the empty folders. Of two commands that race for the same path, one fails."""
        self.root.mkdir(parents=True, exist_ok=True)
        if not files.create_folder(self.root / "attempts"):
            raise BadInput(f"run_dir {self.root} already holds another run")
        names = ("submissions", "code", "model", "weights", "checkpoints", "requests")
        try:
            for name in names:
                files.create_folder(self.root / name)
            self.reserve_space()
        except OSError:
            for name in (*names, ".reserve", "attempts"):  # or the path would be refused next time
                files.remove(self.root / name)
            raise

    def restore_folders(self) -> None:
        """Create again the folders that may be empty, which is why a cleaner may remove them."""
        for name in ("attempts", "code", "weights", "checkpoints", "requests"):
            files.create_folder(self.root / name)

    def seal(self, facts: Facts, model: Listing | None = None, data: Listing | None = None) -> None:
        """Write `run.json`, which makes the folder a run. The model and data must be there.

        `model` is what is known of the model's files, as `freeze_model` returns it, and `data` what
        `freeze_rows` does.
        """
        Inventory(self.root, self.model).record(model or {})
        data = data or (survey(self.data) if self.data.exists() else {})
        Inventory(self.root, self.data).record(data)
        self.identify(facts)

    def identify(self, facts: Facts, format: int = FORMAT) -> None:
        """Write `run.json` with a new id, for a folder that has its manifests already."""
        identity = {"format": format, "id": os.urandom(16).hex(), "facts": facts}
        files.write_json(self._spare_identity, identity)
        files.write_json(self.root / "run.json", identity)

    @cached_property
    def _identity(self) -> dict:
        try:
            return files.read_required(self.root / "run.json", _parse_identity)
        except files.Damaged as error:
            advice = "Nothing can be done with the run without it."
            if files.exists(self._spare_identity):
                advice = f"Copy {self._spare_identity} in its place."
            raise files.Damaged(f"{error}. {advice}") from None

    @property
    def format(self) -> int:
        return self._identity["format"]

    @property
    def id(self) -> str:
        return self._identity["id"]

    @property
    def first_facts(self) -> Facts:
        return self._identity["facts"]

    @property
    def facts(self) -> Facts:
        """Those of the model, and of the rows in `data`."""
        return replace(self.first_facts, **self.data_record[1])

    @property
    def data(self) -> Path:
        """The folder of prepared rows. A resume that changes the data makes another."""
        return self.root / self.data_record[0]

    @property
    def data_record(self) -> tuple[str, dict[str, Any]]:
        """`Origin.data` and `Origin.facts`: the newest submission's, unless `with_data` chose."""
        if self._data:
            return self._data
        for number in reversed(files.list_numbers(self.root / "submissions")):
            if (submission := self.submission(number)).is_frozen():
                return submission.origin.data, submission.origin.facts
        return FIRST_DATA, {}

    def with_data(self, name: str, facts: dict[str, Any]) -> "Run":
        """Return the same run, with `data` and `facts` fixed to one folder of prepared rows."""
        run = Run(self.root)
        run._data = name, facts
        return run

    def as_of_now(self) -> "Run":
        """For work that reads `data` or `facts` more than once: a resume may come in between."""
        return self.with_data(*self.data_record)

    def as_of(self, submission: Submission) -> "Run":
        return self.with_data(submission.origin.data, submission.origin.facts)

    def data_in(self, attempt: Attempt) -> Path:
        """The prepared rows that an attempt's logs refer to."""
        with suppress(files.Damaged):  # most runs have only ever had one folder of them
            if record := attempt.record():
                return self.root / self.submission(record.submission).origin.data
        return self.data

    def data_submissions(self) -> dict[str, Submission]:
        """The first submission on each folder of prepared rows, by its name and oldest first."""
        found: dict[str, Submission] = {}
        for submission in self.submissions():
            with suppress(files.Damaged, BadInput):  # a later one on the same rows will do
                _ = submission.config
                found.setdefault(submission.origin.data, submission)
        return found

    def new_data_folder(self) -> Path:
        """Create a folder for other rows. A command that raced or was killed may hold a number."""
        number = 2
        while not files.create_folder(folder := self.root / f"{FIRST_DATA}-{number}"):
            number += 1
        return folder

    def record_parents(self, parents: list[Parent]) -> None:
        files.write_json(self.root / "parents.json", {"parents": parents})

    def parents(self) -> list[Parent]:
        """Return the runs that led to this one, oldest first. Most runs have none."""
        found = files.read_record(
            self.root / "parents.json", lambda parents: [Parent(**each) for each in parents]
        )
        return found or []

    def reserve_space(self) -> None:
        """Hold back enough to record why the run stopped, should the disk fill up."""
        files.write_atomic(self.root / ".reserve", os.urandom(_RESERVE_BYTES))

    def has_room(self) -> bool:
        """Whether a job could keep its records and logs here. Only writing reveals a quota."""
        probe = self.root / f".probe-{os.urandom(4).hex()}"
        try:
            files.write_atomic(probe, os.urandom(_JOB_BYTES))
        except OSError:
            return False
        files.remove(probe)
        return True

    def release_space(self) -> None:
        files.remove(self.root / ".reserve")

    def code(self, submission: Submission) -> Path:
        """Return the folder for the submission's copies of the user's code."""
        return self.root / "code" / str(submission.number)

    def new_code_folder(self, submission: Submission) -> Path:
        """Create that folder, or one beside it if a command that raced or was killed has it."""
        files.create_folder(self.root / "code")
        folder, tries = self.code(submission), 1
        while not files.create_folder(folder):
            folder = folder.with_name(f"{submission.number}.{(tries := tries + 1)}")
        return folder

    def with_frozen_code(self, submission: Submission) -> Config:
        """Return the submission's config, pointed at the run's copies of code and models."""
        return self.with_copies(self.with_frozen_adapter(submission.config), submission.origin.code)

    def with_copies(self, config: Config, copies: dict[str, str]) -> Config:
        """Return the config, pointed at the copies of those files that have one."""
        references = frozen_references(config).items()
        return config.with_values(
            {
                key: self.frozen(path, copies)
                for key, path in references
                if (user_file(path) or path) in copies
            }
        )

    def with_last_copies(self, config: Config) -> Config:
        return self.with_copies(config, self.submissions()[-1].origin.code)

    def with_frozen_adapter(self, config: Config) -> Config:
        return config.with_values({"lora.path": config.lora.path and str(self.adapter)})

    def frozen(self, reference: str, copies: dict[str, str]) -> str:
        """Return a path or a `file.py:function` with the copy in place of the original."""
        original = user_file(reference) or reference
        return f"{self.root / copies[original]}{reference.removeprefix(original)}"

    def submission(self, number: int) -> Submission:
        return Submission(self.root / "submissions" / str(number), number, self.requests)

    def submissions(self) -> list[Submission]:
        """Return the submissions that are completely written, oldest first."""
        found = map(self.submission, files.list_numbers(self.root / "submissions"))
        return [submission for submission in found if submission.is_frozen()]

    def first_config(self) -> Config:
        """Return a config for the keys that no resume can change: the oldest that can be read."""
        error: Exception = files.Damaged(f"{self.submission(1).folder / 'origin.json'} is missing")
        for submission in self.submissions():
            try:
                return submission.config
            except BadInput as unreadable:
                error = unreadable
        raise error

    def next_submission(self) -> Submission:
        """Return the submission that comes next. It does not exist until it is published."""
        return self.submission(_highest(self.root / "submissions") + 1)

    def was_resumed_after(self, submission: Submission) -> bool:
        return _highest(self.root / "submissions", polling=True) > submission.number

    def show(self, submission: Submission) -> None:
        """Copy a submission that has been accepted: its records into their manifest, and its
        config and script to the top, for people."""
        records = (submission.config_path, submission.folder / "origin.json")
        texts = {path: FileFacts(text=files.retried(path.read_text, "utf-8")) for path in records}
        with as_private_as(self.root):
            Inventory(self.root, submission.folder).record(texts)
        for path in (submission.config_path, submission.script_path):
            if (content := files.read_bytes(path)) is not None:
                with as_private_as(self.root):
                    files.write_atomic(self.root / path.name, content)

    def attempt(self, number: int) -> Attempt:
        return Attempt(self.root / "attempts" / str(number), number)

    def attempts(self) -> list[Attempt]:
        return [self.attempt(number) for number in files.list_numbers(self.root / "attempts")]

    def highest_attempt(self, polling: bool = False) -> int:
        """Return the newest attempt's number, or 0 before the first."""
        return _highest(self.root / "attempts", polling)

    def attempts_begun(self) -> int:
        """Like `highest_attempt`, but counts one whose folder is lost and whose output is not."""
        names = (*files.list_names(self.checkpoints), *files.list_names(self.weights))
        owners = (int(found[1]) for name in names if (found := _OWNED.fullmatch(name)))
        return max([self.highest_attempt(), *owners])

    def new_attempt(self, record: AttemptRecord, after: Attempt | None = None) -> Attempt | None:
        """Begin the next attempt, or return None if another launch has followed `after`."""
        self.restore_folders()
        number = (after.number if after else self.attempts_begun()) + 1
        while not files.create_folder(self.attempt(number).folder):
            if after:
                return None
            number += 1  # the listing was out of date
        attempt = self.attempt(number)
        attempt.begin(record)
        return attempt

    def memory_plan(self, submission: Submission) -> MemoryPlan | None:
        """Return the plan of the submission's newest attempt, or else the one made beforehand."""
        with suppress(files.Damaged):  # it is for the agent to end the run, and to say why
            record = self.attempt(self.highest_attempt()).record()
            if record and record.submission == submission.number and record.memory:
                return record.memory
        return submission.memory_plan()

    def is_superseded(self, attempt: Attempt) -> bool:
        return self.highest_attempt() > attempt.number


def _parse_identity(format: int, **fields: Any) -> dict[str, Any]:
    """Of a newer release's record, only the format can be understood."""

    def known(id: str, facts: dict[str, Any]) -> dict[str, Any]:
        return {"id": id, "facts": Facts(**facts)}

    return {"format": format} | (known(**fields) if format <= FORMAT else {})


def _highest(folder: Path, polling: bool = False) -> int:
    return max(files.list_numbers(folder, polling), default=0)


def distinct(runs: Iterable[Run]) -> list[Run]:
    """Return the first mention of each run, since `runs/base runs/*` names one twice."""
    by_folder: dict[Path, Run] = {}
    for run in runs:
        by_folder.setdefault(run.root.resolve(), run)
    return list(by_folder.values())

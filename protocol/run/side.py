"""The folders of side jobs, which are `eval`, `export` and the probe of `doctor`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, get_args

from ...config.errors import Fatal
from ...config.load import dump_config, load_saved
from ...config.schema import Config
from .. import files
from ..weights.checkpoints import step_of
from ..weights.manifest import find_loss, is_sealed, link_folder, remove_sealed
from .directory import Run
from .submission import FIRST_DATA, CommandProcess, JobRef, place_of

Kind = Literal["evals", "exports"]


@dataclass(frozen=True)
class Launch(CommandProcess):
    """The record of a side job's start, by which a later command can ask how it stands."""

    tasks: int
    job_ids: list[str]
    """The queue's id for each task. Without any, the command itself runs the tasks."""
    folder: str = ""
    cluster: str | None = None

    def job_refs(self, found_in: Path) -> list[JobRef]:
        """Return the job that runs each task. `found_in` is the folder that holds this record."""
        place = place_of(found_in / "launch.json", self.folder)
        has_ids = self.job_ids and place != "copied"
        job_ids: Sequence[str | None] = self.job_ids if has_ids else [None] * self.tasks
        command = self.host, self.pid, self.process_started
        return [JobRef(*command, job_id, self.cluster, self.folder, place) for job_id in job_ids]


@dataclass(frozen=True)
class Exit:
    """How one task's process ended."""

    code: int
    """The exit status, which is negative for a signal."""
    was_told: bool
    """Whether the scheduler told it to end, in which case it may yet be started again."""


class JobFolder:
    """What every side job has: the record of its launch, and a log and an exit for each task."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.submitit = folder / "submitit"

    def log(self, task: int | str) -> Path:
        return self.folder / f"task-{task}.log"

    def slurm_log(self, task: int | str) -> Path:
        return self.folder / f"slurm-{task}.log"

    def held(self, task: int) -> Path:
        """Return the folder of hard links that keeps the task's checkpoint from being pruned."""
        return self.folder / f"held-{task}"

    def is_holding(self) -> bool:
        return any(name.startswith("held-") for name in files.list_names(self.folder))

    def release(self, task: int) -> None:
        """Remove the task's hard links, if it has any."""
        if self.held(task).name in files.list_names(self.folder):
            remove_sealed(self.held(task))

    def record_launch(self, launch: Launch) -> None:
        files.write_json(self.folder / "launch.json", launch)

    def forget_launch(self) -> None:
        files.remove(self.folder / "launch.json")

    def launch(self) -> Launch | None:
        return files.read_record(self.folder / "launch.json", Launch)

    def record_exit(self, task: int, ended: Exit | None) -> None:
        """Record how the task ended, or with None, forget how an earlier try did."""
        if ended is None:
            files.delete(self.folder / f"exit-{task}.json")
        else:
            files.write_json(self.folder / f"exit-{task}.json", ended)
            if not (ended.code and ended.was_told):
                self.release(task)

    def exit(self, task: int) -> Exit | None:
        return files.read_record(self.folder / f"exit-{task}.json", Exit, polling=True)


@dataclass(frozen=True)
class Order:
    """What an evaluation was asked for."""

    data: str
    prompts: int
    longest_prompt: int
    samples: int
    ks: list[int]
    threshold: float
    pass_by: list[str] | None = None
    """The rewards that decide a pass. With None, the sum is compared with the threshold."""
    longest_prompts: dict[str, int] = field(default_factory=dict)
    """As in `Facts`, for the data sets that are evaluated."""
    temperature: float | None = None
    top_p: float = 1.0
    top_k: int | None = None
    denoising_steps: int | None = None
    guidance: float | None = None
    """Of these five, it has those that its kind of policy samples with."""
    split: str = "eval"
    """Whose prepared rows are answered: those of `eval`, or those of `train`."""
    run_data: str = FIRST_DATA
    """The run's folder of prepared rows at that time, which a resume may have replaced since."""


class SideFolder:
    """The folder of one `eval` or `export` command, which has a task for each checkpoint."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.number, self.job = folder, int(folder.name), JobFolder(folder)
        self.code, self.data, self.images = folder / "code", folder / "data", folder / "images"

    @cached_property
    def run(self) -> Run:
        if self.folder.parent.name in get_args(Kind):
            return Run(self.folder.parents[1])
        return Run(files.read_required(self.folder / "owner.json", lambda run_dir: Path(run_dir)))

    @classmethod
    def create(cls, run: Run, kind: Kind, elsewhere: Path | None = None) -> "SideFolder":
        """With `elsewhere`, that folder stands in for the run's own folder of this kind."""
        files.create_folder(parent := elsewhere or run.root / kind)
        number = max(files.list_numbers(parent), default=0) + 1
        while not files.create_folder(parent / str(number)):
            number += 1
        if elsewhere:
            files.write_json(parent / str(number) / "owner.json", {"run_dir": str(run.root)})
        return cls(parent / str(number))

    @classmethod
    def all(cls, run: Run, kind: Kind) -> list["SideFolder"]:
        """Return the run's side jobs of this kind that were launched, oldest first."""
        found = (cls(run.root / kind / str(n)) for n in files.list_numbers(run.root / kind))
        return [each for each in found if files.exists(each.folder / "launch.json")]

    def freeze(self, config: Config) -> None:
        files.write_atomic(self.folder / "config.yaml", dump_config(config).encode())

    @cached_property
    def config(self) -> Config:
        return files.retried(load_saved, self.folder / "config.yaml")

    def hold(self, names: list[str | None]) -> bool:
        """Link each task's checkpoint, where pruning does not reach. Return False if one is gone.

        The name None stands for the model that the run began with.
        """
        for task, name in enumerate(names):
            self.job.release(task)
            if name:
                source, held = self.run.checkpoints / name, self.job.held(task)
                if find_loss(held if link_folder(source, held) else source):
                    for linked in range(task + 1):
                        self.job.release(linked)
                    return False
        files.write_json(self.folder / "checkpoints.json", {"names": names})
        return True

    @cached_property
    def _names(self) -> list[str | None]:
        return files.read_required(self.folder / "checkpoints.json", lambda names: names)

    @property
    def steps(self) -> list[int]:
        return [step_of(name) if name else 0 for name in self._names]

    def checkpoint(self, task: int) -> Path | None:
        """Return the folder of the task's checkpoint, or None for the run's first model."""
        if (name := self._names[task]) is None:
            return None
        for folder in (self.job.held(task), self.run.checkpoints / name):
            if is_sealed(folder):
                return folder
        raise Fatal(
            f"the run has pruned {name}, which no hard link held. "
            "checkpoint.keep_every_steps keeps checkpoints for good."
        )

    def prepared_data(self) -> Path:
        """Return the data that was prepared for this job, or else the run's."""
        return self.data if files.exists(self.data) else self.run.root / self.order().run_data

    def record_order(self, order: Order) -> None:
        files.write_json(self.folder / "order.json", order)

    def order(self) -> Order:
        return files.read_required(self.folder / "order.json", Order)

    def samples(self, step: int) -> Path:
        return self.folder / f"samples-{step:06}.jsonl"

    def pass_rates(self, step: int) -> Path:
        return self.folder / f"pass-rates-{step:06}.jsonl"

    def scores_path(self, step: int) -> Path:
        return self.folder / f"scores-{step:06}.json"

    def record_scores(self, step: int, scores: dict[str, Any]) -> None:
        files.write_json(self.scores_path(step), scores)

    def scores(self, step: int) -> dict[str, Any] | None:
        return files.read_record(self.scores_path(step), dict)

    def check_results(self) -> None:
        """Raise `Damaged` if an evaluation has lost a result, or a record that its report needs."""
        if not any(name.startswith(("scores-", "exit-")) for name in files.list_names(self.folder)):
            return
        files.read_required(self.folder / "launch.json", Launch)
        self.order()
        for task, step in enumerate(self.steps):
            if (ended := self.job.exit(task)) and not ended.code:
                files.read_required(self.scores_path(step), dict)
                if not files.exists(self.samples(step)):
                    raise files.Damaged(f"{self.samples(step)} is missing")

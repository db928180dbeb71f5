"""The slow half of what `check` and `submit` share: a new run, worked out but not yet created."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from ...cluster.hardware import expected_hardware
from ...cluster.needs import job_needs
from ...cluster.plan.placement import Plan
from ...config.errors import BadInput
from ...config.schema import Config
from ...data.store import Summary
from ...protocol.run.stages import ParentWeights
from .jobs import count_steps
from .preparation import Prepared, Trial, prepare_in_child
from .sources import preview_export
from .trials import load_functions, try_rewards


class Draft:
    """A new run's final config, its prepared rows, and its needs of memory and disk."""

    def __init__(self, prepared: Prepared, plan: Plan, parent: ParentWeights | None) -> None:
        self.parent = parent
        """For a stage, the weights that it begins with."""
        self.prepared, self.summary = prepared, Summary.read(prepared.rows)
        self.config = count_steps(prepared.config, prepared.facts)
        self.needs = job_needs(self.config, prepared.facts, plan, prepared.model)
        self.hardware = expected_hardware(self.config, plan)
        self.verdict = self.needs.judge(self.hardware)
        data_bytes = sum(path.stat().st_size for path in prepared.rows.iterdir())
        self._least_disk_bytes, self.peak_disk_bytes = self.needs.disk_bytes(data_bytes)

    def check_disk(self, run_dir: Path) -> list[str]:
        """Refuse a run that is sure to fill the disk. Returns a warning for one that may."""
        folder = next(path for path in (run_dir, *run_dir.parents) if path.exists())
        total, _, free = shutil.disk_usage(folder)
        if not total:  # some FUSE filesystems report no size
            return []
        room, peak = f"and {folder} has {free / 1e9:,.1f} GB free", self.peak_disk_bytes
        if (least := self._least_disk_bytes) > free:
            raise BadInput(
                f"the run needs at least {least / 1e9:,.1f} GB, {room}. Choose another run_dir, or "
                "keep fewer checkpoints (checkpoint.keep, checkpoint.keep_every_steps)."
            )
        return [f"the run may need {peak / 1e9:,.1f} GB, {room}"] if peak > free else []


@contextmanager
def draft_run(
    config: Config, plan: Plan, trial: Trial = Trial.ROWS
) -> Iterator[tuple[Draft, list[str]]]:
    """Load the user's code, prepare the data and try the rewards. Yields the draft and warnings."""
    not_loaded = load_functions(config)
    with _prepare(config, Trial.NONE if not_loaded else trial) as (prepared, parent):
        draft = Draft(prepared, plan, parent)
        failed = [] if not_loaded else try_rewards(draft.config, prepared.rows)
        yield draft, [*not_loaded, *draft.summary.warnings, *prepared.warnings, *failed]


@contextmanager
def _prepare(config: Config, trial: Trial) -> Iterator[tuple[Prepared, ParentWeights | None]]:
    """A stage is prepared with a stand-in for its parent's export, if there is none yet."""
    name = config.model.path
    parent = ParentWeights.named_by(name)
    with preview_export(parent) if parent else nullcontext(name) as model:
        config = config.with_values({"model.path": str(model)})
        with prepare_in_child(config, trial=trial) as prepared:
            if parent:
                config = prepared.config.with_values({"model.path": name})
                facts = replace(prepared.facts, model_source=name)
                prepared = prepared._replace(config=config, facts=facts)
            yield prepared, parent

"""A stage is a run whose `model.path` names another run, as `RUN` or `RUN@STEP`.

If those weights are not yet a model's files, the stage begins with a `model/` that has only the
config and the tokenizer. Its first job adds the weights.
"""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ...config.errors import BadInput
from ...config.references import split_step
from ...config.schema import Config
from ..weights import checkpoints
from ..weights.manifest import is_sealed, link_folder
from .directory import Run
from .parent import Parent
from .parts import export_losses, is_weights, model_of


@dataclass(frozen=True)
class ParentWeights:
    """The weights that a run has after a step, or with None at its end. They may be yet to come."""

    run: Run
    step: int | None
    stage: Run | None = None
    """The run that awaits them, once it exists."""

    @classmethod
    def named_by(cls, path: str) -> "ParentWeights | None":
        """Return what a model's path stands for, or None if it names no run."""
        folder, step = split_step(path)
        is_run = os.path.isabs(folder) and os.path.isfile(os.path.join(folder, "run.json"))
        if not is_run or os.path.exists(os.path.join(folder, "config.json")):
            return None
        return cls(Run.open(Path(folder)), step)

    @classmethod
    def awaited_by(cls, stage: Run) -> "ParentWeights | None":
        """Return the weights that a run has yet to take, if it is such a stage."""
        if any(map(is_weights, model_of(stage).listing)) or not (parents := stage.parents()):
            return None
        return cls(Run(Path(parents[-1].run_dir)), parents[-1].step, stage)

    @classmethod
    def to_come(cls, config: Config, run: Run) -> "ParentWeights | None":
        """Return the weights for which a job must wait. Its run need not exist yet."""
        weights = cls.awaited_by(run) if run.exists() else cls.named_by(config.model.path)
        return None if weights is None or weights.are_saved() else weights

    def is_gone(self) -> bool:
        """Whether the parent has been moved or deleted. Another run may have taken its path."""
        return not self.run.exists() or bool(
            self.stage and self.run.id != self.stage.parents()[-1].id
        )

    def are_saved(self) -> bool:
        return not self.is_gone() and bool(self.export() or self.checkpoint())

    def export(self) -> Path | None:
        """The parent's export, if that is a whole model with these very weights."""
        is_last = (last := self._last_step()) is not None and self.step in (None, last)
        if not is_last or self.run.first_config().exports_adapter or export_losses(self.run):
            return None
        return self.run.export

    def checkpoint(self) -> Path | None:
        if self.stage and is_sealed(self.stage.held):
            return self.stage.held
        name = checkpoints.checkpoints_by_step(self.run).get(self.known_step() or 0)
        return self.run.checkpoints / name if name else None

    def known_step(self) -> int | None:
        return self._last_step() if self.step is None else self.step

    def record_in(self, stage: Run) -> None:
        """Note where a stage comes from, and keep a checkpoint that it needs from being pruned."""
        parent = Parent("stage", str(self.run.root), self.run.id, self.known_step())
        stage.record_parents([*self.run.parents(), parent])
        needs_one = not (self.export() or is_sealed(stage.held))
        if needs_one and (checkpoint := self.checkpoint()):
            link_folder(checkpoint, stage.held)

    def _last_step(self) -> int | None:
        """None unless the parent has completed."""
        with suppress(IndexError):  # it is still being created
            last = self.run.submissions()[-1]
            if (ending := last.ending()) and ending.state == "completed":
                return last.config.trainer.steps
        return None


def require_weights(run: Run) -> None:
    """Refuse a command that needs the model of a stage, before the stage has taken it."""
    if awaited := ParentWeights.awaited_by(run):
        raise BadInput(
            f"{run.root} has no weights yet. Its job takes them from {awaited.run.root}."
        )

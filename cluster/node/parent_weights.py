"""Adding a parent's weights to a stage's model, before the stage's first attempt.

A checkpoint must be converted, and an adapter merged. That needs torch and may take minutes, so the
first node's agent leaves it to a process.
"""

import subprocess
import sys
from pathlib import Path

from ...config.errors import BadInput, Fatal
from ...models.files import freeze_weights, parts_of, weights_in
from ...protocol import files
from ...protocol.clock import awake_time
from ...protocol.provenance import STAGES
from ...protocol.run.directory import Run
from ...protocol.run.file_facts import Listing, survey
from ...protocol.run.parts import model_of
from ...protocol.run.stages import ParentWeights
from ...protocol.run.submission import Submission
from ...protocol.weights.manifest import remove_sealed
from ...runtime.children import become_child, python_command, start_child
from .child import tail

_LEAST_PARAMETERS_PER_SECOND = 1e7


class Handover:
    """The agent's side. It does nothing for a run that has its weights."""

    def __init__(self, run: Run, submission: Submission) -> None:
        self._run, self._submission = run, submission
        self._log = submission.folder / "parent-weights.log"
        self._process: subprocess.Popen[bytes] | None = None
        self._deadline = 0.0

    def is_done(self) -> bool:
        """Start the process if it is needed. Raises Fatal if the weights cannot be had."""
        if self._process is None:
            if (weights := ParentWeights.awaited_by(self._run)) is None:
                return True
            if not weights.are_saved():
                raise Fatal(_why_not_saved(weights))
            self._process = self._start()
        if (status := self._process.poll()) is None and awake_time() > self._deadline:
            raise Fatal(f"taking the parent's weights has hung:\n{tail(self._log)}")
        if status:
            raise Fatal(f"cannot take the parent's weights (status {status}):\n{tail(self._log)}")
        return status == 0

    def _start(self) -> subprocess.Popen[bytes]:
        seconds = self._run.facts.parameters / _LEAST_PARAMETERS_PER_SECOND
        self._deadline = (
            awake_time() + self._submission.config.cluster.start_timeout_seconds + seconds
        )
        command = python_command("cluster.node.parent_weights", self._run.root)
        with self._log.open("wb") as log:
            return start_child(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def _why_not_saved(weights: ParentWeights) -> str:
    parent = f"its parent {weights.run.root}"
    if weights.is_gone():
        return f"{parent} has been moved or deleted, or this node cannot see it"
    ending = weights.run.submissions()[-1].ending()
    if ending and ending.state == "completed":
        return f"{parent} has no checkpoint of step {weights.known_step()}"
    how = f"has {ending.state}" if ending else "was cancelled or killed"
    cause = f" The parent's error:\n{ending.error}" if ending and ending.error else ""
    return f"{parent} {how} before its end. Resume it, and then this run.{cause}"


def take_weights(stage: Run) -> None:
    """The model's manifest comes last, so a process that is killed leaves the stage as it was."""
    weights, model = ParentWeights.awaited_by(stage), model_of(stage)
    assert weights is not None
    for path in weights_in(stage.model):
        files.delete(stage.model / path)
    weights.record_in(stage)
    linked = Listing()
    if export := weights.export():
        indexes = (export / path for path in weights_in(export) if path.suffix == ".json")
        for path in (*indexes, *export.glob(STAGES)):
            files.copy(path, stage.model / path.relative_to(export))
        linked = freeze_weights(export, stage.model)
    else:
        _convert(weights, stage)
    known = model.listing | linked
    added = survey(stage.model, known)
    for folder in (*parts_of(stage.model), stage.model):
        files.sync_folder(folder)
    model.record(known | added)
    remove_sealed(stage.held)


def _convert(weights: ParentWeights, stage: Run) -> None:
    """The stage keeps its own config and tokenizer, since its rows were prepared with them."""
    from ...models.card import write_stages
    from ...models.trained_weights import trained_weights

    if (checkpoint := weights.checkpoint()) is None:
        raise Fatal(f"{weights.run.root} has just pruned step {weights.known_step()}")
    for left_by_a_kill in stage.root.glob(".model.*"):
        files.remove(left_by_a_kill)
    files.create_folder(staging := files.hidden_name(stage.model))
    try:
        trained = trained_weights(weights.run.first_config())
        trained.export(weights.run, checkpoint, staging, merge=True, quantized=False)
        write_stages(weights.run, checkpoint, stage.model)
        for path in weights_in(staging):
            files.rename(staging / path, stage.model / path)
    finally:
        files.remove(staging)


if __name__ == "__main__":
    become_child()
    try:
        take_weights(Run(Path(sys.argv[1])))
    except (files.Damaged, Fatal, BadInput) as error:
        sys.exit(str(error))

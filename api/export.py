"""Writing one of a run's checkpoints as a model in Hugging Face's format, in a side job."""

import os
import secrets
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..cluster.backends.base import JobStatus
from ..config.errors import BadInput
from ..config.schema import LaterJob
from ..models.tensors.headers import is_quantized
from ..models.trained_weights import needs_model_to_export
from ..protocol import files
from ..protocol.run.access import as_private_as
from ..protocol.run.directory import Run
from ..protocol.run.parts import model_of
from ..protocol.run.side import SideFolder
from .login_node import repair, side_jobs
from .login_node.sources import keep_private

# The task writes into a hidden folder within `out`, and moves the files up once all are whole.
_STAGING = ".slurmrl-export-"


def export(
    run: Run,
    out: Path,
    overrides: Sequence[str] = (),
    step: str = "last",
    merge: bool = False,
    quantized: bool = False,
) -> SideFolder:
    """Start an export into a new or empty folder. On the local back end, this waits for its end.

    With `merge`, an adapter is folded into the model. With `quantized` it is too, and a model that
    came in FP8 or MXFP4 is written so again. `report` tells whether the export succeeded.
    """
    out = Path(os.path.abspath(out))
    repair.restore_records(run)
    run = run.as_of_now()
    config, _ = side_jobs.configure(run, LaterJob.EXPORT, overrides)
    if len(chosen := side_jobs.choose_checkpoints(run, step, "--step")) > 1:
        raise BadInput(f"--step takes one step, not {step!r}")
    if 0 in chosen or quantized or needs_model_to_export(run, merge):
        model_of(run).require()
    if quantized and not is_quantized(run.model):
        raise BadInput("--quantized writes a model's own format, and this one is not quantized")
    data = (run.root / name for name in run.data_submissions())
    reserved = (run.model, *data, run.weights, run.checkpoints, run.requests, run.export)
    if any(out.resolve().is_relative_to(folder.resolve()) for folder in reserved):
        raise BadInput(f"{out} belongs to the run itself. Choose another folder.")
    if os.path.lexists(out) and (not out.is_dir() or files.list_names(out)):
        raise BadInput(f"{out} exists, and is not an empty folder")
    created = [folder for folder in (out, *out.parents) if not os.path.lexists(folder)]
    abandoned = list(out.glob(f"{_STAGING}*"))
    staging = out / f"{_STAGING}{secrets.token_hex(4)}"
    try:
        staging.mkdir(parents=True)
    except OSError as error:
        raise BadInput(f"cannot write to {out}: {error.strerror}") from None
    try:
        keep_private(out, [run.root])
        beside = out.with_name(f".{out.name}.jobs")
        with side_jobs.new_folder(run, "exports", beside) as side, as_private_as(out):
            side_jobs.hold_checkpoints(side, step, "--step")
            side_jobs.launch(side, config, "export", [run.root, out], staging, merge, quantized)
    except BaseException:
        files.remove(staging)
        for folder in created:
            with suppress(OSError):
                folder.rmdir()
        raise
    for folder in abandoned:
        files.remove(folder)
    return side


def report(side: SideFolder, wait: bool = False) -> JobStatus:
    """Return how an export stands, with `wait` once it has ended."""
    return side_jobs.task_statuses(side, wait)[0]

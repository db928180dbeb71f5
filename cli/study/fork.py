"""`fork`: a new run that branches off another at one of its steps."""

from pathlib import Path
from typing import Annotated

import typer

from ...api.study.fork import fork as start_fork
from ...config.errors import BadInput
from ...config.schema import ROOT
from ...protocol.run.directory import Run
from ..control import RefreshCode, RefreshData, Wait, accompany
from ..flags import with_slurm_flags
from ..options import Overrides, RunDir


@with_slurm_flags
def fork(
    run_dir: RunDir,
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The fork's run directory.")],
    overrides: Overrides = None,
    step: Annotated[
        int | None,
        typer.Option(min=0, help="Default: the newest checkpoint. 0 repeats the run."),
    ] = None,
    wait: Wait = False,
    refresh_code: RefreshCode = False,
    refresh_data: RefreshData = False,
) -> None:
    """Branch a run at a checkpoint, onto other data, rewards or settings."""
    if "=" in str(new) and str(new).partition("=")[0].partition(".")[0] in ROOT.fields:
        raise BadInput(f"{new} is an override. Write: dispatch_job fork RUN NEW [key=value ...]")
    parent = Run.open(run_dir)
    accompany(*start_fork(parent, new, overrides or [], step, refresh_code, refresh_data), wait)

"""Calls Slurm's commands, in an environment that cannot mislead them."""

import os
import re
import subprocess
from collections.abc import Collection
from pathlib import Path

from ....config.errors import BadInput

# The directives whose SBATCH_* variable has a different name.
_VARIABLES = {"time": "timelimit", "mem": "mem_per_node", "array": "array_inx"}
_FINDS_CONTROLLER = ("SLURM_CONF", "SLURM_CONF_SERVER")  # the second where Slurm is configless
_SCRUBBED_PREFIXES = ("SLURM_", "SRUN_", "SQUEUE_", "SCANCEL_")
_NO_ANSWER = "Unable to contact slurm controller|Socket timed out|configuration source"


class NoAnswer(BadInput):
    """Slurm could not be reached, so it has neither accepted nor refused the job."""


def sbatch(
    flag: str, script: Path, timeout: float | None = None
) -> subprocess.CompletedProcess[str]:
    """Hand sbatch a script, and raise `BadInput` unless it is accepted."""
    named = re.findall(r"^#SBATCH --([a-z-]+)", script.read_text("utf-8"), re.MULTILINE)
    try:
        result = call("sbatch", flag, str(script), timeout=timeout, directives=named)
    except subprocess.TimeoutExpired:
        raise NoAnswer(f"Slurm did not answer within {timeout} s") from None
    if result.returncode and re.search(_NO_ANSWER, result.stderr):
        raise NoAnswer(f"Slurm does not answer: {result.stderr.strip().splitlines()[-1]}")
    if result.returncode:
        raise BadInput(f"Slurm refused the job:\n{result.stderr.strip()}")
    return result


def ask(*command: str, timeout: float = 30) -> str:
    """Return a command's output, or an empty string if it is missing, fails or hangs."""
    try:
        result = call(*command, timeout=timeout)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return "" if result.returncode else result.stdout


def call(
    *command: str, timeout: float | None = None, directives: Collection[str] = ()
) -> subprocess.CompletedProcess[str]:
    """Run one of Slurm's commands, and capture its output."""
    scrubbed = environment(directives)
    return subprocess.run(
        command, env=scrubbed, capture_output=True, errors="surrogateescape", timeout=timeout
    )


def on_cluster(name: str | None) -> list[str]:
    """Return the option that sends a command to another cluster than the default one."""
    return [f"--clusters={name}"] if name else []


def environment(directives: Collection[str] = ()) -> dict[str, str]:
    """Return this process's environment without the variables that would mislead Slurm.

    A surrounding job's variables would leak into the new job, squeue's would filter its answer,
    and sbatch's would override the script's `directives`.
    """
    overriding = {f"SBATCH_{_VARIABLES.get(n, n).upper().replace('-', '_')}" for n in directives}
    return {
        name: value
        for name, value in os.environ.items()
        if name in _FINDS_CONTROLLER or not name.startswith(_SCRUBBED_PREFIXES)
        if name not in overriding
    }

"""The local backend: the same agents as under Slurm, as children of the command."""

import os
import subprocess

from ...config.errors import BadInput
from ...config.schema import Config
from ...protocol.run.access import as_private_as
from ...protocol.run.directory import Run
from ...protocol.run.submission import Ending, Submission
from ..node.child import tail
from ..node.environment import visible_gpus
from ..plan.placement import make_plan, node_count
from .slurm.script import MAX_STILLBORN, agent_command


def fit_to_machine(config: Config) -> Config:
    """Each of the plan's nodes becomes a slice of this machine."""
    available, nodes = len(visible_gpus()), node_count(config)
    if config.cluster.gpus_per_node is None:
        gpus = max(1, available // nodes) if available else 0
        config = config.with_derived({"cluster.gpus_per_node": gpus})
    if (needed := nodes * (config.cluster.gpus_per_node or 0)) > available:
        raise BadInput(
            f"the plan needs {needed} GPUs ({nodes} x cluster.gpus_per_node), but this machine "
            f"shows {available}. Use cluster.backend=slurm, or cluster.gpus_per_node=0 for CPUs."
        )
    return config


class LocalJob:
    """Stands in for the batch script: it launches again until the run has an ending."""

    def __init__(self, run: Run, submission: Submission) -> None:
        self._run, self._submission = run, submission
        self._log = submission.folder / "local.log"
        self._launches = 0
        self._keepers: list[subprocess.Popen[bytes]] = []

    def is_alive(self) -> bool:
        if self._keepers and self._keepers[0].poll() is not None:
            for keeper in self._keepers[1:]:
                keeper.terminate()
        if any(keeper.poll() is None for keeper in self._keepers):
            return True
        if self._submission.ending():
            return False
        if self._launches - len(self._submission.marked("began")) >= MAX_STILLBORN:
            self._submission.end(Ending("failed", f"no agent starts:\n{tail(self._log)}"))
            return False
        self._launch()
        return True

    def _launch(self) -> None:
        config, gpus = self._submission.config, visible_gpus()
        plan, self._launches = make_plan(config), self._launches + 1
        command = [*agent_command(self._run, self._submission), f"--launch=local-{self._launches}"]
        self._keepers = []
        with as_private_as(self._run.root), self._log.open("ab") as log:
            for index in range(len(plan.nodes)):
                own = ",".join(gpus[index * plan.gpus_per_node :][: plan.gpus_per_node])
                keeper = subprocess.Popen(
                    [*command, f"--node={index}"],
                    env={**os.environ, "CUDA_VISIBLE_DEVICES": own, **config.cluster.env},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,  # Ctrl-C is for the command, which asks for a stop
                )
                self._keepers.append(keeper)

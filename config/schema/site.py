"""The `cluster` and `tracking` sections, which are the two that a profile may hold."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from .keys import FORK, PER_NODE, Bounds


@dataclass(frozen=True)
class Container:
    """The image that a Slurm job runs in."""

    image: str | None = None
    """A `.sqsh` or `.sif` file. With nodes online, pyxis and Apptainer take `docker://...`."""
    runtime: Literal["auto", "pyxis", "enroot", "apptainer"] = "auto"
    """`auto` is Apptainer for a `.sif`, else the first of the three that the login node has."""
    mounts: list[str] = field(default_factory=list)
    """More folders to mount, each `PATH`, `PATH:INSIDE` or `PATH:INSIDE:ro`."""
    python: str = "python3"
    """The image's Python, which must have slurmrl's dependencies."""
    options: list[str] = field(default_factory=list)
    """More arguments for `srun`, `enroot start` or `apptainer exec`, such as `[--rocm]`."""


@dataclass(frozen=True)
class Cluster:
    """Where the job runs, what it asks for, and how long it waits for a fault to pass."""

    backend: Literal["auto", "slurm", "local"] = "auto"
    """`auto` is Slurm where `sbatch` exists, or where the config asks for GPUs or a partition that
    this machine cannot stand in for. Otherwise it is this machine."""
    placement: Literal["separate", "colocate", "shared"] | None = None
    """Roles have their own nodes, their own GPUs on every node, or the same GPUs.
    Default: `separate` if `rollout.nodes` is given, else `shared`."""
    gpus_per_node: Annotated[int | None, Bounds(ge=0, le=PER_NODE.le)] = None
    """0 runs on CPUs. Default: locally all GPUs; on Slurm the fewest that fit the placement."""
    rollout_gpus: Annotated[int | None, PER_NODE] = None
    """Under `colocate`, how many of a node's GPUs generate. Default: half."""
    gpu_type: str | None = None
    """Slurm's name for the kind of GPU, such as `h100`."""
    gpu_memory_gb: Annotated[float | None, Bounds(ge=1, le=4096, why="It is in GiB.")] = None
    """One GPU's memory in GiB, for the [memory plan](memory.md). Default: from
    `cluster.gpu_type`, or else from the GPU itself."""
    gpu_request: Literal["gres", "gpus-per-node", "none"] = "gres"
    """The directive that asks for GPUs. With `none`, they come with the node."""
    cpus_per_gpu: Annotated[int | None, Bounds(ge=1)] = 8
    """CPUs to ask for. A node without GPUs asks as for one. `null` leaves it to the site."""
    memory_gb_per_gpu: Annotated[int | None, Bounds(ge=1)] = 48
    """Host memory to ask for, in GiB. It is counted like `cluster.cpus_per_gpu`."""
    partition: str | None = None
    """Slurm's partition."""
    account: str | None = None
    """Slurm's account."""
    qos: str | None = None
    """Slurm's quality of service."""
    reservation: str | None = None
    """Slurm's reservation."""
    constraint: str | None = None
    """Features that the nodes must have, such as `ib&h100`."""
    exclusive: bool = False
    """Share no node with another job."""
    mail_user: str | None = None
    """Where Slurm sends mail."""
    mail_type: str | None = None
    """When Slurm sends mail. Default: `END,FAIL`, if `cluster.mail_user` is set."""
    time: str | None = None
    """One job's time limit, in any Slurm format or as `90m` or `4h`. The run may take many."""
    sbatch: dict[str, str | None] = field(default_factory=dict)
    """More directives, or others in place of ours: `{nice: 100, mem: 0}`.
    `true` gives a flag without a value, and `null` leaves a directive out."""
    env: dict[str, str] = field(default_factory=dict)
    """Variables for every process, besides those of your shell. Keep secrets in the shell."""
    setup: list[str] = field(default_factory=list)
    """Lines of bash that run before `srun`, outside any container, such as `module load cuda`."""
    template: str | None = None
    """A Jinja template of the batch script that [extends ours](sites.md#your-own-template)."""
    container: Container = field(default_factory=Container)
    compiler_cache_gb: Annotated[float, Bounds(ge=0, le=4096, why="It is in GiB.")] = 2.0
    """The most that [compiled kernels](starting.md#compiled-kernels) take in your cache folder,
    where they are kept for later jobs. With 0, none are read or written."""
    max_restarts: Annotated[int, Bounds(ge=0)] = 5
    """How often in a row the trainer, or a worker, restarts without progress."""
    hang_timeout_seconds: Annotated[float, Bounds(ge=1)] = 1800.0
    """A process that makes no progress for this long is restarted. Loading gets 600 s at least."""
    node_timeout_seconds: Annotated[float, Bounds(ge=1)] = 120.0
    """A node that is silent for this long counts as lost. Keep it above the filesystem's lag."""
    extra_idle_minutes: Annotated[float, Bounds(ge=0.01)] = 30.0
    """A node added by `scale` ends when the trainer has been away for this long."""

    @property
    def start_timeout_seconds(self) -> float:
        return max(self.hang_timeout_seconds, 600.0)

    @property
    def patience_seconds(self) -> float:
        """How long to wait for rollouts: time for a hung worker to be restarted and to deliver."""
        return 4 * self.start_timeout_seconds


@dataclass(frozen=True)
class Tracking:
    """What is recorded beside the metrics, and the tools that get a copy."""

    uri: str | None = None
    """An MLflow server that the nodes can reach. Without one, use `dispatch_job dashboard`."""
    send_samples: bool | None = None
    """Whether that server gets prompts, completions, images and the config's texts. Default: yes,
    unless it comes from a site's profile or the data is [private](privacy.md#private-files)."""
    experiment: Annotated[str | None, FORK] = None
    """MLflow's experiment, and W&B's group. Default: `name`."""
    wandb: str | None = None
    """A [W&B](tracking.md#weights--biases) `PROJECT` or `ENTITY/PROJECT` that gets the curves."""
    tensorboard: bool = False
    """Whether the job writes the curves for [TensorBoard](tracking.md#tensorboard)."""
    samples: str = "8"
    """How many training samples to keep per step, or `all`. Images and videos
    [thin out](previews.md#how-much-is-kept) in a long run."""
    profile_steps: Annotated[list[int], Bounds(ge=1)] = field(default_factory=list)
    """Steps of which the first rank and worker write a profiler's trace, such as `[3, 50]`."""

"""How a Slurm task reaches the job's Python: through the set-up lines, and into the container."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from ...config.errors import BadInput
from ...config.references import node_functions, split_step, user_file
from ...config.schema import Config
from ...protocol.run.directory import Run
from ..node.cache_archive import FOLDER_VARIABLE, cache_folder
from .runtimes import choose_runtime, docker_name, enroot_name, is_remote

_PACKAGES = (
    "api", "cli", "cluster", "config", "data", "episodes", "models", "protocol", "rewards",
    "rollout", "runtime", "templates", "tracking", "trainers",
)  # fmt: skip
# These describe the host's software, and would mislead the image's.
_HOST_ONLY = "PYTHONPATH PYTHONHOME VIRTUAL_ENV CONDA_PREFIX CC CXX CUDA_HOME"
# The job's value of these beats the image's. No secret may be among them: pyxis would have
# enroot write it to a file. It needs no naming, unless the image sets it too.
_JOB_WINS = "CUDA_VISIBLE_DEVICES,ROCR_VISIBLE_DEVICES"
# Commas and colons separate mounts. enroot reads them as fstab lines, which pyxis writes by bash.
_UNMOUNTABLE = {"apptainer": r'[,:"\\]', "enroot": r"[,:#\\]", "pyxis": r'[,:#\\"$`]'}
_SYSTEM = re.compile(r"/((bin|dev|etc|lib\w*|proc|sbin|sys|usr)(/.*)?|opt|root|var)?")


@dataclass(frozen=True)
class Entry:
    """The parts of a batch script that lead to the job's Python."""

    setup: list[str]
    """Lines of bash to run before srun."""
    python: str
    """Shell text to follow srun's own options. It ends in the interpreter."""


def freeze_package(folder: Path) -> None:
    """Copy slurmrl into `folder` for the job to run.

    An upgrade then cannot reach a queued job, and an image needs only the dependencies.
    """
    target = folder / "src" / "slurmrl"
    for name in _PACKAGES:
        source = Path(import_module(f"...{name}", __package__).__path__[0])
        ignore = shutil.ignore_patterns("__pycache__", ".*")
        shutil.copytree(source, target / name, ignore=ignore, copy_function=shutil.copyfile)
    for each in filter(Path.is_dir, target.rglob("*")):
        each.chmod(target.stat().st_mode)  # the original may be read-only, or more open
    (target / "__init__.py").touch()  # or it would merge with an installed slurmrl


def shared_folders(config: Config, run: Run) -> list[Path]:
    """Return the run's folder, and every other one where the user's code may look for files."""
    sources = [*config.data.train, *config.data.eval]
    files = [re.sub(r"[*?].*", "*", source.path) for source in sources]
    files += [user_file(fn) or "" for fn in node_functions(config).values()]
    earlier = run.submissions()
    cwd = Path(earlier[-1].origin.cwd) if earlier else Path.cwd()
    folders = [run.root, cwd, Path.cwd(), Path(split_step(config.model.path)[0])]
    return [p for p in (*folders, *(Path(f).parent for f in files if f)) if p.is_absolute()]


def kernel_folder(config: Config) -> Path | None:
    """Return the folder for compiled kernels that the job's container should mount, if any."""
    cluster = config.cluster
    folder = cache_folder({**os.environ, **cluster.env})
    if not (folder and cluster.container.image and cluster.compiler_cache_gb):
        return None
    return None if _unmountable(choose_runtime(cluster.container), str(folder)) else folder


def create_kernel_folder(config: Config) -> None:
    """The login node makes it, so that a batch host which finds it knows it to be shared."""
    if folder := kernel_folder(config):
        with suppress(OSError):  # the job does without
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)


def make_entry(
    config: Config, folder: Path, shared: Sequence[Path], gpus: int, kernels: Path | None = None
) -> Entry:
    """Plan how a task starts the copy of slurmrl that `freeze_package` put in `folder`.

    A container mounts those of the `shared` folders that exist when it starts, and works in the
    first. Only a run's batch script can mount `kernels`.
    """
    cluster, source = config.cluster, folder / "src"
    if ":" in str(source):
        raise BadInput(f"run_dir: Python cannot import from a path with a colon, as in {folder}")
    setup = [
        f"{{ {line.strip()}\n}} || {{ echo 'cluster.setup.{index} failed' >&2; exit 1; }}"
        for index, line in enumerate(cluster.setup)
        if any(each.strip()[:1] not in ("", "#") for each in line.splitlines())
    ]
    frozen = ["sh", "-c", 'PYTHONPATH=$0${PYTHONPATH:+:$PYTHONPATH} exec "$@"', str(source)]
    if not cluster.container.image:
        setup += [f"export {name}={shlex.quote(value)}" for name, value in cluster.env.items()]
        return Entry(setup, shlex.join([*frozen, sys.executable]))
    runtime = choose_runtime(cluster.container)
    setup += [f"unset {_HOST_ONLY}", *_mount_lines(config, runtime, shared)]
    # As arguments, which every runtime passes on untouched. Their own options for it do not.
    variables = [f"{name}={value}" for name, value in cluster.env.items()]
    if kernels:
        # Not after a launch that failed to start, perhaps because one node lacks the folder.
        test = f"(($(count 'stillborn-*') == 0)) && timeout 10 test -d {shlex.quote(str(kernels))}"
        setup.append(f"{test} && mounts+={shlex.quote(f',{kernels}:{kernels}')}")
        variables.append(f"{FOLDER_VARIABLE}={kernels}")
    inside = ["env", "PYTHONNOUSERSITE=1", *variables, *frozen, cluster.container.python]
    return Entry(
        setup, f"{_runtime(config, runtime, source, shared[0], gpus)} {shlex.join(inside)}"
    )


def _runtime(config: Config, runtime: str, source: Path, workdir: Path, gpus: int) -> str:
    """The words that make srun enter the container, with the mounts in `$mounts`."""
    image, options = config.cluster.container.image or "", config.cluster.container.options
    if runtime == "pyxis":
        words = [
            f"--container-image={enroot_name(image) if is_remote(image) else image}",
            f"--container-workdir={workdir}",
            f"--container-env={_JOB_WINS}",
            "--container-writable",  # libraries keep caches in the home folder
            "--no-container-mount-home",
            "--no-container-entrypoint",
        ]
        return f'--container-mounts="$mounts" {shlex.join([*words, *options])}'
    if runtime == "enroot":
        script = source / "slurmrl/templates/enroot.sh"
        words = [image, _JOB_WINS, str(workdir), *options, "--"]
        return f'bash {shlex.quote(str(script))} "$mounts" {shlex.join(words)}'
    if is_remote(image) and "#" in image:
        image = f"docker://{docker_name(image)}"
    devices = ["--nv"] if gpus and not {"--rocm", "--nvccli"} & set(options) else []
    words = ["--no-eval", f"--pwd={workdir}", *devices, *options, image]
    return f'apptainer exec --bind "$mounts" {shlex.join(words)}'


def _mount_lines(config: Config, runtime: str, shared: Sequence[Path]) -> list[str]:
    """Lines of bash that set `$mounts` to the user's mounts and the outermost `shared` folders."""
    listed = [mount.split(":") for mount in config.cluster.container.mounts]
    named = [(f"cluster.container.mounts.{i}", p) for i, mount in enumerate(listed) for p in mount]
    given = [Path(source) for source, inside, *mode in listed if source == inside and not mode]
    wanted = [p for p in dict.fromkeys(shared) if p == shared[0] or not _SYSTEM.fullmatch(str(p))]
    outer = [p for p in wanted if not any(o in p.parents for o in wanted)]
    outer = [p for p in outer if not any(p.is_relative_to(each) for each in given)]
    named += [("run_dir", str(shared[0])), *(("a folder of the run", str(p)) for p in outer)]
    for key, path in named:
        if found := _unmountable(runtime, path):
            raise BadInput(f"{key}: {runtime} cannot mount {path}, because of the {found!r}")
    # Outer folders first, or they would hide what is mounted within them.
    mounts = sorted([*listed, *([str(p), str(p)] for p in outer)], key=lambda each: len(each[1]))
    lines = ["mounts="]
    for mount in mounts:
        # The run has copies of what it needs from the others, and must outlive their removal.
        test = "" if mount in listed else f"[[ -d {shlex.quote(mount[0])} ]] && "
        lines.append(f"{test}mounts+={shlex.quote(',' + ':'.join(mount))}")
    return [*lines, "mounts=${mounts#,}"]


def _unmountable(runtime: str, path: str) -> str | None:
    """Return a character of the path that the runtime cannot mount, if it has one."""
    found = re.search(rf"{_UNMOUNTABLE[runtime]}|[\x00-\x1f]", path)
    return found[0] if found else None

"""What the login node can tell about `cluster.container`."""

import os
import re
import shutil
from typing import Literal

from ...config.errors import BadInput
from ...config.schema import Container
from ...runtime.children import output_of

Runtime = Literal["pyxis", "enroot", "apptainer"]
_HAS_MODULE = "import importlib.util as u, sys; print(bool(u.find_spec(sys.argv[1])))"


def is_remote(image: str) -> bool:
    return not os.path.isabs(image)  # loading has made every file's path absolute


def docker_name(image: str) -> str:
    """Spell a name as REGISTRY/IMAGE. It may come with docker://, or as REGISTRY#IMAGE."""
    return image.removeprefix("docker://").replace("#", "/", 1)


def enroot_name(image: str) -> str:
    """Spell a name as REGISTRY#IMAGE, the one form that every version of enroot reads."""
    return re.sub(r"^([^/#]*[.:][^/#]*|localhost)/", r"\1#", image.removeprefix("docker://"))


def choose_runtime(container: Container) -> Runtime:
    """The runtime that the config names, or the one that `auto` stands for here."""
    if container.runtime != "auto":
        return container.runtime
    if (container.image or "").endswith(".sif") or os.path.isdir(container.image or ""):
        return "apptainer"
    return next(iter(installed_runtimes()), "pyxis")


def installed_runtimes() -> list[Runtime]:
    names: list[Runtime] = ["pyxis", "enroot", "apptainer"]
    return [name for name in names if (_has_pyxis() if name == "pyxis" else shutil.which(name))]


def check_container(container: Container) -> None:
    """Refuse an image that is missing or that its runtime cannot read, and missing mounts."""
    if not (image := container.image):
        return
    runtime = choose_runtime(container)
    advice = "`dispatch_job image import` makes a .sqsh or a .sif."
    if is_remote(image):
        if runtime == "enroot":
            raise BadInput(f"cluster.container.image: enroot needs a file, not {image}. {advice}")
    elif not os.path.exists(image):
        raise BadInput(f"cluster.container.image: there is no file {image}. {advice}")
    elif runtime != "apptainer" and not _is_squashfs(image):
        raise BadInput(f"cluster.container.image: {runtime} needs a .sqsh, not {image}. {advice}")
    for index, mount in enumerate(container.mounts):
        if not os.path.exists(source := mount.partition(":")[0]):
            raise BadInput(f"cluster.container.mounts.{index}: there is no {source}")


def check_runtime(container: Container) -> None:
    """Refuse pyxis if srun lacks that plugin. The other runtimes may be on the nodes alone."""
    if container.image and choose_runtime(container) == "pyxis" and not _has_pyxis():
        raise BadInput(
            "cluster.container.runtime: this cluster's srun has no pyxis. "
            "Set it to enroot or apptainer, whichever the compute nodes have."
        )


def image_has_module(container: Container, module: str) -> bool | None:
    """Whether the image's Python finds `module`. None if this machine cannot tell quickly."""
    image = container.image or ""
    if is_remote(image) or choose_runtime(container) != "apptainer":
        return None
    command = ["apptainer", "exec", "--cleanenv", *container.options, image, container.python]
    answer = output_of(*command, "-s", "-c", _HAS_MODULE, module.partition(".")[0], timeout=60)
    return {"True": True, "False": False}.get(answer.strip())


def _has_pyxis() -> bool:
    return "--container-image" in output_of("srun", "--help", timeout=60)


def _is_squashfs(image: str) -> bool:
    try:
        with open(image, "rb") as file:
            return file.read(4) == b"hsqs"
    except OSError as error:
        raise BadInput(f"cluster.container.image: cannot read {image}: {error.strerror}") from None

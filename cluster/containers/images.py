"""Making a .sqsh or a .sif, with whichever container tool this machine has."""

import os
import re
import shutil
import tempfile
from pathlib import Path

from ...config.errors import BadInput, suggest
from ...protocol.run.access import find_barriers
from .recipes import Dockerfile, Recipe
from .runtimes import docker_name, enroot_name
from .unpacked import UnpackedImage, apptainer_source

TOOLS = ("enroot", "apptainer", "podman", "docker")
_DOCKERFILE_BUILDERS = ("podman", "docker")
_READERS = {".sqsh": ("enroot", "apptainer"), ".sif": ("apptainer",), ".tar": ("apptainer",)}
_WITHOUT_A_BUILDER = (
    " With Apptainer alone, write a definition file for `apptainer build`. With enroot alone, "
    "change an image under `enroot start --root --rw`, and save it with `enroot export`."
)


def make_image(
    source: str, out: Path, recipe: Recipe | Dockerfile | None = None, tool: str | None = None
) -> str:
    """Write `source`, with any recipe built on it, to `out`. Returns the tool that was used.

    `source` is a file, or a name in a registry. `out` appears whole or not at all.
    """
    out = out.absolute()
    if out.suffix not in (".sqsh", ".sif"):
        raise BadInput(f"{out} must end in .sqsh (for any runtime) or .sif (for Apptainer)")
    if os.path.lexists(out):
        raise BadInput(f"{out} exists, and a queued job may need it. Choose another name.")
    if not (out.parent.is_dir() and os.access(out.parent, os.W_OK)):
        raise BadInput(f"there is no folder {out.parent} that you can write to")
    origin = _locate(source)
    tool = _choose_tool(origin, out, recipe, tool)
    # The image is as private as the user's files that may be in it. They are listed first,
    # because our private scratch folder may come to lie among them.
    sources = [origin] if isinstance(origin, Path) else []
    if isinstance(recipe, Dockerfile):
        sources += recipe.context.rglob("*")
    with _scratch(None) as work, _scratch(out.parent) as beside:
        image, partial = UnpackedImage(tool, Path(work)), Path(beside, out.name)
        if not recipe and (tool, out.suffix) == ("apptainer", ".sif"):
            image.call("apptainer", "build", partial, apptainer_source(origin))
        elif not recipe and (tool, out.suffix) == ("enroot", ".sqsh") and isinstance(origin, str):
            image.call("enroot", "import", "--output", partial, f"docker://{enroot_name(origin)}")
        elif tool in _DOCKERFILE_BUILDERS:
            image.export(str(origin), recipe)
            image.pack(partial)
        else:
            image.unpack(origin)
            if isinstance(recipe, Recipe):
                image.install(recipe)
            image.pack(partial)
        partial.chmod(partial.stat().st_mode & ~sum(find_barriers(partial, sources)))
        partial.rename(out)
    return tool


def _locate(source: str) -> Path | str:
    """A Path for an image file, or else the image's name in its registry."""
    if source.endswith(tuple(_READERS)):
        if not os.path.isfile(source):
            raise BadInput(f"there is no file {source}")
        return Path(source).absolute()
    name = docker_name(source)
    if re.match(r"[^/]*:[^/]*@(?!sha256:)", name):
        raise BadInput("the image's name holds a password. Log in with the container tool instead.")
    if not re.fullmatch(r"[\w$][\w.:@/${}-]*", name) or "://" in name:
        raise BadInput(
            f"{source!r} is neither an image's name, as in docker://vllm/vllm-openai:v0.31.0, "
            f"nor a file that ends in {', '.join(_READERS)}"
        )
    return name


def _choose_tool(
    origin: Path | str, out: Path, recipe: Recipe | Dockerfile | None, wanted: str | None
) -> str:
    """The first installed tool that can do the job, or the `wanted` one if it can."""
    if wanted and wanted not in TOOLS:
        raise BadInput(f"--tool: unknown tool {wanted!r}. {suggest(wanted, TOOLS)}")
    able, task = [*TOOLS], f"fetching {origin}"
    if isinstance(origin, Path):
        able, task = [*_READERS[origin.suffix]], f"reading {origin}"
    advice = ""
    if isinstance(recipe, Dockerfile):
        able, task, advice = [*_DOCKERFILE_BUILDERS], "building a Dockerfile", _WITHOUT_A_BUILDER
        if isinstance(origin, Path):
            raise BadInput(
                f"{task} needs podman or docker, which cannot start from {origin}.{advice}"
            )
    if wanted and wanted not in able:
        raise BadInput(f"{task} needs {' or '.join(able)}, not {wanted}.{advice}")
    if out.suffix == ".sif":
        able.sort(key=lambda name: name != "apptainer")
    choices = [wanted] if wanted else able
    packer = "apptainer" if out.suffix == ".sif" else "mksquashfs"
    for what, names, more in ((task, choices, advice), (f"writing a {out.suffix}", [packer], "")):
        if not any(map(shutil.which, names)):
            raise BadInput(
                f"{what} needs {' or '.join(names)} on the PATH. Try `module avail`, or a "
                f"compute node; or make the image on another machine, and copy it here.{more}"
            )
    return next(filter(shutil.which, choices))


def _scratch(parent: Path | None) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory("", ".slurmrl-", parent, ignore_cleanup_errors=True)

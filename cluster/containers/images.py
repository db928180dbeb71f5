"""Making a .sqsh or a .sif, with whichever container tool this machine has.

Each tool can unpack an image into a folder. A recipe's steps run in that, and it is packed again.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ...config.errors import BadInput, Fatal, suggest
from ...protocol.run.access import find_barriers
from .recipes import Recipe, Step
from .runtimes import docker_name, enroot_name

TOOLS = ("enroot", "apptainer", "podman", "docker")
_ENGINES = ("podman", "docker")
_READERS = {".sqsh": ("enroot", "apptainer"), ".sif": ("apptainer",), ".tar": ("apptainer",)}
# Where each runtime looks for the image's variables.
_ENROOT_ENV, _APPTAINER_ENV = "etc/environment", ".singularity.d/env/10-docker2singularity.sh"
_EXPORT = re.compile(r'^export (\w+)="(?:\$\{\1:-"(.*)"\}|(.*))"$', re.M)
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def make_image(
    source: str, out: Path, recipe: Recipe | None = None, tool: str | None = None
) -> str:
    """`source` is a file, or a name in a registry. Returns the tool that was used."""
    out = out.absolute()
    if out.suffix not in (".sqsh", ".sif"):
        raise BadInput(f"{out} must end in .sqsh (for any runtime) or .sif (for Apptainer)")
    if os.path.lexists(out):
        raise BadInput(f"{out} exists, and a queued job may need it. Choose another name.")
    if not (out.parent.is_dir() and os.access(out.parent, os.W_OK)):
        raise BadInput(f"there is no folder {out.parent} that you can write to")
    origin = _locate(source)
    tool = _choose_tool(origin, out, recipe, tool)
    with _scratch(None) as work, _scratch(out.parent) as beside:
        image, partial = _Image(tool, work), beside / out.name
        if not recipe and (tool, out.suffix) == ("apptainer", ".sif"):
            image.call("apptainer", "build", partial, _for_apptainer(origin))
        elif not recipe and (tool, out.suffix) == ("enroot", ".sqsh") and isinstance(origin, str):
            image.call("enroot", "import", "--output", partial, f"docker://{enroot_name(origin)}")
        else:
            image.fill(origin, recipe)
            image.pack(partial)
        sources = [
            *([origin] if isinstance(origin, Path) else []),
            *(recipe.files() if recipe else []),
        ]
        partial.chmod(partial.stat().st_mode & ~sum(find_barriers(partial, sources)))
        partial.rename(out)
    return tool


def _locate(source: str) -> Path | str:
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


def _choose_tool(origin: Path | str, out: Path, recipe: Recipe | None, wanted: str | None) -> str:
    if wanted and wanted not in TOOLS:
        raise BadInput(f"--tool: unknown tool {wanted!r}. {suggest(wanted, TOOLS)}")
    able, task = [*TOOLS], f"fetching {origin}"
    if isinstance(origin, Path):
        able, task = [*_READERS[origin.suffix]], f"reading {origin}"
    if recipe and (step := recipe.hard_step()):
        able, task = [*_ENGINES], f"{recipe.path}, line {step.line}: this {step.verb}"
        if isinstance(origin, Path):
            raise BadInput(f"{task} needs podman or docker, which cannot start from {origin}")
    if wanted and wanted not in able:
        raise BadInput(f"{task} needs {' or '.join(able)}, not {wanted}")
    if out.suffix == ".sif":
        able.sort(key=lambda name: name != "apptainer")
    choices = [wanted] if wanted else able
    packer = "apptainer" if out.suffix == ".sif" else "mksquashfs"
    for what, names in ((task, choices), (f"writing a {out.suffix}", [packer])):
        if not any(map(shutil.which, names)):
            raise BadInput(
                f"{what} needs {' or '.join(names)} on the PATH. Try `module avail`, or a "
                "compute node; or make the image on another machine, and copy it here."
            )
    return next(filter(shutil.which, choices))


def _for_apptainer(origin: Path | str) -> str:
    if isinstance(origin, str):
        return f"docker://{origin}"
    return f"docker-archive:{origin}" if origin.suffix == ".tar" else str(origin)


@contextmanager
def _scratch(parent: Path | None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory("", ".slurmrl-", parent, ignore_cleanup_errors=True) as name:
        yield Path(name)


class _Image:
    """An unpacked image, and its variables."""

    def __init__(self, tool: str, work: Path) -> None:
        self._tool, self._work, self._root = tool, work, work / "root"
        self._variables = {"PATH": _PATH}

    def call(self, *command: object, what: str = "", **options: Any) -> Any:
        words = [str(word) for word in command]
        env = os.environ | {"ENROOT_DATA_PATH": str(self._work), "ENROOT_MOUNT_HOME": "n"}
        if words[:2] == ["enroot", "start"]:
            env["NVIDIA_VISIBLE_DEVICES"] = "void"  # this machine may have no driver to bring in
        done = subprocess.run(words, env=env, **{"stdout": sys.stderr.fileno(), **options})
        if done.returncode:
            what = what or f"`{shlex.join(words)}`"
            raise Fatal(f"{what} failed with status {done.returncode}. No image was written.")
        return done.stdout

    def fill(self, origin: Path | str, recipe: Recipe | None) -> None:
        if self._tool in _ENGINES:
            self._export(str(origin), recipe)
            return
        if self._tool == "apptainer":
            source = _for_apptainer(origin)
            self.call("apptainer", "build", "--sandbox", "--fix-perms", self._root, source)
        else:
            file = origin if isinstance(origin, Path) else self._work / "base.sqsh"
            if isinstance(origin, str):
                self.call("enroot", "import", "--output", file, f"docker://{enroot_name(origin)}")
            self.call("enroot", "create", "--name", self._root.name, file)
        self._read_variables()
        if recipe:
            for step in recipe.steps:
                self._apply(recipe, step)

    def pack(self, target: Path) -> None:
        """The variables go where each runtime looks, so that any of them can run the result."""
        pairs = self._variables.items()
        self._inside(_ENROOT_ENV).write_text("".join(f"{name}={text}\n" for name, text in pairs))
        with self._inside(_APPTAINER_ENV).open("w") as file:
            for name, text in pairs:
                quoted = re.sub(r'([\\"$`])', r"\\\1", text)
                value = quoted if name == "PATH" else f'${{{name}:-"{quoted}"}}'
                file.write(f'export {name}="{value}"\n')
        if target.suffix == ".sif":
            self.call("apptainer", "build", target, self._root)
        else:
            self.call("mksquashfs", self._root, target, "-all-root", "-no-xattrs", "-quiet")

    def _export(self, name: str, recipe: Recipe | None) -> None:
        tool, own = self._tool, self._work.name.strip("._").replace("_", "0") + "0"
        try:
            if recipe:
                (file := self._work / "Dockerfile").write_text(recipe.on_base(name))
                self.call(tool, "build", "--file", file, "--tag", name := own, recipe.path.parent)
            self.call(tool, "create", "--name", own, name, "true")
            self.call(tool, "export", "--output", archive := self._work / "root.tar", own)
            inspect = [tool, "image", "inspect", "--format={{json .Config.Env}}", name]
            pairs = json.loads(self.call(*inspect, stdout=subprocess.PIPE)) or []
        finally:
            for command in (["rm", own], ["rmi", own])[: 1 + bool(recipe)]:
                subprocess.run([tool, *command], capture_output=True)
        self._root.mkdir()
        self.call("tar", "-xpf", archive, "-C", self._root, "--anchored", "--exclude=dev/*")
        self.call("chmod", "-R", "u+rwX", self._root)
        self._variables |= dict(pair.partition("=")[::2] for pair in pairs)

    def _read_variables(self) -> None:
        with suppress(FileNotFoundError):
            text = self._inside(_ENROOT_ENV).read_text()
            for name, _, value in re.findall(r"""^(\w+)=(["']?)(.*)\2$""", text, re.M):
                self._variables[name] = value
        with suppress(FileNotFoundError):
            for name, default, value in _EXPORT.findall(self._inside(_APPTAINER_ENV).read_text()):
                self._variables[name] = re.sub(r'\\([\\"$`])', r"\1", default or value)

    def _apply(self, recipe: Recipe, step: Step) -> None:
        where = f"{recipe.path.name}, line {step.line}: {step.verb}"
        print(f"{where} {step.text}", file=sys.stderr, flush=True)
        if step.verb == "ENV":
            self._variables |= step.variables(self._variables)
        elif step.verb == "RUN":
            self._run(step.text, where)
        elif step.verb == "COPY":
            *names, target = step.words
            for source in (recipe.path.parent / name.lstrip("/") for name in names):
                if not source.exists():
                    raise BadInput(f"{where}: there is no {source}")
                # By the image's own cp, for which its links lead to places within it.
                staged = self._inside(f".staged/{source.resolve().name}")
                self.call("cp", "-RH", "--preserve=mode", source, staged)
                inside = shlex.quote(f"/{staged.relative_to(self._root)}") + "/." * source.is_dir()
                folder = target if source.is_dir() else os.path.dirname(target)
                copy = f"mkdir -p {shlex.quote(folder)} && cp -Rp {inside} {shlex.quote(target)}"
                self._run(f"{copy} && rm -r /.staged", where)

    def _run(self, command: str, what: str) -> None:
        if self._tool == "enroot":
            (rc := self._work / "rc").write_text('exec "$@"\n')  # in place of the entry point
            enter = ["start", "--root", "--rw", "--rc", str(rc), self._root.name]
        else:
            enter = ["exec", "--writable", "--cleanenv", "--no-home", "--pwd=/"]
            enter += ["--no-mount=bind-paths,cwd,hostfs,tmp", *["--fakeroot"] * bool(os.getuid())]
            enter.append(str(self._root))
        proxies = {name: v for name, v in os.environ.items() if name.lower().endswith("_proxy")}
        pairs = [f"{name}={value}" for name, value in (proxies | self._variables).items()]
        # On standard input, because a proxy's address may hold a password.
        script = f"export HOME=/root {shlex.join(pairs)}; cd /\n"
        script += f"exec /bin/sh -c {shlex.quote(command)} </dev/null\n"
        self.call(self._tool, *enter, "/bin/sh", what=what, input=script.encode())

    def _inside(self, name: str) -> Path:
        path = self._root / name
        if not path.resolve().is_relative_to(self._root.resolve()):
            raise Fatal(f"the image's /{name} is a link that leads out of it")
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

"""An image unpacked into a folder, where a recipe can run in it before it is packed again."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...config.errors import Fatal
from .recipes import INSTALL_FILES, INSTALL_FOLDER, Dockerfile, Recipe
from .runtimes import enroot_name

# Where each runtime looks for the image's variables.
_ENROOT_ENV, _APPTAINER_ENV = "etc/environment", ".singularity.d/env/10-docker2singularity.sh"
_EXPORT = re.compile(r'^export (\w+)="(?:\$\{\1:-"(.*)"\}|(.*))"$', re.M)
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def apptainer_source(origin: Path | str) -> str:
    """A file, or a name in a registry, as `apptainer build` takes it."""
    if isinstance(origin, str):
        return f"docker://{origin}"
    return f"docker-archive:{origin}" if origin.suffix == ".tar" else str(origin)


class UnpackedImage:
    """An image's files under the scratch folder `work`, and its environment variables."""

    def __init__(self, tool: str, work: Path) -> None:
        self._tool, self._work, self._root = tool, work, work / "root"
        self._variables = {"PATH": _PATH}

    def call(self, *command: object, what: str = "", **options: Any) -> Any:
        """Run a tool, with its output on stderr. If it fails, the error calls it `what`."""
        words = [str(word) for word in command]
        env = os.environ | {"ENROOT_DATA_PATH": str(self._work), "ENROOT_MOUNT_HOME": "n"}
        if words[:2] == ["enroot", "start"]:
            env["NVIDIA_VISIBLE_DEVICES"] = "void"  # this machine may have no driver to bring in
        done = subprocess.run(words, env=env, **{"stdout": sys.stderr.fileno(), **options})
        if done.returncode:
            what = what or f"`{shlex.join(words)}`"
            raise Fatal(f"{what} failed with status {done.returncode}. No image was written.")
        return done.stdout

    def unpack(self, origin: Path | str) -> None:
        """Fill the folder with Apptainer or enroot, from a file or a name in a registry."""
        if self._tool == "apptainer":
            source = apptainer_source(origin)
            self.call("apptainer", "build", "--sandbox", "--fix-perms", self._root, source)
        else:
            file = origin if isinstance(origin, Path) else self._work / "base.sqsh"
            if isinstance(origin, str):
                self.call("enroot", "import", "--output", file, f"docker://{enroot_name(origin)}")
            self.call("enroot", "create", "--name", self._root.name, file)
        self._read_variables()

    def pack(self, target: Path) -> None:
        """Write a .sif or a .sqsh. The variables go where every runtime looks for them."""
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

    def export(self, name: str, recipe: Recipe | Dockerfile | None) -> None:
        """Fill the folder with Podman or Docker, from the image `name` or a recipe built on it."""
        # The scratch folder's random name, made valid for an image and a container.
        tool, tag = self._tool, self._work.name.strip("._").replace("_", "0") + "0"
        try:
            if recipe:
                (file := self._work / "Dockerfile").write_text(recipe.as_dockerfile(name))
                self.call(tool, "build", "--file", file, "--tag", tag, recipe.context)
                name = tag
            self.call(tool, "create", "--name", tag, name, "true")
            self.call(tool, "export", "--output", archive := self._work / "root.tar", tag)
            inspect = [tool, "image", "inspect", "--format={{json .Config.Env}}", name]
            pairs = json.loads(self.call(*inspect, stdout=subprocess.PIPE)) or []
        finally:
            for verb in ("rm", "rmi") if recipe else ("rm",):
                subprocess.run([tool, verb, tag], capture_output=True)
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

    def install(self, recipe: Recipe) -> None:
        """Run our install script in the unpacked image, as its root user."""
        self._variables |= recipe.variables
        for file in INSTALL_FILES:
            shutil.copyfile(file, self._inside(f".{INSTALL_FOLDER}/{file.name}"))
        if self._tool == "enroot":
            (rc := self._work / "rc").write_text('exec "$@"\n')  # in place of the entry point
            enter = ["start", "--root", "--rw", "--rc", str(rc), self._root.name]
        else:
            enter = ["exec", "--writable", "--cleanenv", "--no-home", "--pwd=/"]
            enter.append("--no-mount=bind-paths,cwd,hostfs,tmp")
            enter += ["--fakeroot", str(self._root)] if os.getuid() else [str(self._root)]
        proxies = {name: v for name, v in os.environ.items() if name.lower().endswith("_proxy")}
        pairs = [f"{name}={value}" for name, value in (proxies | self._variables).items()]
        # On standard input, because a proxy's address may hold a password.
        script = f"export HOME=/root {shlex.join(pairs)}; exec {recipe.command} </dev/null\n"
        self.call(self._tool, *enter, "/bin/sh", what="install.sh", input=script.encode())

    def _inside(self, name: str) -> Path:
        """The host's path for a file of the image, which is safe to write to."""
        path = self._root / name
        if not path.resolve().is_relative_to(self._root.resolve()):
            raise Fatal(f"the image's /{name} is a link that leads out of it")
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

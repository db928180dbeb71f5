"""What `image build` builds: one of our recipes, or a user's Dockerfile.

Ours are a base image and one install script, so any container tool can build them. A Dockerfile
goes to Podman or Docker as it is.
"""

import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

from ...config.errors import BadInput, suggest
from ...config.text import read_lines

_FOLDER = Path(__file__).parents[2] / "containers"
_FROM = re.compile(r"^[ \t]*FROM[\s\\]+(?:--\S+[\s\\]+)*([^-\s\\]\S*)", re.I | re.M)
INSTALL_FILES = (_FOLDER / "install.sh", _FOLDER / "requirements.txt")
INSTALL_FOLDER = "/slurmrl-install"
"""Where those files go in the image. At the top, no link of the base image can redirect them."""


@dataclass(frozen=True)
class Recipe:
    """An entry of containers/recipes.toml."""

    base: str
    variables: dict[str, str] = field(default_factory=dict)
    cpu_torch: str = ""
    """The version of torch to install, if the base image has none."""
    context = _FOLDER

    @property
    def command(self) -> str:
        return f"sh {INSTALL_FOLDER}/install.sh {self.cpu_torch}"

    def as_dockerfile(self, base: str) -> str:
        lines = [f"FROM {base}", *(f"ENV {name}={text}" for name, text in self.variables.items())]
        lines += [f"COPY {file.name} {INSTALL_FOLDER}/" for file in INSTALL_FILES]
        return "\n".join([*lines, f"RUN {self.command}\n"])


@dataclass(frozen=True)
class Dockerfile:
    """A user's own recipe. We look at nothing in it but its first FROM, for `--base`."""

    context: Path
    """Its folder, from which it can copy files."""
    first_from: re.Match[str]

    @property
    def base(self) -> str:
        return self.first_from[1]

    def as_dockerfile(self, base: str) -> str:
        text, (start, end) = self.first_from.string, self.first_from.span(1)
        return text[:start] + base + text[end:]


def read_recipe(name: str) -> Recipe | Dockerfile:
    """`name` is that of one of our recipes, or the path of a Dockerfile."""
    ours = tomllib.loads((_FOLDER / "recipes.toml").read_text())
    if name in ours:
        return Recipe(**ours[name])
    if not (path := Path(name).absolute()).is_file():
        raise BadInput(f"{name} is neither a recipe of ours nor a file. {suggest(name, ours)}")
    if not (first_from := _FROM.search("".join(read_lines(path)))):
        raise BadInput(f"{path} is no Dockerfile: it has no FROM")
    return Dockerfile(path.parent, first_from)

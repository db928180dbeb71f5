"""Reading a Dockerfile, so that a site with neither Docker nor Podman can build it."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ...config.errors import BadInput, suggest
from ...config.text import read_lines

OURS = Path(__file__).parents[2] / "containers"
_UNUSED = ("CMD", "ENTRYPOINT", "EXPOSE", "LABEL")  # a job names its own command
_VARIABLE = r"\$(?:(\w+)|\{(\w+)\})"


@dataclass(frozen=True)
class Step:
    line: int
    verb: str
    text: str

    @property
    def words(self) -> list[str]:
        return shlex.split(self.text)

    def variables(self, before: dict[str, str]) -> dict[str, str]:
        """Those that an ENV sets."""
        pairs = (word.partition("=") for word in self.words)
        return {
            name: re.sub(_VARIABLE, lambda found: before.get(found[1] or found[2], ""), value)
            for name, _, value in pairs
        }

    def is_plain(self) -> bool:
        """Anything else is left to Podman or Docker, rather than be misread here."""
        if self.verb in _UNUSED:
            return True
        if self.text.startswith(("--", "[")) or re.search(r"(?<!<)<<(?!<)", self.text):
            return False
        if self.verb == "RUN":
            return True
        try:
            words = self.words
        except ValueError:
            return False
        if self.verb == "ENV":
            literal_dollar = "$" in self.text and re.search(r"['\\]", self.text)
            simple = "$" not in re.sub(_VARIABLE, "", self.text) and not literal_dollar
            return simple and all(re.match(r"[A-Za-z_]\w*=", word) for word in words)
        if self.verb == "COPY":
            return len(words) > 1 and words[-1][:1] == "/" and not re.search(r"[$*?[]", self.text)
        return self.verb == "FROM" and len(words) == 1 and "$" not in self.text


@dataclass(frozen=True)
class Recipe:
    path: Path
    steps: list[Step]

    @property
    def start(self) -> Step:
        return next(step for step in self.steps if step.verb == "FROM")

    @property
    def base(self) -> str:
        return next(word for word in self.start.text.split() if not word.startswith("--"))

    def files(self) -> Iterator[Path]:
        """Those of the user's that end up in the image."""
        if self.path.parent == OURS:
            return
        for step in (each for each in self.steps if each.verb == "COPY" and each.is_plain()):
            for source in (self.path.parent / name.lstrip("/") for name in step.words[:-1]):
                yield from (source, *source.rglob("*"))

    def hard_step(self) -> Step | None:
        """The first that needs Podman or Docker."""
        again = [step for step in self.steps if step.verb == "FROM"][1:]
        return next((step for step in self.steps if step in again or not step.is_plain()), None)

    def on_base(self, base: str) -> str:
        lines = list(read_lines(self.path))
        lines[self.start.line - 1] = f"FROM {self.start.text.replace(self.base, base, 1)}\n"
        return "".join(lines)


def read_recipe(name: str) -> Recipe:
    ours = {path.stem: path for path in sorted(OURS.glob("*.Dockerfile"))}
    path = ours.get(name, Path(name).absolute())
    if not path.is_file():
        raise BadInput(f"{name} is neither a recipe of ours nor a file. {suggest(name, ours)}")
    steps, text, first = [], "", 0
    for number, line in enumerate(read_lines(path), 1):
        if line.strip()[:1] in ("", "#"):
            continue
        text, first = text + line.rstrip(), first or number
        if text.endswith("\\"):
            text = text[:-1]
            continue
        verb, *rest = text.split(maxsplit=1)
        steps.append(Step(first, verb.upper(), "".join(rest)))
        text, first = "", 0
    if text:
        raise BadInput(f"{path}, line {first}: the file ends after a backslash")
    if not any(step.verb == "FROM" and re.search(r"(^|\s)[^-\s]", step.text) for step in steps):
        raise BadInput(f"{path} is no Dockerfile: it has no FROM")
    return Recipe(path, steps)

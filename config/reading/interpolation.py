"""`${...}` in a config, which OmegaConf resolves."""

import re
from typing import Any

from ..errors import BadInput
from ..limits import CONFIG_BYTES, CONFIG_SIZE, CONFIG_VALUES, DEPTH, TOO_DEEP
from ..schema import ROOT

_HINT = (
    "${...} refers to another key. Write ${oc.env:NAME} for a variable of your shell, "
    "or \\${...} for the text itself."
)
_MOST_REFERENCES = 500
_OPENING = re.compile(r"(?<!\\)(\\*)\$\{")
_REFERENCE = re.compile(r"(?<!\\)(?:\\\\)*\$\{(?:oc\.(?!env)[\w.]+:)?\s*\.*([\w.\[\]-]*)")


def resolve(tree: dict[str, Any]) -> Any:
    """A config's plain dicts and lists, with every `${...}` filled in."""
    leaves = dict(ROOT.leaves(tree))
    interpolated = {key: value for key, value in leaves.items() if "${" in str(value)}
    if not interpolated:  # most configs have none, and OmegaConf is slow to import
        return tree
    from omegaconf import OmegaConf, errors

    _check_growth(leaves)
    for key, value in interpolated.items():
        try:
            OmegaConf.create([value])
        except (errors.GrammarParseError, RecursionError):
            raise BadInput(f"{key}: cannot read {value!r}. {_HINT}") from None
    try:
        return OmegaConf.to_container(OmegaConf.create(tree), resolve=True)
    except errors.OmegaConfBaseException as error:
        raise BadInput(f"{error.full_key}: {str(error).splitlines()[0]}. {_HINT}") from None
    except RecursionError:
        raise BadInput(f"the config: through ${{...}}, {TOO_DEEP}") from None


def escape(value: Any) -> Any:
    """The inverse of `resolve`: OmegaConf takes every `${...}` in the result for plain text."""
    if isinstance(value, dict):
        return {name: escape(item) for name, item in value.items()}
    if isinstance(value, list):
        return [escape(item) for item in value]
    return _OPENING.sub(r"\1\1\\${", value) if isinstance(value, str) else value


def _check_growth(leaves: dict[str, Any]) -> None:
    """Refuse a config that references would blow up, before OmegaConf fills the memory with it.

    The estimate is an upper bound: a reference counts as every key that it could mean.
    """
    texts = {f".{key}.": str(value) for key, value in leaves.items()}
    references = {key: _REFERENCE.findall(text) for key, text in texts.items()}
    if sum(map(len, references.values())) > _MOST_REFERENCES:
        raise BadInput(f"the config uses ${{...}} more than {_MOST_REFERENCES} times")
    sizes: dict[str, tuple[int, int]] = {}

    def size(key: str, depth: int = 0) -> tuple[int, int]:
        """How many values and characters a key resolves to."""
        if depth > DEPTH:
            raise BadInput(f"{key.strip('.')}: through ${{...}}, {TOO_DEEP}")
        if key not in sizes:
            values, length = sizes[key] = 1, len(texts[key])  # OmegaConf reports a cycle
            for reference in references[key]:
                part = re.sub(r"[.\[\]]+", ".", f".{reference}.")
                for more, longer in (size(other, depth + 1) for other in texts if part in other):
                    values, length = values + more, length + longer
            sizes[key] = values, length
        return sizes[key]

    values, length = map(sum, zip(*map(size, texts), strict=True))
    if values > 2 * CONFIG_VALUES or length > 2 * CONFIG_BYTES:
        largest = max(sizes, key=lambda key: sizes[key][1]).strip(".")
        raise BadInput(f"{largest}: through ${{...}}, the config grows too large: {CONFIG_SIZE}")

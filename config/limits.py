"""How large a config and a row may be. Past that, a small file could fill a login node."""

import re
from typing import Any

from .errors import BadInput

DEPTH = 32
CONFIG_BYTES = 1 << 20
CONFIG_VALUES = 10_000
ROW_BYTES = 16 << 20
COLUMNS = 1024
REQUEST_BYTES = 32 << 20
IMAGE_PIXELS = 1 << 26
ROW_TOO_LARGE = f"the row is larger than {ROW_BYTES >> 20} MiB"
TOO_DEEP = f"it is nested more than {DEPTH} levels deep"
_REFERENCES = 500
_REFERENCE = re.compile(r"(?<!\\)\$\{(?:oc\.(?!env)[\w.]+:)?\s*\.*([\w.\[\]-]*)")


def check_interpolations(leaves: dict[str, Any]) -> None:
    """Bounds what `${...}` grows to, by taking a reference to mean every key that it could."""
    texts = {f".{key}.": str(value) for key, value in leaves.items()}
    references = {key: _REFERENCE.findall(text) for key, text in texts.items()}
    if sum(map(len, references.values())) > _REFERENCES:
        raise BadInput(f"the config uses ${{...}} more than {_REFERENCES} times")
    sizes: dict[str, tuple[int, int]] = {}

    def size(key: str, depth: int = 0) -> tuple[int, int]:
        if depth > DEPTH:
            raise BadInput(f"{key.strip('.')}: through ${{...}}, {TOO_DEEP}")
        if key not in sizes:
            values, length = sizes[key] = 1, len(texts[key])  # OmegaConf reports a circle
            for reference in references[key]:
                part = re.sub(r"[.\[\]]+", ".", f".{reference}.")
                for more, longer in (size(other, depth + 1) for other in texts if part in other):
                    values, length = values + more, length + longer
            sizes[key] = values, length
        return sizes[key]

    values, length = map(sum, zip(*map(size, texts), strict=True))
    if values > 2 * CONFIG_VALUES or length > 2 * CONFIG_BYTES:
        largest = max(sizes, key=lambda key: sizes[key][1]).strip(".")
        raise BadInput(f"{largest}: through ${{...}}, the config grows too large")

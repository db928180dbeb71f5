"""How a run's text gets into the page: without secrets, as JSON, compressed, in base64.

Base64 has no `<`, so nothing that a run holds is ever seen by the browser's HTML parser.
"""

import base64
import gzip
import json
import math
from typing import Any

from ...config.secrets import hide

MOST_TEXT_CHARACTERS = 1 << 18


def to_json(value: Any, secrets: list[str]) -> bytes:
    """Encode a value, with its secrets hidden and the middle of any overlong text left out."""
    text = json.dumps(_cleaned(value, secrets), ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace")  # which for a lone surrogate is JSON's escape


def packed(name: str, content: bytes) -> bytes:
    """An element that the page's `unpack(name)` reads."""
    return block(name, gzip.compress(content, compresslevel=5, mtime=0))


def block(name: str, content: bytes) -> bytes:
    """An element that holds `content`, and that the browser neither runs nor shows."""
    encoded = base64.b64encode(content)
    return b'<script type="text/plain" id="%s">%s</script>\n' % (name.encode(), encoded)


def _cleaned(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, str):
        text, half = hide(value, secrets), MOST_TEXT_CHARACTERS // 2
        if (excess := len(text) - 2 * half) > 0:
            return f"{text[:half]}\n[{excess:,} characters are left out]\n{text[-half:]}"
        return text
    if isinstance(value, dict):
        return {hide(name, secrets): _cleaned(item, secrets) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_cleaned(item, secrets) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

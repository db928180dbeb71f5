"""Turns a user's names and texts into ones that MLflow accepts."""

import hashlib
import re
from functools import lru_cache

_MOST_NAME_CHARACTERS = 250
_FORBIDDEN = re.compile(r"[^\w./ -]")


@lru_cache(maxsize=1 << 14)
def legal_name(name: str) -> str:
    """The name of a metric, parameter or tag. MLflow wants a short, plain and relative path.

    A name that has to change ends in a hash of the original, so that no two become one.
    """
    parts = (part.lstrip(".") for part in _FORBIDDEN.sub("_", name).split("/"))
    plain = "/".join(filter(None, parts))
    return name if name and plain[:_MOST_NAME_CHARACTERS] == name else _marked(plain, name)


def legal_title(title: str) -> str:
    """The name of an experiment or a run, which may hold any character."""
    plain = legal_text(title, _MOST_NAME_CHARACTERS)
    return title if title.strip() and plain == title else _marked(plain, title)


def legal_text(text: str, most: int) -> str:
    """A text that a database can store, of at most `most` characters. It says so if it was cut."""
    text = text.replace("\0", r"\x00").encode(errors="backslashreplace").decode()
    mark = f" [cut from {len(text):,} characters]"
    return text if len(text) <= most else text[: most - len(mark)] + mark


def _marked(plain: str, original: str) -> str:
    digest = hashlib.sha256(original.encode(errors="surrogatepass")).hexdigest()[:8]
    return f"{plain[: _MOST_NAME_CHARACTERS - len(digest) - 1]}-{digest}"

"""Output that a terminal shows and never obeys, since rows and completions may hold any code."""

import io
import re
import sys
from functools import partial

# C0 and C1 controls other than tabs and line ends, what reorders text, and lone surrogates.
_CONTROL = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff](?<!\r(?=\n))"
)
# A progress bar, such as a download's, begins a write with a return, or writes only "line up".
_REDRAW = re.compile(r"\r|(\x1b\[A)+\Z")


def printable(text: str) -> str:
    """Spell out each control character, as Python would. All other text stays as it is."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def guard_output() -> None:
    """Pass all text that this process prints through `printable`, even a library's or a user's."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a login node's locale may be ASCII
            # The stream itself is changed, because loggers already hold it.
            stream.write = partial(_write, stream, stream is sys.stderr)  # type: ignore[method-assign]


def _write(stream: io.TextIOWrapper, has_bars: bool, text: str) -> int:
    kept = redraw.end() if has_bars and (redraw := _REDRAW.match(text)) else 0
    try:
        type(stream).write(stream, text[:kept] + printable(text[kept:]))
    except OSError as error:
        error.filename = stream.name  # or a full disk there would be blamed on the run's
        raise
    return len(text)

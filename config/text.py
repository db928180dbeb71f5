"""Reading a user's text file, however their editor saved it."""

import codecs
import errno
import io
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from .errors import BadInput
from .limits import ROW_BYTES

# The codecs' own errors give an offset into some buffer. With this handler, bytes that do not
# decode become NUL, which no text holds, so that we can name their line.
codecs.register_error("slurmrl.nul", lambda error: ("\0", error.end))


def read_lines(path: Path) -> Iterator[str]:
    """Yield the lines of a UTF-8 or UTF-16 file, with any kind of line end turned into `\\n`."""
    try:
        with path.open("rb") as file:
            yield from decode_lines(file, str(path))
    except OSError as error:
        if error.errno in (errno.ESTALE, errno.EIO):  # no fault of the user's, and it may pass
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise BadInput(f"cannot read {path}: {error.strerror}") from None


def decode_lines(file: IO[bytes], name: str, encoding: str | None = None) -> Iterator[str]:
    """Yield the lines of an open file, and refuse one that is too long before it fills memory."""
    lines = decode(file, name, encoding, lambda text: text.readline(ROW_BYTES + 1))
    for number, line in enumerate(lines, 1):
        if len(line) > ROW_BYTES:
            raise BadInput(f"{name}, line {number}: the line is larger than {ROW_BYTES >> 20} MiB")
        yield line.removeprefix("\ufeff")  # on any line, since files get joined


def decode(
    file: IO[bytes], name: str, encoding: str | None, read: Callable[[IO[str]], str]
) -> Iterator[str]:
    """Yield the file's text in the pieces that `read` takes. Messages call the file `name`.

    Without an `encoding`, the standard library tells UTF-8 from UTF-16 by the first bytes.
    """
    raw, line = io.BufferedReader(file), 1  # type: ignore[type-var]
    with io.TextIOWrapper(raw, encoding or json.detect_encoding(raw.peek()), "slurmrl.nul") as text:
        while piece := read(text):
            sound, nul, _ = piece.partition("\0")
            line += sound.count("\n")
            if nul:
                problem = f"not {encoding or 'UTF-8 or UTF-16'} text, or it holds a NUL character"
                raise BadInput(f"{name}, line {line}: {problem}. Save the file as UTF-8.")
            yield piece

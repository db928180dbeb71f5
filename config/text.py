"""Opening a user's text file, however their editor saved it."""

import codecs
from collections.abc import Iterator
from pathlib import Path

from .errors import BadInput


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a UTF-8 or UTF-16 file, with any kind of line end."""
    try:
        with path.open("rb") as raw:
            utf16 = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        encoding = "utf-16" if utf16 else "utf-8"
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                if not line.isascii():
                    line.encode()  # fails on the bytes that were escaped
                if "\0" in line:
                    raise BadInput(f"{path}, line {number}: not text. Save the file as UTF-8.")
                yield line.removeprefix("\ufeff")
    except UnicodeEncodeError:
        raise BadInput(f"{path}, line {number}: not UTF-8. Save the file as UTF-8.") from None
    except UnicodeDecodeError:
        raise BadInput(f"{path}: broken UTF-16. Save the file as UTF-8.") from None
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None

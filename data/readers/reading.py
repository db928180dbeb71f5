"""Reading a source's rows as they are stored, in any format.

Every reader yields pairs `(where, row)`. `where` locates the row in an error message, as in
"train.csv, line 7". To add a format, put its reader in `_READERS` and its endings in
`config.references.FORMATS`. A reader's keyword parameters are the `args` that it takes.
"""

import ast
import inspect
import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from functools import partial
from itertools import groupby
from typing import Any
from uuid import UUID

from ...config.errors import BadInput, suggest
from ...config.limits import COLUMNS, DEPTH, ROW_BYTES, ROW_TOO_LARGE, TOO_DEEP, TOO_WIDE
from ...config.references import FORMATS
from ...config.schema import Source
from ...runtime.watching import FileWatch
from .arrow import read_arrow, read_hub, read_parquet
from .files import DataFile, find_files, sharing_archive
from .json_rows import read_json
from .sheets import read_sheet
from .tables import read_csv

_READERS: dict[str, Callable[..., Iterator[tuple[str, Any]]]] = {
    "json": read_json,
    "csv": partial(read_csv, usual=","),
    "tsv": partial(read_csv, usual="\t"),
    "xlsx": read_sheet,
    "parquet": read_parquet,
    "arrow": read_arrow,
}
_ARGUMENTS = {
    "format": str, "encoding": str, "field": str, "delimiter": str, "header_line": int,
    "quoted": bool, "sheet": str,
}  # fmt: skip
_SCALARS = (str, int, float, bool, type(None))


def read_rows(
    source: Source, key: str, for_training: bool, wanted: set[str]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the rows of a local source or of one on the hub.

    `key` is the source's place in the config. `wanted` holds folded column names, by which a
    table's header is recognized.
    """
    if not os.path.isabs(source.path):
        yield from read_hub(source, key, for_training)
        return
    for name, value in source.args.items():
        if name not in _ARGUMENTS:
            raise BadInput(f"{key}.args: files take no {name!r}. {suggest(name, _ARGUMENTS)}")
        if type(value) is not _ARGUMENTS[name] or (name == "header_line" and source.args[name] < 1):
            raise BadInput(f"{key}.args.{name} cannot be {value!r}")
    files = find_files(source, key, for_training).files
    watch = FileWatch(file.path for file in files)
    for path, members in groupby(files, lambda file: file.path):
        with watch.reading(path):
            for file in sharing_archive(list(members)):
                yield from read_file(file, source, key, wanted)


def read_file(
    file: DataFile, source: Source, key: str, wanted: set[str]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the rows of one of the source's files."""
    for where, row in _values(file, key, dict(source.args), wanted):
        if not isinstance(row, dict):
            raise BadInput(f"{where}: a row must be a JSON object, not a {type(row).__name__}")
        yield where, row


def plain_row(row: dict[str, Any]) -> dict[str, Any]:
    """Convert the row to what JSON can hold, and refuse it if it is too large, wide or deep."""
    if len(row) > COLUMNS:
        raise BadInput(TOO_WIDE)
    plain = {}
    for name, value in row.items():
        try:
            plain[str(name)] = _plain(value, 1)
        except TypeError as error:
            raise BadInput(f"column {name!r} holds {error}. A transform can remove it.") from None
    try:
        if len(json.dumps(plain, ensure_ascii=False).encode()) > ROW_BYTES:
            raise BadInput(ROW_TOO_LARGE)
    except UnicodeEncodeError:
        raise BadInput("a \\u escape is only half of a character") from None
    return plain


def parsed_cell(text: str) -> Any:
    """Parse a list or an object that a table's cell holds as text. Return None if that fails."""
    for parse in (json.loads, ast.literal_eval):  # pandas writes Python's form
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return plain_row({"cell": parse(text)})["cell"]
    return None


def _plain(value: Any, depth: int) -> Any:
    if type(value) in _SCALARS:
        return value
    if depth >= DEPTH:
        raise BadInput(TOO_DEEP)
    if isinstance(value, dict):
        return {str(name): _plain(item, depth + 1) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    if isinstance(value, str | date | time | timedelta | Decimal | UUID):
        return str(value)
    if hasattr(value, "tolist"):  # NumPy's, from a transform
        return _plain(value.tolist(), depth + 1)
    raise TypeError(f"{type(value).__name__}, which is neither text nor a number")


def _values(
    file: DataFile, key: str, arguments: dict[str, Any], wanted: set[str]
) -> Iterator[tuple[str, Any]]:
    kind = FORMATS.get(f".{arguments.pop('format', '')}") if "format" in arguments else file.format
    if kind is None:
        raise BadInput(
            f"{key}: cannot tell the format of {file}. End its name in one of "
            f"{' '.join(FORMATS)}, or give that as args.format, without the dot."
        )
    takes = inspect.signature(_READERS[kind]).parameters
    for name in arguments.keys() - takes.keys():
        raise BadInput(f"{key}.args.{name} has no meaning for {file}")
    arguments |= {"wanted": wanted} if "wanted" in takes else {}
    try:
        with file.open(seekable=kind in ("xlsx", "parquet", "arrow")) as opened:
            yield from _READERS[kind](opened, str(file), **arguments)
    except BadInput:
        raise
    except MemoryError:
        raise BadInput(
            f"there is too little memory to unpack a part of {file}. Write it in smaller parts: "
            "Parquet with a lower row_group_size, and Arrow with a lower chunksize."
        ) from None
    except Exception as error:  # each library has errors of its own for a damaged file
        cause = getattr(error, "strerror", None) or " ".join(str(error).split())[:300]
        raise BadInput(f"cannot read {file} as {kind}: {cause or type(error).__name__}") from None

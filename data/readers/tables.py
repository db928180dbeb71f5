"""Rows from a table with a header: CSV, TSV, and what they share with a spreadsheet."""

import csv
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import IO, Any

from ...config.errors import BadInput
from ...config.limits import COLUMNS, ROW_BYTES, ROW_TOO_LARGE, TOO_WIDE
from ...config.text import decode_lines
from ..columns import fold

Record = tuple[int, list[str]]
"""A line's number and its cells."""
LINES_FOR_HEADER = 50


def find_header(
    records: Iterable[Record], wanted: set[str], line: int | None
) -> tuple[tuple[int, int], Record] | None:
    """Return the likeliest header after its merit, or None if all lines are blank.

    The merit is the count of `wanted` names and the count of filled cells. The first line with the
    most wanted names wins, and among those, one with at least two cells. `line` forces the choice.
    """
    candidates = (
        ((len(wanted.intersection(names)), len(names)), (number, cells))
        for number, cells in records
        if line in (None, number) and (names := list(map(fold, _filled(cells))))
    )
    return max(candidates, key=lambda found: (found[0][0], found[0][1] > 1), default=None)


def _filled(cells: list[str]) -> list[str]:
    """The cells that are not blank, up to one more than a row may have."""
    return list(islice(filter(None, map(str.strip, cells)), COLUMNS + 1))


def table_rows(
    records: Iterable[Record], header: Record, place: str, is_ragged: bool = False
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the records below the header as dicts, skipping blank lines and repeated headers.

    `place` goes before a line's number in messages. With `is_ragged`, as in a spreadsheet, a record
    may have fewer cells than the header.
    """
    start, named = header[0], _filled(header[1])
    if len(named) > COLUMNS:
        raise BadInput(f"{place} {start}: {TOO_WIDE}")
    if not named:
        raise BadInput(f"{place} {start}: the header names no column")
    names = [name.strip() for name in header[1]]
    while not names[-1]:
        names.pop()
    if len(set(named)) < len(named):
        raise BadInput(f"{place} {start}: two columns are called {max(named, key=named.count)!r}")
    folded, first = list(map(fold, names)), names.index(named[0])
    for number, cells in records:
        if number <= start or not any(cell.strip() for cell in cells):
            continue
        if fold(cells[0]) == folded[0] and list(map(fold, cells[: len(names)])) == folded:
            continue  # the header again, where files were joined
        where = f"{place} {number}"
        if len(cells) < len(names) and not is_ragged:
            raise BadInput(f"{where}: {len(cells)} cells, but line {start} names {len(names)}")
        # Nameless columns in front are an index, as pandas writes it.
        for index, cell in enumerate(cells[first:], first):
            if not (index < len(names) and names[index]) and cell.strip():
                advice = "" if is_ragged else " Quote a cell that holds the delimiter."
                raise BadInput(f"{where}: cell {index + 1}, {cell[:40]!r}, has no header.{advice}")
        padded = chain(cells, [""] * len(names))
        yield where, {name: cell for name, cell in zip(names, padded, strict=False) if name}


def read_csv(
    file: IO[bytes],
    name: str,
    wanted: set[str],
    usual: str,
    delimiter: str | None = None,
    header_line: int | None = None,
    quoted: bool = True,
    encoding: str | None = None,
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the rows, with every cell as text.

    Without a `delimiter`, the one that gives the best header is taken, trying `usual` and the other
    common ones.
    """
    csv.field_size_limit(ROW_BYTES)
    lines, head, size = decode_lines(file, name, encoding), [], 0
    for line in islice(lines, header_line or LINES_FOR_HEADER):
        head.append(line)
        if (size := size + len(line)) > ROW_BYTES // 16:
            break
    given = {"\\t": "\t", "tab": "\t"}.get(delimiter or "", delimiter)
    if given is not None and len(given) != 1:
        raise BadInput(f"{name}: args.delimiter must be one character, not {given!r}")
    headers = {}  # for each delimiter, the merit and the line of the best header that it gives
    for mark in given or dict.fromkeys(usual + ",;\t|"):
        split = (
            (n, next(csv.reader([line], delimiter=mark), [])) for n, line in enumerate(head, 1)
        )
        if found := find_header(split, wanted, header_line):
            (matches, width), (number, _) = found
            headers[mark] = ((matches, width > 1, -number, width), number)
    if not headers:
        return
    chosen = max(headers, key=lambda mark: headers[mark][0])
    merit, start = headers[chosen]
    rivals = [mark for mark in headers if headers[mark][0] == merit]
    if merit[1] and len(rivals) > 1:
        choices = " or ".join(map(repr, rivals))
        raise BadInput(f"{name}, line {start}: {choices} could part the cells. Set args.delimiter.")
    # Spaces after a delimiter are dropped only where the header has them too.
    is_padded = f"{chosen} " in head[start - 1]
    body = chain(head[start - 1 :], lines)
    records = _records(body, start, name, chosen, quoted, is_padded)
    yield from table_rows(records, next(records), f"{name}, line")


def _records(
    lines: Iterable[str], start: int, name: str, delimiter: str, quoted: bool, is_padded: bool
) -> Iterator[Record]:
    """Parse lines from number `start` on. An unclosed quote is refused before it fills memory."""
    number, size = start, 0

    def counted() -> Iterator[str]:
        nonlocal size
        for line in lines:
            if (size := size + len(line)) > ROW_BYTES:
                raise BadInput(f"{name}, line {number}: {ROW_TOO_LARGE}, or a quote is not closed")
            yield line

    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(
        counted(), delimiter=delimiter, quoting=quoting, skipinitialspace=is_padded, strict=True
    )
    try:
        for cells in reader:
            yield number, cells
            number, size = start + reader.line_num, 0
    except csv.Error as error:
        raise BadInput(
            f"{name}, line {number}: a quote is out of place ({error}). Write a quote inside a "
            'quoted cell as "", or, if no cell is quoted, set args: {quoted: false}.'
        ) from None

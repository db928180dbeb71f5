"""Rows from a spreadsheet, with each cell as text."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import islice
from typing import IO, Any

from ...config.errors import BadInput, suggest
from ...config.limits import EXPANSION, ROW_BYTES, ROW_TOO_LARGE
from ..columns import fold
from .tables import LINES_FOR_HEADER, Record, find_header, table_rows

_ANY_EXPANSION_BYTES = 32 << 20
_MOST_ROWS = 1 << 20  # as in Excel


class AmbiguousCell(str):
    """A date, time, percentage or error, which the spreadsheet may have made of `1/2` or `50%`.

    It is refused only in a column that the run uses as a prompt or an answer.
    """

    def explain(self, column: str) -> str:
        return (
            f"column {column!r} holds {self}, as a date, time, percentage or error. "
            "Format the column as text, and type the value again."
        )


def read_sheet(
    file: IO[bytes],
    name: str,
    wanted: set[str],
    sheet: str | None = None,
    header_line: int | None = None,
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the rows of `sheet`, or of the visible sheet whose header has most `wanted` names."""
    import openpyxl

    for part in zipfile.ZipFile(file).infolist():  # openpyxl holds all strings at once
        if part.file_size > max(_ANY_EXPANSION_BYTES, EXPANSION * part.compress_size):
            raise BadInput(f"{name}: it unpacks to over {EXPANSION} times its size")
    warnings.filterwarnings("ignore", module="openpyxl")  # about styles
    book = openpyxl.load_workbook(file, read_only=True, data_only=True)
    sheets = {page.title: page for page in book.worksheets}
    if sheet is not None and sheet not in sheets:
        raise BadInput(f"{name}: there is no sheet {sheet!r}. {suggest(sheet, sheets)}")
    headers = {}
    for title in [sheet] if sheet else [t for t in sheets if sheets[t].sheet_state == "visible"]:
        head = islice(_records(sheets[title], name), header_line or LINES_FOR_HEADER)
        if found := find_header(head, wanted, header_line):
            headers[title] = found
    most = max((merit[0] for merit, _ in headers.values()), default=0)
    titles = [title for title, (merit, _) in headers.items() if merit[0] == most]
    if len(titles) > 1:
        raise BadInput(f"{name}: the sheets {titles} could hold the rows. Set args.sheet.")
    for title in titles:
        records, place = _records(sheets[title], name), f"{name}, sheet {title}, row"
        for where, row in table_rows(records, headers[title][1], place, True):
            for column, text in row.items():
                if isinstance(text, AmbiguousCell) and fold(column) in wanted:
                    raise BadInput(f"{where}: {text.explain(column)}")
            yield where, row


def _records(sheet: Any, name: str) -> Iterator[Record]:
    sheet.reset_dimensions()  # some programs state too few rows
    for number, cells in enumerate(sheet.iter_rows(), 1):
        if number > _MOST_ROWS:  # a gap in the rows' numbers is filled with empty ones
            raise BadInput(f"{name}, sheet {sheet.title}: it has more than {_MOST_ROWS:,} rows")
        # The file holds a text only once, however many cells show it.
        if sum(len(cell.value) for cell in cells if isinstance(cell.value, str)) > ROW_BYTES:
            raise BadInput(f"{name}, sheet {sheet.title}, row {number}: {ROW_TOO_LARGE}")
        yield number, list(map(_text, cells))


def _text(cell: Any) -> str:
    """Return the cell as the spreadsheet shows it, so that 7 in the format `000` is `007`."""
    from openpyxl.utils.escape import unescape

    if (value := cell.value) is None:
        return ""
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    if cell.data_type == "e" or isinstance(value, date | time | timedelta):
        return AmbiguousCell(value)
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    digits = f"{Decimal(f'{value:.15g}'):f}" if isinstance(value, float) else str(value)
    if re.fullmatch(r"0+", cell.number_format):
        return digits.zfill(len(cell.number_format))
    return AmbiguousCell(digits) if "%" in cell.number_format else digits

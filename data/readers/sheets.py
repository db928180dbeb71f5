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
from ..columns import fold
from .tables import LINES_FOR_HEADER, Record, find_header, table_rows

_MOST_EXPANSION, _ANY_EXPANSION_BYTES = 100, 32 << 20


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
        if part.file_size > max(_ANY_EXPANSION_BYTES, _MOST_EXPANSION * part.compress_size):
            raise BadInput(f"{name}: it unpacks to over {_MOST_EXPANSION} times its size")
    warnings.filterwarnings("ignore", module="openpyxl")  # about styles
    book = openpyxl.load_workbook(file, read_only=True, data_only=True)
    sheets = {page.title: page for page in book.worksheets}
    if sheet is not None and sheet not in sheets:
        raise BadInput(f"{name}: there is no sheet {sheet!r}. {suggest(sheet, sheets)}")
    headers = {}
    for title in [sheet] if sheet else [t for t in sheets if sheets[t].sheet_state == "visible"]:
        head = islice(_records(sheets[title]), header_line or LINES_FOR_HEADER)
        if found := find_header(head, wanted, header_line):
            headers[title] = found
    most = max((merit[0] for merit, _ in headers.values()), default=0)
    titles = [title for title, (merit, _) in headers.items() if merit[0] == most]
    if len(titles) > 1:
        raise BadInput(f"{name}: the sheets {titles} could hold the rows. Set args.sheet.")
    for title in titles:
        place = f"{name}, sheet {title}, row"
        for where, row in table_rows(_records(sheets[title]), headers[title][1], place, True):
            for column, text in row.items():
                if isinstance(text, AmbiguousCell) and fold(column) in wanted:
                    raise BadInput(f"{where}: {text.explain(column)}")
            yield where, row


def _records(sheet: Any) -> Iterator[Record]:
    sheet.reset_dimensions()  # some programs state too few rows
    return ((number, list(map(_text, cells))) for number, cells in enumerate(sheet.iter_rows(), 1))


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

"""Rows from Parquet, from Arrow, and from a data set on the hub.

pyarrow and `datasets` are imported only when needed, since they would slow every command.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from ...config.errors import BadInput
from ...config.limits import ROW_BYTES, ROW_TOO_LARGE
from ...config.schema import Source
from .split_names import default_split

_BATCH = 256


def read_parquet(file: IO[bytes], name: str) -> Iterator[tuple[str, Any]]:
    """Yield the rows. Sizes in the metadata refuse a huge row before it is decompressed."""
    from pyarrow.parquet import ParquetFile

    table, first = ParquetFile(file, buffer_size=1 << 20), 1
    for group in map(table.metadata.row_group, range(table.num_row_groups)):
        if group.total_byte_size > max(group.num_rows, 1) * ROW_BYTES:
            raise BadInput(f"{name}, row {first} or a later one: {ROW_TOO_LARGE}")
        first += group.num_rows
    return _rows(table.iter_batches(_BATCH, use_threads=False), name)


def read_arrow(file: IO[bytes], name: str) -> Iterator[tuple[str, Any]]:
    """Yield the rows of an Arrow file (Feather), or of a stream, as `datasets` saves them."""
    from pyarrow import ipc

    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    if is_stream:
        return _rows(ipc.open_stream(file), name)
    reader = ipc.open_file(file)
    return _rows(map(reader.get_batch, range(reader.num_record_batches)), name)


def read_hub(source: Source, key: str, for_training: bool) -> Iterator[tuple[str, Any]]:
    """Yield the rows that `datasets.load_dataset` gives for the source's split."""
    import datasets

    try:
        arguments = {"name": source.subset, "split": source.split, **source.args}
        rows = datasets.load_dataset(source.path, **arguments)
        if isinstance(rows, dict):
            rows = rows[default_split(rows, key, for_training)]
        for number, row in enumerate(rows, 1):
            yield f"{source.path}, row {number}", row
    except BadInput:
        raise
    except Exception as error:
        cause = re.sub(r"\s+", " ", str(error))[:500]
        raise BadInput(
            f"{key}: {source.path!r} is no path here, and the hub did not give it: {cause}"
        ) from None


def _rows(batches: Iterable[Any], name: str) -> Iterator[tuple[str, Any]]:
    number = 0
    for batch in batches:
        if len(set(names := batch.schema.names)) < len(names):
            raise BadInput(f"{name}: two columns are called {max(names, key=names.count)!r}")
        parse = _json_parser_of_fields(batch.schema) or dict
        # Where one row could be too large, rows are measured singly before Python copies them.
        size = 1 if batch.nbytes > ROW_BYTES * max(1, len(batch) // _BATCH) else _BATCH
        for start in range(0, len(batch), size):
            if (part := batch.slice(start, size)).nbytes > size * ROW_BYTES:
                raise BadInput(f"{name}, row {number + 1}: {ROW_TOO_LARGE}")
            for row in part.to_pylist(maps_as_pydicts="strict"):
                number += 1
                yield f"{name}, row {number}", parse(row)


def _json_parser(kind: Any) -> Callable[[Any], Any] | None:
    """Return a function that parses the JSON inside a value of this Arrow type, since Arrow gives
    it as text. Return None for a type that holds no JSON."""
    from pyarrow import types

    if getattr(kind, "extension_name", None) == "arrow.json":
        return _parse_json
    if types.is_struct(kind):
        return _json_parser_of_fields(kind)
    if types.is_map(kind) and (of_item := _json_parser(kind.item_type)):
        return lambda items: items and {key: of_item(item) for key, item in items.items()}
    is_list = types.is_nested(kind) and hasattr(kind, "value_type")
    if is_list and (inner := _json_parser(kind.value_type)):
        return lambda items: items and [inner(item) for item in items]
    return None


def _json_parser_of_fields(fields: Iterable[Any]) -> Callable[[Any], Any] | None:
    found = {field.name: parse for field in fields if (parse := _json_parser(field.type))}
    if not found:
        return None
    return lambda row: row and row | {name: parse(row[name]) for name, parse in found.items()}


def _parse_json(text: str | None) -> Any:
    """`datasets` stores a text unquoted if its lax parser takes it for JSON, as it does 007."""
    try:
        return text and json.loads(text)
    except ValueError:
        return text

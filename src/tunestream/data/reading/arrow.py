"""Arrow tables as rows: Arrow files, and what Parquet files and `datasets` objects decode to."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader
from typing import Any

import pyarrow as pa

from tunestream.data.blocks import BadRow, Row
from tunestream.data.reading import faults
from tunestream.data.reading.files import ChunkStream, File, LocalFile, spool
from tunestream.data.reading.limits import BLOCK_BYTES, BLOCK_ROWS, ROW_BYTES, ROW_TOO_LONG
from tunestream.data.reading.pieces import Indexed, Part, Piece, Pieces, Sequential, digest_of
from tunestream.data.reading.records import text_size
from tunestream.data.scalars import ClassIndex, Spelled
from tunestream.errors import InputError

ClassNames = dict[str, list[str]]


@contextmanager
def decoding(name: str) -> Iterator[None]:
    """Damaged bytes surface in pyarrow as errors of many kinds."""
    try:
        yield
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError, LookupError, OverflowError, TypeError) as error:
        if "Expected to" in str(error) and "read" in str(error):
            raise faults.cut_short(name, "it ends inside a batch of rows") from None
        raise faults.damaged(name, error) from None


def class_names(schema: pa.Schema) -> ClassNames:
    """The names of the classes in each ClassLabel column, which `datasets` keeps in the metadata."""
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            column: feature["names"]
            for column, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    return {}


def values_of(column: Any) -> list[Any]:
    column.validate(full=True)  # Or a damaged offset would be followed.
    if pa.types.is_float32(column.type):  # Widened, 1.1 would print as 1.100000023841858.
        return [
            None if text in (None, "nan") else Spelled(text) for text in column.cast("string").to_pylist()
        ]
    values: list[Any] = column.to_pylist()
    return (
        [value if value == value else None for value in values]
        if pa.types.is_floating(column.type)
        else values
    )


def rows_of(columns: dict[str, list[Any]], classes: ClassNames) -> list[Row]:
    for column in classes.keys() & columns.keys():
        columns[column] = [_named(value, classes[column]) for value in columns[column]]
    rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    return [BadRow(ROW_TOO_LONG) if _longest(row) > ROW_BYTES else row for row in rows]


def _longest(row: dict[str, Any]) -> int:
    return max(len(value) if type(value) is str else 0 for value in row.values())


def _named(value: Any, names: list[str]) -> Any:
    if not isinstance(value, int):
        return value
    return ClassIndex(value, str(names[value])) if 0 <= value < len(names) else None


def table_rows(table: Any, classes: ClassNames) -> list[Row]:
    return rows_of(dict(zip(table.column_names, map(values_of, table.columns), strict=True)), classes)


def rows_per_block(sample: list[Row]) -> tuple[int, int]:
    """And the bytes of a row. Both from decoded rows, since a dictionary hides their size."""
    row_bytes = 16 + text_size(sample) // max(len(sample), 1)
    return min(1 << max((BLOCK_BYTES // row_bytes).bit_length() - 1, 0), BLOCK_ROWS), row_bytes


def row_locator(name: str, first: int) -> Callable[[int], str]:
    return lambda index: f"{name}:{first + index + 1}"


def table_piece(table: Any, name: str, first: int, size: int, classes: ClassNames) -> Piece:
    sink = pa.BufferOutputStream()
    with decoding(name):
        table.validate(full=True)
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write(table)
    stored = sink.getvalue()

    def rows() -> list[Row]:
        # From the bytes that were hashed: a memory-mapped file could have changed since.
        with decoding(name):
            return table_rows(pa.ipc.open_stream(stored).read_all(), classes)

    return Piece(digest_of(repr(classes), stored.to_pybytes()), size, rows, row_locator(name, first))


def open_table(
    format: str, name: str, length: int, take: Callable[[int, int], Any], classes: ClassNames
) -> Indexed:
    """Rows that `take(start, stop)` gives as a table."""
    with decoding(name):
        step, row_bytes = rows_per_block(table_rows(take(0, min(length, BLOCK_ROWS)), {}) if length else [])

    def piece(index: int) -> Piece:
        start, stop = index * step, min((index + 1) * step, length)
        return table_piece(take(start, stop), name, start, (stop - start) * row_bytes, classes)

    return Indexed(format, length * row_bytes, -(-length // step), piece)


def open_arrow(file: File, head: bytes) -> Part:
    is_stream = not head.startswith(b"ARROW1")
    if is_stream and not isinstance(file, LocalFile):
        return Sequential("Arrow", file.size, lambda: _streamed(file))
    local = file if isinstance(file, LocalFile) else spool(file.chunks(), file.name)
    if not is_stream and local.read(max(local.size - 6, 6), local.size) != b"ARROW1":
        raise faults.cut_short(file.name, "the Arrow footer is missing")
    with decoding(file.name):
        table = (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(pa.memory_map(local.path)).read_all()
    classes = class_names(table.schema)
    return open_table("Arrow", file.name, table.num_rows, lambda start, stop: table[start:stop], classes)


def _streamed(file: File) -> Pieces:
    first = 0
    with decoding(file.name), BufferedReader(ChunkStream(file.chunks())) as stream:
        for batch in pa.ipc.open_stream(stream):
            batch.validate(full=True)
            row_bytes = max(batch.nbytes // max(batch.num_rows, 1), 16)
            for start in range(0, batch.num_rows, step := min(max(BLOCK_BYTES // row_bytes, 1), BLOCK_ROWS)):
                rows = batch.slice(start, step)
                yield table_piece(
                    rows, file.name, first + start, len(rows) * row_bytes, class_names(batch.schema)
                )
            first += batch.num_rows

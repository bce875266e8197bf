"""Records: rows as they are kept in Arrow before they are tokenised, whatever format they came from.

A table of them has the columns `place`, `kind` and `data`. Typed rows lie in a further column, `row`, or
in `row0`, `row1` and so on where files of several schemas were joined.
"""

import pickle
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from tunestream.data.reading.files import File
from tunestream.data.reading.json_rows import PADDING, parse_row
from tunestream.data.reading.limits import ROW_BYTES, ROW_TOO_LONG
from tunestream.data.rows import BadRow, Passage, Row
from tunestream.data.scalars import Spelled, named

Tables = Generator[pa.Table, None, None]
Placed = list[tuple[int, Row]]
"""Rows, each after its place."""

BATCH_ROWS = 1024
SCHEMA = pa.schema({"place": pa.int64(), "kind": pa.int8(), "data": pa.large_binary()})
CLASS_NAME = " (class name)"
"""The suffix of the field that holds the names of a ClassLabel field's values."""


class Kind(IntEnum):
    """What `data` holds. Caches store the values."""

    JSON = 0
    """A line of JSON. It stays text, because the `json` builder turns "007" into 7 and respells dates."""
    BAD = 1
    """The reason why the record is no row."""
    PASSAGE = 2
    """Running text that goes on in the next record."""
    TEXT = 3
    TYPED = 4
    """Nothing: the row is in its own column."""
    PICKLE = 5
    """A generator's row. These never reach a cache that outlasts the run."""


@dataclass(frozen=True)
class Part:
    """The records of one file or Python object. Their places count from 1."""

    format: str
    size: int | None
    """About how many bytes its records take."""
    tables: Callable[[], Tables]
    locate: Callable[[int], str]
    pieces: Callable[[], Sequence[Callable[[], Tables]]] | None = None
    """Its tables in stretches that can be read side by side, where it has several."""
    file: File | None = None
    """Decompressed."""
    encoding: str = ""


def by_line(name: str) -> Callable[[int], str]:
    return lambda line: f"{name}:{line}"


def records_of(places: Any, kinds: Any, data: Any) -> pa.Table:
    """`kinds` is one for all, or one for each."""
    kinds = pa.array(np.full(len(places), kinds, np.int8))
    data = pa.array(data, pa.large_binary())
    return pa.Table.from_arrays([pa.array(places, pa.int64()), kinds, data], schema=SCHEMA)


def generated(records: Callable[[], Iterable[tuple[int, Kind, bytes]]], rows: int = BATCH_ROWS) -> Tables:
    """`records` gives (place, kind, data)."""
    remaining = iter(records())
    while batch := list(islice(remaining, rows)):
        yield records_of(*map(list, zip(*batch, strict=True)))


def shifted(tables: Tables, offset: int) -> Tables:
    for table in tables:
        yield table.set_column(0, "place", pa.array(table["place"].to_numpy() + offset))


def digest_of_table(table: pa.Table) -> str:
    state = xxhash.xxh3_128(str(table.schema.types).encode(errors="replace"))
    for batch in table.combine_chunks().to_batches():
        state.update(batch.serialize())
    return state.hexdigest()


def rows_of(table: pa.Table) -> Placed:
    """A blank line of JSON holds no row."""
    typed = [_typed_rows(table[name]) for name in table.column_names if name.startswith("row")]
    rows: Placed = []
    for place, kind, data, *own in zip(*table.select(SCHEMA.names).to_pydict().values(), *typed, strict=True):
        if kind == Kind.JSON:
            if line := data.decode().strip(PADDING):
                rows.append((place, parse_row(line)))
        elif kind == Kind.TYPED:
            rows.append((place, next(row for row in own if row is not None)))
        elif kind == Kind.BAD:
            rows.append((place, BadRow(data.decode())))
        elif kind == Kind.PICKLE:
            rows.append((place, pickle.loads(data)))
        else:
            rows.append((place, {"text": Passage(data.decode()) if kind == Kind.PASSAGE else data.decode()}))
    return rows


def _typed_rows(column: pa.ChunkedArray) -> Iterable[Row]:
    """None for a record whose row lies in another column."""
    names = [field.name for field in column.type]
    fields = dict(zip(names, map(_values_of, column.flatten()), strict=True))
    for name in filter(lambda name: name + CLASS_NAME in fields, names):
        pairs = zip(fields[name], fields.pop(name + CLASS_NAME), strict=True)
        fields[name] = [named(index, label) for index, label in pairs]
    for is_here, *cells in zip(column.is_valid().to_pylist(), *fields.values(), strict=True):
        if any(type(cell) is str and len(cell) > ROW_BYTES for cell in cells):
            yield BadRow(ROW_TOO_LONG)
        else:
            yield dict(zip(fields, cells, strict=True)) if is_here else None


def _values_of(column: pa.ChunkedArray) -> list[Any]:
    if pa.types.is_float32(column.type):  # Widened, 1.1 would print as 1.100000023841858.
        texts = column.cast("string").to_pylist()
        return [None if text in (None, "nan") else Spelled(text) for text in texts]
    values: list[Any] = column.to_pylist()
    if pa.types.is_floating(column.type):
        return [value if value == value else None for value in values]
    return values

"""Rows with their predictions, as JSON Lines, CSV or Parquet."""

import csv
import logging
import math
from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tunestream.data.labels import as_number
from tunestream.data.scalars import as_json
from tunestream.store.disk import flush

logger = logging.getLogger("tunestream")

Rows = Sequence[Mapping[str, Any]]
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@dataclass
class Columns:
    """Those of the input and those that are added, each with an Arrow type for all of its values."""

    typed: bool = False
    """Whether the types are wanted."""
    stored: dict[str, pa.DataType] = field(default_factory=dict)
    """The types that the input's format declares."""
    types: tuple[dict[str, pa.DataType], ...] = field(default_factory=lambda: ({}, {}))

    def see(self, rows: Rows, added: Rows) -> None:
        for side, types, stored in zip(
            (rows, added), self.types, (self.stored, {"error": pa.string()}), strict=True
        ):
            for name in dict.fromkeys(name for row in side for name in row):
                values = [row.get(name) for row in side] if self.typed else []
                types[name] = _widened(types.get(name, pa.null()), values, stored.get(name))

    @cached_property
    def names(self) -> tuple[dict[str, str], dict[str, str]]:
        """Each side's names as written. An earlier prediction gives way, and any other column stays."""
        own, added = ({name: name for name in types} for types in self.types)
        added["error"] = added.pop("error")
        names, prefix = (own, "input_") if "prediction" in own else (added, "prediction_")
        for name in [name for name in added if name in own]:
            while names[name] in self.types[0]:
                names[name] = prefix + names[name]
            whose = "rows' own" if names is own else "new"
            logger.warning(f"The rows have a column {name}, so the {whose} one is written as {names[name]}.")
        return own, added

    @property
    def schema(self) -> pa.Schema:
        sides = zip(self.names, self.types, strict=True)
        return pa.schema([(new, types[name]) for names, types in sides for name, new in names.items()])

    def joined(self, rows: Rows, added: Rows) -> list[dict[str, Any]]:
        own, new = self.names
        return [
            {own[name]: cell for name, cell in row.items()} | {new[name]: more.get(name) for name in new}
            for row, more in zip(rows, added, strict=True)
        ]


def _widened(kind: pa.DataType, values: list[Any], stored: pa.DataType | None) -> pa.DataType:
    """Values that share no type of Parquet's become text."""
    try:
        schemas = [pa.schema({"": each}) for each in (kind, pa.array(values, stored).type)]
        schema = pa.unify_schemas(schemas, promote_options="permissive")
        pq.ParquetWriter(pa.MockOutputStream(), schema).close()
        return schema.types[0]
    except (pa.ArrowException, OverflowError, TypeError):
        return pa.string()


def _plain(cell: Any) -> Any:
    """JSON has no bytes, and no NaN."""
    if isinstance(cell, Mapping):
        return {key: _plain(item) for key, item in cell.items()}
    if isinstance(cell, list | tuple):
        return [*map(_plain, cell)]
    if type(cell) is float and not math.isfinite(cell):
        return None
    return b64encode(cell).decode() if isinstance(cell, bytes) else cell


def _text(cell: Any) -> str | None:
    if (cell := _plain(cell)) is None or isinstance(cell, str):
        return cell
    return as_json(cell).strip('"')


def _jsonl(file: Path, columns: Columns, chunks: Iterable[Rows]) -> None:
    with file.open("w", encoding="utf-8", newline="") as lines:
        lines.writelines(as_json(_plain(row)) + "\n" for rows in chunks for row in rows)


def _csv(file: Path, columns: Columns, chunks: Iterable[Rows]) -> None:
    """A spreadsheet would run an answer such as =A1, so an apostrophe goes before it."""

    def cell(name: str, text: str | None) -> str | None:
        is_formula = text and text.startswith(_FORMULA_STARTS) and as_number(text) is None
        return f"'{text}" if is_formula and name in columns.names[1].values() else text

    with file.open("w", encoding="utf-8", newline="") as lines:
        (writer := csv.writer(lines)).writerow(names := columns.schema.names)
        writer.writerows([cell(n, _text(row.get(n))) for n in names] for rows in chunks for row in rows)


def _parquet(file: Path, columns: Columns, chunks: Iterable[Rows]) -> None:
    texts = [each.name for each in columns.schema if each.type == pa.string()]
    with pq.ParquetWriter(file, schema := columns.schema) as writer:
        for rows in chunks:
            writer.write_table(
                pa.Table.from_pylist([{**r, **{n: _text(r.get(n)) for n in texts}} for r in rows], schema)
            )


WRITERS = {".jsonl": _jsonl, ".csv": _csv, ".parquet": _parquet}


def write_rows(file: Path, columns: Columns, chunks: Iterable[Rows]) -> None:
    """The file appears whole, or not at all."""
    part = file.with_name(f".{file.name}.part")
    try:
        WRITERS[file.suffix.lower()](part, columns, chunks)
        flush(part)
        part.replace(file)
    finally:
        part.unlink(missing_ok=True)

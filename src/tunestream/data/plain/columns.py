"""Records as columns, and rows of Python objects as the Arrow columns that the cache keeps."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import pyarrow as pa
from datasets.features.features import list_of_np_array_to_pyarrow_listarray
from PIL.Image import Image

from tunestream.data.plain import images
from tunestream.data.plain.features import Column, Faults
from tunestream.data.plain.shard import ARRAY, IMAGE, PLAIN
from tunestream.data.reading.records import CLASS_NAME, rows_of
from tunestream.data.rows import BadRow

Rows = Iterable[tuple[int, Mapping[str, Any]]]
"""Each after its index among the records."""


def columns_of(records: pa.Table) -> tuple[list[int], dict[str, Column], Faults]:
    """The rows' places, and their cells: in Arrow where they were stored there."""
    if records.column_names[3:] == ["row"] and not records["row"].null_count:
        rows = records["row"].combine_chunks()
        columns = {field.name: cells for field, cells in zip(rows.type, rows.flatten(), strict=True)}
        faults = {index: data.decode() for index, data in enumerate(records["data"].to_pylist()) if data}
        return (
            records["place"].to_pylist(),
            {k: v for k, v in columns.items() if not k.endswith(CLASS_NAME)},
            faults,
        )
    placed = rows_of(records)
    faults = {index: row.reason for index, (_, row) in enumerate(placed) if isinstance(row, BadRow)}
    lists = lists_of([row if isinstance(row, Mapping) else {} for _, row in placed])
    return [place for place, _ in placed], {**lists}, faults


def lists_of(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    return {
        name: [row.get(name) for row in rows] for name in dict.fromkeys(name for row in rows for name in row)
    }


def undecodable(name: str, error: Exception) -> str:
    cause = "its format is unknown" if "cannot identify" in str(error) else error
    return f'its "{name}" is no image that can be decoded ({cause}). Replace it, or remove it'


class _ImageBytes(bytes):
    pass


def stored_columns(rows: Rows, faults: Faults) -> tuple[list[int], dict[str, pa.Array]]:
    """The indices of the rows that Arrow can hold, and their columns. The others are added to `faults`."""
    found = {}
    for index, row in rows:
        found[index] = cells = dict(row)
        if not row:
            faults[index] = "it has no columns"
        for name, cell in row.items():
            if isinstance(cell, Image):
                try:
                    cells[name] = _ImageBytes(images.stored(cell, getattr(cell, "original", None)))
                except OSError as error:  # Pillow reads the pixels only now.
                    faults[index] = undecodable(name, error)
            elif hasattr(cell, "__array__"):
                cells[name] = np.asarray(cell)[()]
    while True:
        kept, columns = [index for index in found if index not in faults], {}
        for name, values in lists_of([found[index] for index in kept]).items():
            try:
                kind, column = _as_arrow(values)
            except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
                faults.update((kept[at], f'its "{name}" {why}') for at, why in _misfits(values, error))
                break
            columns[f"{kind}{name}"] = column
        else:
            return kept, columns


def _as_arrow(cells: list[Any]) -> tuple[str, pa.Array]:
    first = next((cell for cell in cells if cell is not None), None)
    if isinstance(first, np.ndarray):
        return ARRAY, list_of_np_array_to_pyarrow_listarray(cells)
    return (
        (IMAGE, pa.array(cells, pa.large_binary()))
        if isinstance(first, _ImageBytes)
        else (PLAIN, pa.array(cells))
    )


def _misfits(cells: list[Any], error: Exception) -> Iterator[tuple[int, str]]:
    """The cells of another kind than most. Where there are none, all of them."""
    kinds = {
        at: "number" if isinstance(c, Number) else type(c).__name__
        for at, c in enumerate(cells)
        if c is not None
    }
    usual = Counter(kinds.values()).most_common(1)[0][0]
    if odd := [at for at, kind in kinds.items() if kind != usual]:
        return ((at, f"is {cells[at]!r:.40}, where other rows have a {usual}") for at in odd)
    return ((at, f"can't be stored in one column with the others ({error})") for at in kinds)

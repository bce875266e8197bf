"""A source's records as typed columns, filtered and transformed. The cache keeps what comes out."""

import inspect
import os
import sys
import threading
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from numbers import Number
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from datasets.features.features import list_of_np_array_to_pyarrow_listarray
from datasets.fingerprint import Hasher
from PIL.Image import Image

from tunestream.config.source import RowSource, Source
from tunestream.data.cache.folder import key_of
from tunestream.data.plain import images
from tunestream.data.plain.features import Column, Faults, as_list, numeric_types, parse_features, typed
from tunestream.data.plain.shard import ARRAY, IMAGE, PLAIN, digests_of
from tunestream.data.reading.media import MediaFiles
from tunestream.data.reading.records import CLASS_NAME, Placed, rows_of
from tunestream.data.reading.sheets import SPREADSHEET
from tunestream.data.reading.steps import called
from tunestream.data.rows import BadRow
from tunestream.data.shards import Reader
from tunestream.data.shards.windows import Divided, Window
from tunestream.errors import InputError, suggest

_HEAD_ROWS, _HEAD_TABLES, _TYPED_ROWS = 32, 32, 65536
_SHARD_BYTES = 4 << 20
"""Of what comes out, which for paths of images is far more than what goes in."""
_BULK_BYTES, _BULK_ROWS = 128 << 20, 40960

Rows = Iterable[tuple[int, Mapping[str, Any]]]
"""Each after its index among the records."""


class ColumnReader(Reader):
    def __init__(self, source: Source, **options: Any) -> None:
        assert isinstance(source, RowSource)
        load = dict(source.load)
        self.features, self._is_batched = (
            parse_features(load.pop("features", None) or {}, source.name),
            source.batched,
        )
        super().__init__(source.model_copy(update={"load": load}), **options)
        self._decimal = "," if "semicolons" in self.format else "."
        try:
            code = _key_of_function(self.steps.filter), _key_of_function(self.steps.transform)
            self.features = (
                self._found_features(source.name, key_of(self.mode, load, self.format)) | self.features
            )
            heads = (self.rows(records) for records in islice(self.in_order(_HEAD_ROWS), _HEAD_TABLES))
            self.head = next(
                filter(None, ([row for _, row in head if isinstance(row, dict)] for head in heads)), []
            )
        except BaseException:
            self.close()
            raise
        self.columns: dict[str, pa.Array] = self.head[0] if self.head else {}
        """Of its first rows."""
        self.outputs["head"] = key_of(sorted(self.columns), digests_of(self.columns))
        self.steps_key = key_of(code, self._is_batched, self.features, self.outputs)
        self._row_bytes = sum(column.nbytes / len(column) for column in self.columns.values())
        self.windows = Divided(self.windows, max(1, int(_SHARD_BYTES / (self._row_bytes + 1))))

    def rows(self, records: pa.Table, keep: bool = False) -> Placed:
        """Each good row stands as one dict, the same for all, which holds them as Arrow columns."""
        places, columns, faults = _columns_of(records)
        for name, feature in self.features.items():
            if name in columns and not isinstance(feature, datasets.Image | datasets.Audio):
                columns[name] = typed(name, columns[name], feature, self._decimal, faults)
        kept = [index for index in range(len(places)) if index not in faults]
        has_images = any(isinstance(feature, datasets.Image) for feature in self.features.values())
        if self.steps.any or has_images or any(isinstance(column, list) for column in columns.values()):
            with self._locks.setdefault(os.getpid(), threading.RLock()):
                kept, stored = _stored(self._stepped(self._decoded(columns, kept, faults), places), faults)
        else:
            stored = {
                PLAIN + name: column.take(kept) if faults and kept else column
                for name, column in columns.items()
            }
        rows = dict.fromkeys(kept, stored) | {index: BadRow(reason) for index, reason in faults.items()}
        return [(place, rows.get(index)) for index, place in enumerate(places)]

    def bulk(self, windows: Sequence[Window]) -> float:
        """Rows are cheaper than tokens, so more are surveyed, unless they must be waited for."""
        rows = sum(window.rows for window in windows)
        return (
            max(rows * self._row_bytes / _BULK_BYTES, rows / _BULK_ROWS)
            if self.origin.size
            else super().bulk(windows)
        )

    def _conversation(self, source: Source) -> None:
        return None

    def _found_features(self, name: str, key: str) -> dict[str, Any]:
        if isinstance(media := self.origin.dataset, MediaFiles):
            labels = {"label": datasets.ClassLabel(names=media.classes)} if media.classes else {}
            return labels | ({"image": datasets.Image()} if media.column == "image" else {})
        first = next(self.in_order(_HEAD_ROWS), None)
        columns = {} if first is None else _columns_of(first)[1]
        is_table = any(kind in self.format for kind in ("CSV", "TSV", SPREADSHEET))
        if is_table and (unknown := [column for column in self.features if column not in columns]):
            raise InputError(
                f'{name} has no column "{unknown[0]}" for load.features. {suggest(unknown[0], columns)}'
            )
        if not is_table:
            return {column: datasets.Image() for column, cells in columns.items() if _holds_images(cells)}
        if (types := self.entry.get_note(key)) is None:
            tables = islice(
                self.windows.in_order(_TYPED_ROWS), -(-self.windows.window(0).rows // _TYPED_ROWS)
            )
            self.entry.put_note(
                key, types := numeric_types((_columns_of(each)[1] for each in tables), self._decimal)
            )
        return {column: datasets.Value(kind) for column, kind in types.items()}

    def _decoded(self, columns: Mapping[str, Column], kept: list[int], faults: Faults) -> Rows:
        """One at a time, so that only what the transform makes of a photograph is held."""
        lists = {name: as_list(column) for name, column in columns.items()}
        encoded = [name for name in lists if isinstance(self.features.get(name), datasets.Image)]
        for index in kept:
            row = {name: cells[index] for name, cells in lists.items()}
            try:
                for name in (name for name in encoded if row[name] is not None):
                    original, row[name] = row[name], images.decoded(row[name])
                    if not self.steps.transform and isinstance(original, dict):
                        row[name].original = original["bytes"]
            except Exception as error:  # Pillow's decoders raise errors of every kind.
                faults[index] = _undecodable(name, error)
            else:
                yield index, row

    def _stepped(self, rows: Rows, places: list[int]) -> Rows:
        keeps, transform = self.steps.filter, self.steps.transform
        if transform is None or not self._is_batched:
            stepped = ((index, self.steps.apply(row, self.locate, places[index])) for index, row in rows)
            return ((index, row) for index, row in stepped if isinstance(row, Mapping))
        kept = {
            index: row
            for index, row in rows
            if keeps is None or called("filter", keeps, row, partial(self.locate, places[index]))
        }
        if not kept:
            return ()

        def where() -> str:
            return f"The batch that starts with {self.locate(places[min(kept)])}"

        batch = called("transform", transform, _lists_of(list(kept.values())), where)
        for name, cells in batch.items():
            if not hasattr(cells, "__len__") or len(cells) != len(kept):
                raise InputError(
                    f'{where()}: "{name}" must have a cell for each of its {len(kept)} rows. '
                    "To drop rows, use a filter."
                )
        return zip(
            kept,
            (dict(zip(batch, cells, strict=True)) for cells in zip(*batch.values(), strict=True)),
            strict=True,
        )


def _columns_of(records: pa.Table) -> tuple[list[int], dict[str, Column], Faults]:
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
    lists = _lists_of([row if isinstance(row, Mapping) else {} for _, row in placed])
    return [place for place, _ in placed], {**lists}, faults


def _lists_of(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    return {
        name: [row.get(name) for row in rows] for name in dict.fromkeys(name for row in rows for name in row)
    }


def _holds_images(column: Column) -> bool:
    """`datasets` stores images and audio alike."""
    for cell in as_list(column) if isinstance(column, list | pa.StructArray) else ():
        with suppress(Exception):
            if cell.keys() == {"bytes", "path"}:
                return images.decoded(cell) is not None
    return False


def _undecodable(name: str, error: Exception) -> str:
    cause = "its format is unknown" if "cannot identify" in str(error) else error
    return f'its "{name}" is no image that can be decoded ({cause}). Replace it, or remove it'


class _ImageBytes(bytes):
    pass


def _stored(rows: Rows, faults: Faults) -> tuple[list[int], dict[str, pa.Array]]:
    """The indices of the rows that Arrow can hold, and their columns. The others are added to `faults`."""
    found = {}
    for index, row in rows:
        found[index] = cells = dict(row)
        for name, cell in row.items():
            if isinstance(cell, Image):
                try:
                    cells[name] = _ImageBytes(images.stored(cell, getattr(cell, "original", None)))
                except OSError as error:  # Pillow reads the pixels only now.
                    faults[index] = _undecodable(name, error)
            elif hasattr(cell, "__array__"):
                cells[name] = np.asarray(cell)[()]
    while True:
        kept, columns = [index for index in found if index not in faults], {}
        for name, values in _lists_of([found[index] for index in kept]).items():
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


def _key_of_function(function: Any) -> str | None:
    """Its code and the values that it refers to. `datasets` knows an imported function only by its name."""
    try:
        module, text = inspect.getmodule(getattr(function, "func", function)), ""
        with suppress(OSError, TypeError):
            text = inspect.getsource(module) if module and module is not sys.modules["__main__"] else ""
        return key_of(Hasher.hash(function), text)
    except Exception:  # It holds something that can't be pickled, so it is run again.
        return uuid.uuid4().hex

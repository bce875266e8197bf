"""A source's records as typed columns, filtered and transformed. The cache keeps what comes out."""

import logging
import math
import os
import threading
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.compute as pc
from datasets.fingerprint import Hasher

from tunestream.code_digest import code_digest
from tunestream.config.source import RowSource, Source
from tunestream.data.cache.folder import key_of
from tunestream.data.cache.opened_files import noting_files, with_files
from tunestream.data.plain import images
from tunestream.data.plain.columns import Rows, columns_of, lists_of, stored_columns, undecodable
from tunestream.data.plain.features import Column, Faults, as_list, numeric_types, parse_features, typed
from tunestream.data.plain.shard import PLAIN, digests_of
from tunestream.data.reading.media import MediaFiles
from tunestream.data.reading.objects import rows_in
from tunestream.data.reading.records import Placed
from tunestream.data.reading.sheets import SPREADSHEET
from tunestream.data.reading.steps import called
from tunestream.data.rows import BadRow
from tunestream.data.shards import Reader
from tunestream.data.shards.windows import Divided, Window
from tunestream.errors import InputError, suggest

logger = logging.getLogger("tunestream")

_HEAD_ROWS, _HEAD_TABLES, _TYPED_ROWS = 32, 32, 65536
_SHARD_BYTES = 4 << 20
"""Of what comes out, which for paths of images is far more than what goes in."""
_BULK_BYTES, _BULK_ROWS = 128 << 20, 40960
"""What counts in a survey as 1 MB of text does."""


class ColumnReader(Reader):
    def __init__(self, source: Source, **options: Any) -> None:
        assert isinstance(source, RowSource)
        load = dict(source.load)
        self.features = parse_features(load.pop("features", None) or {}, source.name)
        super().__init__(source.model_copy(update={"load": load}), **options)
        self._is_batched, self._decimal = source.batched, "," if "semicolons" in self.format else "."
        self.columns: Mapping[str, pa.Array] = {}
        """Of its first rows."""
        self.untransformed: Mapping[str, Column] = {}
        """The same, as the filter and the transform get them."""
        try:
            self.features = self._found_features(source.name, key_of(self.mode, load)) | self.features
            self._read_head(source.name)
        except BaseException:
            self.close()
            raise
        self._row_bytes = sum(column.nbytes / len(column) for column in self.columns.values())
        self.windows = Divided(self.windows, max(1, int(_SHARD_BYTES / (self._row_bytes + 1))))

    def rows(self, records: pa.Table, keep: bool = False) -> Placed:
        """Each good row stands as one dict, the same for all, which holds them as Arrow columns."""
        places, columns, faults = columns_of(records)
        for name, feature in self.features.items():
            if name in columns and not isinstance(feature, datasets.Image | datasets.Audio):
                columns[name] = typed(name, columns[name], feature, self._decimal, faults)
        self.untransformed = self.untransformed or columns
        kept = [index for index in range(len(places)) if index not in faults]
        has_images = any(isinstance(feature, datasets.Image) for feature in self.features.values())
        if self.steps.any or has_images or any(isinstance(column, list) for column in columns.values()):
            with self._locks.setdefault(os.getpid(), threading.RLock()):
                kept, stored = stored_columns(
                    self._stepped(self._decoded(columns, kept, faults), places), faults
                )
        else:
            stored = {
                PLAIN + name: pc.take(column, kept) if faults and kept else column
                for name, column in columns.items()
            }
        rows = dict.fromkeys(kept, stored) | {index: BadRow(reason) for index, reason in faults.items()}
        return [(place, rows.get(index)) for index, place in enumerate(places)]

    def bulk(self, windows: Sequence[Window]) -> float:
        """Rows are cheaper than tokens, so more are surveyed, unless they must be waited for."""
        if not self.origin.size:
            return super().bulk(windows)
        return sum(window.rows for window in windows) * max(self._row_bytes / _BULK_BYTES, 1 / _BULK_ROWS)

    def _conversation(self, source: Source) -> None:
        return None

    def _read_head(self, name: str) -> None:
        """What the functions make of the first rows is part of their key, since they may read anything."""

        def mapped(records: pa.Table) -> str:
            self.columns = next((row for _, row in self.rows(records) if isinstance(row, dict)), {})
            return key_of(sorted(self.columns), digests_of(self.columns))

        code = _key_of_functions((self.steps.filter, self.steps.transform))
        for records in islice(self.in_order(_HEAD_ROWS), _HEAD_TABLES):
            with noting_files(opened := set[str]()):
                self.outputs["head"] = output = mapped(records)
            self.steps_key = with_files(
                self.entry, key_of(code, self._is_batched, self.features, output), opened
            )
            if self.columns:
                self.head, is_new = [self.columns], self.steps.any and not self.entry.get_note(self.steps_key)
                if is_new and mapped(records) != output:
                    logger.warning(
                        f"{name}: its filter or transform gives another result each time, so one is kept "
                        "for all epochs, and the stream can't be resumed. Do random steps in `augment`."
                    )
                elif is_new:
                    self.entry.put_note(self.steps_key, True)
                return

    def _found_features(self, name: str, key: str) -> dict[str, Any]:
        if isinstance(media := self.origin.dataset, MediaFiles):
            labels = {"label": datasets.ClassLabel(names=media.classes)} if media.classes else {}
            return labels | ({"image": datasets.Image()} if media.column == "image" else {})
        first = next(self.in_order(_HEAD_ROWS), None)
        columns = {} if first is None else columns_of(first)[1]
        is_table = any(kind in self.format for kind in ("CSV", "TSV", SPREADSHEET))
        if is_table and (unknown := [column for column in self.features if column not in columns]):
            raise InputError(
                f'{name} has no column "{unknown[0]}" for load.features. {suggest(unknown[0], columns)}'
            )
        if not is_table:
            return {column: datasets.Image() for column, cells in columns.items() if _holds_images(cells)}
        if (types := self.entry.get_note(key)) is None:
            count = math.ceil(self.windows.window(0).rows / _TYPED_ROWS)
            tables = (columns_of(each)[1] for each in islice(self.windows.in_order(_TYPED_ROWS), count))
            self.entry.put_note(key, types := numeric_types(tables, self._decimal))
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
                faults[index] = undecodable(name, error)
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

        batch = called("transform", transform, lists_of(list(kept.values())), where)
        for name, cells in batch.items():
            if not hasattr(cells, "__len__") or len(cells) != len(kept):
                raise InputError(
                    f'{where()}: "{name}" must have a cell for each of its {len(kept)} rows. '
                    "To drop rows, use a filter."
                )
        return zip(kept, rows_in(batch), strict=True)


def _holds_images(column: Column) -> bool:
    """`datasets` stores images and audio alike."""
    for cell in as_list(column) if isinstance(column, list | pa.StructArray) else ():
        with suppress(Exception):
            if cell.keys() == {"bytes", "path"}:
                return images.decoded(cell) is not None
    return False


def _key_of_functions(functions: Any) -> str:
    """`datasets` knows an imported function only by its name, so the user's modules are followed too."""
    try:
        return key_of(Hasher.hash(functions), code_digest(functions, Hasher.hash))
    except Exception:  # They hold something that can't be pickled, so they are run again.
        return uuid.uuid4().hex

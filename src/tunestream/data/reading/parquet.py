"""Parquet files, as blocks of a few rows whatever the size of their row groups."""

from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial, reduce
from itertools import accumulate
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tunestream.data.blocks import Row
from tunestream.data.reading import faults, thrift
from tunestream.data.reading.arrow import (
    class_names,
    decoding,
    row_locator,
    rows_of,
    rows_per_block,
    table_rows,
    values_of,
)
from tunestream.data.reading.files import File, ForkSafeLock, RangeStream
from tunestream.data.reading.limits import BLOCK_ROWS
from tunestream.data.reading.parquet_pages import CODECS, Pages, Run, Span, span_of
from tunestream.data.reading.pieces import Indexed, Part, Piece, digest_of

_SMALL_GROUP_BYTES = 2 << 20
"""A row group up to this size is decoded whole."""
_DECODED_BYTES = 48 << 20
"""The most that is kept of decoded groups and pages, over all files."""


def open_parquet(file: File) -> Part:
    size = file.size or 0
    if size < 12 or file.read(size - 4, size) != b"PAR1":
        raise faults.cut_short(file.name, "the Parquet footer is missing")
    with decoding(file.name):
        parquet = _Parquet(file)
    return Indexed(
        "Parquet",
        parquet.first_rows[-1] * parquet.row_bytes,
        parquet.first_blocks[-1],
        parquet.piece,
        dear=file.remote,
    )


class _Parquet:
    def __init__(self, file: File) -> None:
        self.file, size = file, file.size or 0
        footer = file.read(max(size - 8 - int.from_bytes(file.read(size - 8, size - 4), "little"), 0), size)
        self.metadata = pq.read_metadata(pa.BufferReader(footer))
        self.leaves = [self.metadata.schema.column(leaf) for leaf in range(self.metadata.num_columns)]
        self.schema = self.metadata.schema.to_arrow_schema().with_metadata(self.metadata.metadata or {})
        self.classes = class_names(self.schema)
        decoder = thrift.Decoder(footer)
        self.has_plain_footer = list(decoder.struct(until=2)) == [1, 2]
        self.stored_schema = footer[: decoder.position]
        self.identity = digest_of(self.stored_schema, repr(self.classes), str(self.schema.remove_metadata()))
        self.pages, self.hash_of = lru_cache(4096)(self._pages), lru_cache(16384)(self._hash_of)
        self.is_paged, self.chunks = lru_cache(4096)(self._is_paged), lru_cache(4096)(self._chunks)
        lengths = [self.metadata.row_group(group).num_rows for group in range(self.metadata.num_row_groups)]
        if min(lengths, default=0) < 0 or sum(lengths) != self.metadata.num_rows:
            raise ValueError("its row groups don't add up")
        self.first_rows = [0, *accumulate(lengths)]
        self.step, self.row_bytes = rows_per_block(self._sample(lengths))
        self.first_blocks = [0, *accumulate(-(-length // self.step) for length in lengths)]

    def _sample(self, lengths: list[int]) -> list[Row]:
        group = next((group for group, length in enumerate(lengths) if length), None)
        return [] if group is None else self._rows(group, 0, min(lengths[group], BLOCK_ROWS))

    def piece(self, index: int) -> Piece:
        group = bisect_right(self.first_blocks, index) - 1
        start = (index - self.first_blocks[group]) * self.step
        stop = min(start + self.step, self.first_rows[group + 1] - self.first_rows[group])

        def rows() -> list[Row]:
            with decoding(self.file.name):
                return self._rows(group, start, stop)

        with decoding(self.file.name):
            if self.is_paged(group):
                runs = [
                    run
                    for leaf in range(len(self.leaves))
                    for run in self.pages(group, leaf).covering(start, stop)
                ]
                stored = [f"{run.first_row} {self.hash_of(span)}" for run in runs for span in run.spans]
            else:
                stored = [self.hash_of(self._span(group))]
        digest = digest_of(self.identity, f"{start} {stop}", *stored)
        locate = row_locator(self.file.name, self.first_rows[group] + start)
        return Piece(digest, (stop - start) * self.row_bytes, rows, locate)

    def _rows(self, group: int, start: int, stop: int) -> list[Row]:
        if not self.is_paged(group):
            table = _decoded.get((self, group), partial(self._decode_group, group))
            return table_rows(table.slice(start, stop - start), self.classes)
        leaves = iter(range(len(self.leaves)))
        columns = {
            field.name: reduce(
                _zipped,
                [self._leaf_values(group, next(leaves), start, stop) for _ in range(_leaves_in(field.type))],
            )
            for field in self.schema
        }
        return rows_of(columns, self.classes)

    def _leaf_values(self, group: int, leaf: int, start: int, stop: int) -> list[Any]:
        values = []
        for run in self.pages(group, leaf).covering(start, stop):
            column = _decoded.get((self, run.span), partial(self._decode_run, group, leaf, run))
            values += values_of(column[max(start - run.first_row, 0) : stop - run.first_row])
        return values

    def _decode_run(self, group: int, leaf: int, run: Run) -> Any:
        stored = [self._checked(span) for span in run.spans]
        return self.pages(group, leaf).decode(run, stored, self.stored_schema, leaf, len(self.leaves))

    def _decode_group(self, group: int) -> Any:
        span = self._span(group)
        with RangeStream(_Excerpt(self.file, span[0], self._checked(span))) as stream:
            reader = pq.ParquetFile(
                stream, metadata=self.metadata, pre_buffer=False, page_checksum_verification=True
            )
            table = reader.read_row_group(group, use_threads=False)
        if table.num_rows != self.first_rows[group + 1] - self.first_rows[group]:
            raise ValueError("a row group has lost rows")
        return table

    def _checked(self, span: Span) -> bytes:
        """Hashes are remembered, so bytes that are read later must be the ones that were hashed."""
        data = self.file.read(*span)
        if digest_of(data) != self.hash_of(span):
            raise faults.changed(self.file.name)
        return data

    def _hash_of(self, span: Span) -> str:
        return digest_of(self.file.read(*span)) or ""

    def _span(self, group: int) -> Span:
        spans = [span_of(chunk) for chunk in self.chunks(group)]
        return min(start for start, _ in spans), max(stop for _, stop in spans)

    def _chunks(self, group: int) -> list[Any]:
        # Asked for a damaged chunk's metadata, pyarrow aborts the process. Its reader raises instead,
        # and looks at every chunk before it reads a byte. So one is started on a file with no bytes.
        nothing = _Excerpt(self.file, 0, b"")
        with RangeStream(nothing) as stream:
            reader = pq.ParquetFile(stream, metadata=self.metadata, pre_buffer=False, buffer_size=64)
            try:
                next(reader.iter_batches(1, row_groups=[group], use_threads=False), None)
            except (pa.ArrowException, OSError):
                if not nothing.was_read:
                    raise
        return [self.metadata.row_group(group).column(leaf) for leaf in range(len(self.leaves))]

    def _pages(self, group: int, leaf: int) -> Pages:
        return Pages(self.file, self.chunks(group)[leaf], self.leaves[leaf].max_repetition_level)

    def _is_paged(self, group: int) -> bool:
        stored = self.metadata.row_group(group)
        decoded_bytes = max(stored.total_byte_size, 64 * stored.num_rows)  # A dictionary hides the true size.
        return (
            decoded_bytes > _SMALL_GROUP_BYTES * (8 if self.file.remote else 1)
            and self.has_plain_footer
            and all(chunk.compression in CODECS for chunk in self.chunks(group))
            and sum(_leaves_in(field.type) for field in self.schema) == len(self.leaves)
        )


def _leaves_in(kind: Any) -> int:
    """0 for a map, whose keys and values can't be read apart."""
    if pa.types.is_map(kind):
        return 0
    return sum(_leaves_in(kind.field(at).type) for at in range(kind.num_fields)) if kind.num_fields else 1


def _zipped(first: Any, second: Any) -> Any:
    """One nested value from two views of it, each with some of its fields."""
    if isinstance(first, dict):
        return {
            **first,
            **{key: _zipped(first[key], item) if key in first else item for key, item in second.items()},
        }
    return (
        [_zipped(*pair) for pair in zip(first, second, strict=True)] if isinstance(first, Sequence) else first
    )


class _Excerpt(File):
    """A file of which one stretch is at hand."""

    def __init__(self, file: File, start: int, data: bytes) -> None:
        self.name, self._size, self._start, self._data = file.name, file.size, start, data
        self.was_read = False

    @property
    def size(self) -> int | None:
        return self._size

    def read(self, start: int, stop: int) -> bytes:
        self.was_read = True
        return self._data[start - self._start : stop - self._start] if start >= self._start else b""


class _Decoded:
    """The most recently used Arrow data, up to a size."""

    def __init__(self) -> None:
        self._kept: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._lock, self._bytes = ForkSafeLock(), 0

    def get(self, key: Hashable, decode: Callable[[], Any]) -> Any:
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
                return self._kept[key][0]
        data = decode()
        with self._lock:
            if key not in self._kept:
                self._kept[key] = data, data.get_total_buffer_size() + 4096
                self._bytes += self._kept[key][1]
            while self._bytes > _DECODED_BYTES and len(self._kept) > 1:
                self._bytes -= self._kept.popitem(last=False)[1][1]
        return data


_decoded = _Decoded()

"""A source of any kind behind one interface: its mode, its shards, and their rows."""

import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from enum import StrEnum
from functools import cache, partial
from typing import Any

import pyarrow as pa

from tunestream.config.source import Source
from tunestream.data.cache.entry import CacheEntry
from tunestream.data.cache.folder import key_of
from tunestream.data.reading import conversations, faults
from tunestream.data.reading.fingerprints import digest_of, fits, of_files, of_output
from tunestream.data.reading.folders import suffix_of
from tunestream.data.reading.media import MediaFiles
from tunestream.data.reading.objects import open_object
from tunestream.data.reading.options import Options
from tunestream.data.reading.origin import Origin
from tunestream.data.reading.paths import open_path
from tunestream.data.reading.records import Placed, Tables, rows_of, shifted
from tunestream.data.reading.steps import Steps
from tunestream.data.reading.tables import from_generator
from tunestream.data.rows import FILE_STRIDE, Row
from tunestream.data.shards.saved import FILE_WINDOWS, UNSIZED_WINDOWS, SavedWindows
from tunestream.data.shards.seekable import DatasetRows, MediaRows, Ranges, has_ranges
from tunestream.data.shards.windows import Window, Windows
from tunestream.urls import redact

logger = logging.getLogger("tunestream")

_VERSION = 2
"""Part of every key in the cache. Raise it when the same bytes come to give other records or shards."""
PREPARED_BYTES, PREPARED_DOWNLOAD_BYTES = 2 << 30, 256 << 20
RANGES_BYTES, RANGES_DOWNLOAD_BYTES = 64 << 20, 8 << 20
INTERLEAVED = 16
_NOTED_OUTPUTS = 32
_ROWS_PER_MB = 4096
_NOT_IN_KEY = {"storage_options", "token", "data_files", "data_dir", "cache_dir"}


class Mode(StrEnum):
    """It decides the order of examples, so studies and stream states store it."""

    PREPARED = "prepared"
    RANGES = "ranges"
    INDEXED = "indexed"
    STREAMED = "streamed"


class Reader:
    """Opening one reads enough to know the format, and hashes a source that is to be prepared."""

    head: Sequence[Row] = ()
    """Its first good rows, if opening has read them."""
    steps_key: str | None = None
    """What stands for its filter and transform in the cache. Without one, the rows that they return do."""

    def __init__(
        self,
        source: Source,
        *,
        passage_bytes: int = 16384,
        mode: str | None = None,
        keeps_blank: bool = False,
    ) -> None:
        self.steps, options = Steps(source), Options.of(source, passage_bytes, keeps_blank)
        self.origin = origin = (
            open_path(source, options) if source.path is not None else open_object(source, options.split)
        )
        self.format = origin.format
        self.stamp = self._last_seen = origin.stamp()
        """Of the content that `digest` stands for."""
        self.digest = cache(origin.digest)
        self.outputs: dict[str, str] = {}
        """Hashes of what its filter and transform made of the first shards that were read, by number."""
        self._kept: dict[int, Row] = {}
        self._locks: dict[int, threading.RLock] = {}
        """Users' functions need not be thread-safe. By process, since a fork may inherit a held lock."""
        self.conversation = self._conversation(source)
        self.mode = self._mode(mode)
        load = ascii({key: value for key, value in source.load.items() if key not in _NOT_IN_KEY})
        content = None if " at 0x" in load else self._content()  # Such as a function, whose code can change.
        self.entry = CacheEntry(
            key_of(_VERSION, content) if content else None, redact(source.path or source.name)
        )
        suffixes = sorted({suffix_of(file.name) for file in origin.files})
        reading = [origin.format, origin.variant, suffixes, sorted(options.wanted), passage_bytes]
        reading += ["blank rows"] * keeps_blank
        self._is_interleaved = self.mode == Mode.STREAMED and bool(origin.files) and not self.conversation
        self.windows = self._windows(source.name, key_of(self.mode, load, self.conversation, reading))
        self.locate = self.windows.locate if isinstance(self.windows, Ranges) else origin.locate

    def fingerprint(self) -> str | None:
        """Of the data and the user's functions. It is the same for a moved or copied file."""
        found = self.origin.fingerprint()
        return found and digest_of(found, self.steps.code())

    def in_order(self, rows: int) -> Iterator[pa.Table]:
        """All records in file order, in tables of up to about so many."""
        if self._is_interleaved:
            tables = self.origin.in_order()
            return (table.slice(start, rows) for table in tables for start in range(0, len(table), rows))
        return self.windows.in_order(rows)

    def rows(self, records: pa.Table, keep: bool = False) -> Placed:
        """Filtered and transformed, each after its place. With `keep`, their next use calls no function."""

        def step(place: int, row: Row) -> Row:
            row = self._kept.pop(place) if place in self._kept else self.steps.apply(row, self.locate, place)
            if keep and self.steps.any:
                self._kept[place] = row
            return row

        with self._locks.setdefault(os.getpid(), threading.RLock()):
            rows = rows_of(records)
            if self.conversation:
                return conversations.joined(rows, self.conversation, step)
            return [(place, step(place, row)) for place, row in rows] if self.steps.any else rows

    def bulk(self, windows: Sequence[Window]) -> float:
        """What a survey counts them as: their MB, each of at most 4,096 rows."""
        return max(sum(w.size for w in windows) / 2**20, sum(w.rows for w in windows) / _ROWS_PER_MB)

    def note_output(self, window: int, shard: int, rows: Placed) -> None:
        if not window and len(self.outputs) < _NOTED_OUTPUTS and str(shard) not in self.outputs:
            self.outputs[str(shard)] = of_output([row for _, row in rows])

    def gives(self, outputs: Mapping[str, str]) -> bool:
        """Whether its functions still return what an earlier reader noted. That can't be told from their
        code: they may read a file, a variable, a database or a service."""
        for shard in outputs:
            if shard not in self.outputs and int(shard) < self.windows.window(0).shards:
                rows = self.rows(self.windows.shard(0, int(shard)).records(), keep=True)
                self.outputs[shard] = of_output([row for _, row in rows])
        return all(self.outputs.get(shard) == digest for shard, digest in outputs.items())

    def accept(self, stamp: list[list[Any]]) -> None:
        """The files' times have moved, and their content is known to be the same."""
        self.stamp = self._last_seen = stamp

    def close(self) -> None:
        self.windows.close()
        self.entry.close()

    def _conversation(self, source: Source) -> str | None:
        return source.conversation or conversations.evident_column(source, self._first_records)

    def _first_records(self) -> pa.Table | None:
        # Looking at the first rows of a generator would run it once more than its author expects.
        if self.origin.size is None:
            return None
        with closing(self.origin.tables(0)) as tables:
            return next(tables, None)

    def _mode(self, stored: str | None) -> Mode:
        origin, size = self.origin, self.origin.size
        if origin.dataset is not None and not self.conversation:
            return Mode.INDEXED
        if stored in (Mode.PREPARED, Mode.STREAMED):
            return Mode(stored)
        is_large = stored or (size or 0) > (RANGES_DOWNLOAD_BYTES if origin.remote else RANGES_BYTES)
        if is_large and not self.conversation and has_ranges(origin):
            return Mode.RANGES
        fits = size is not None and size <= (PREPARED_DOWNLOAD_BYTES if origin.remote else PREPARED_BYTES)
        return Mode.PREPARED if fits else Mode.STREAMED

    def _content(self) -> object:
        """What names its entry in the cache. Only a small source can be hashed before its first example."""
        if self.mode in (Mode.INDEXED, Mode.RANGES):
            return self.origin.fingerprint()
        if not self.origin.files:
            return None
        if self.mode == Mode.PREPARED and not self.origin.remote:
            return self.digest()
        if self.origin.remote and not all(stamp[1] for stamp in self.stamp) and not fits(self.origin.files):
            return None  # Its server gives neither an ETag nor a date, so an edit would not show.
        return of_files(self.origin.files), self.stamp

    def _windows(self, name: str, key: str) -> Windows:
        origin, column = self.origin, self.conversation
        if self.mode == Mode.RANGES:
            return Ranges(origin, self._check_unchanged)
        if self.mode == Mode.INDEXED:
            return MediaRows(origin) if isinstance(origin.dataset, MediaFiles) else DatasetRows(origin)

        def tables() -> Tables:
            with closing(_interleaved(origin) if self._is_interleaved else origin.in_order()) as found:
                yield from conversations.keyed(found, column, name) if column else found

        shards = () if self.mode == Mode.PREPARED else FILE_WINDOWS if origin.files else UNSIZED_WINDOWS
        return SavedWindows(origin, tables, self._check_unchanged, self.entry, key, shards)

    def _check_unchanged(self) -> None:
        stamp, is_hashed = self.origin.stamp(), self.mode == Mode.PREPARED
        for file, before, now in zip(self.origin.files, self._last_seen, stamp, strict=True):
            if before[:2] != now[:2] or (
                before != now and is_hashed and self.origin.digest() != self.digest()
            ):
                raise faults.changed(file.name)
            if before != now and not is_hashed:
                logger.warning(f"{file.name} may have been edited while it was read: its change time moved.")
        self._last_seen = stamp


def _interleaved(origin: Origin) -> Tables:
    """Batches from several files at a time, or of few Parquet files, from several row groups."""
    pieces: list[tuple[int, Callable[[], Tables]]] = []
    for number in range(origin.count):
        split = origin.part(number).pieces if origin.count < INTERLEAVED else None
        whole = partial(origin.tables, number)
        pieces += [(number * FILE_STRIDE, piece) for piece in split()] if split else [(0, whole)]

    def batches(numbers: list[int]) -> Iterator[dict[str, Any]]:
        for offset, piece in (pieces[number] for number in numbers):
            yield from ({"table": table} for table in shifted(piece(), offset))

    shuffled = from_generator(batches, numbers=list(range(len(pieces)))).shuffle(
        seed=0, buffer_size=1, max_buffer_input_shards=INTERLEAVED
    )
    yield from (batch["table"][0] for batch in shuffled.iter(1))

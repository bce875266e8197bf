"""A source as shards of examples: from memory, else from the cache, else read and encoded just now."""

import io
import os
import pickle
import threading
import uuid
import weakref
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import pyarrow as pa
import xxhash

from tunestream.config.source import Source
from tunestream.data.bad_rows import BadRowLog
from tunestream.data.cache.examples import from_table, to_table
from tunestream.data.cache.folder import key_of
from tunestream.data.cache.opened_files import noting_files, with_files
from tunestream.data.encoded import Encoded
from tunestream.data.encoder import Encoder
from tunestream.data.garbage_collection import collections_paused
from tunestream.data.reading.records import Placed
from tunestream.data.rows import BadRow, Row
from tunestream.data.shards import Reader
from tunestream.data.threads import LOADING_THREADS, map_in_threads

ShardId = tuple[int, int]
"""A window, and a shard's number in it."""

SHARDS_IN_MEMORY = 32
"""Of each source, in front of the cache on disk."""
_HEAD_RECORDS, _ENOUGH_ROWS, _ENOUGH_TABLES = 64, 32, 4
_MAX_BAD_ROWS = 5000
_JUDGED_SHARDS = 8
_IN_ORDER_RECORDS = 256
_NOT_IN_KEY = {"path", "generator", "dataset", "load", "name", "weight", "strict", "filter", "transform"}
_NOT_IN_KEY |= {"batched", "augment"}
"""Settings that either don't change a shard's examples, or are part of its key in another way."""


@cache
def _encoding_slots(process: int) -> threading.Semaphore:
    """A tokenizer spreads one shard over all cores, and a second keeps it busy. More only contend."""
    return threading.Semaphore(LOADING_THREADS)


def _close(reader: Reader, owner: int) -> None:
    if os.getpid() == owner:  # A forked child shares the files and sockets, but has none of the threads.
        reader.close()


def _digest_of_rows(rows: Placed) -> str:
    pickler = pickle.Pickler(data := io.BytesIO())
    pickler.fast = True  # Or the bytes would depend on which equal strings are one object.
    try:
        pickler.dump(rows)
    except Exception:  # Users' objects may raise anything when asked for their state.
        return uuid.uuid4().hex
    return xxhash.xxh3_128_hexdigest(data.getbuffer())


class EncodedSource:
    """`window` and `load` are safe from any thread. The other methods are for the consumer's thread."""

    def __init__(
        self, source: Source, encoder: Encoder, *, mode: str | None = None, warns_at_once: bool = False
    ) -> None:
        self.source, self.name = source, source.name
        self.reader = reader = (encoder.reader_class or Reader)(
            source, passage_bytes=encoder.passage_bytes, mode=mode
        )
        self.window = reader.windows.window
        self.is_identified = not reader.entry.is_temporary
        """If not, its examples last only as long as this object."""
        self.bad_rows = BadRowLog(source, reader.locate, encoder)
        self._shard_class, self._warns_at_once = encoder.shard_class, warns_at_once
        self._memory: dict[ShardId, Encoded] = {}
        self._loading: dict[ShardId, threading.Lock] = {}
        self._names: dict[str, str] = {}
        """In the cache, of each shard that the source's functions have been run on."""
        # Also at exit, where a Parquet iterator that is still open would hang the process.
        self.close = weakref.finalize(self, _close, reader, os.getpid())
        try:
            self.encoder = encoder.for_source(source, reader.head or self._first_rows(encoder))
            settings = source.model_dump(exclude=_NOT_IN_KEY, exclude_none=True)
            self.data_identity = key_of(encoder.identity, settings, reader.origin.fingerprint())
        except BaseException:
            self.close()
            raise
        self.shape, self._key = self.encoder.shape, key_of(encoder.version, self.data_identity)
        reader.entry.describe(**encoder.about())

    def load(self, shard: ShardId) -> Encoded:
        with self._loading.setdefault(shard, threading.Lock()):
            if (encoded := self._memory.pop(shard, None)) is None:
                encoded = self.cached(*self.reader.windows.shard(*shard), shard)
            self._memory[shard] = encoded
        for oldest in list(self._memory)[::-1][SHARDS_IN_MEMORY:]:
            self._memory.pop(oldest, None)
        return encoded

    def load_many(self, shards: Sequence[ShardId]) -> list[Encoded]:
        return map_in_threads(self.load, shards, LOADING_THREADS)

    def cached(self, digest: str, records: Callable[[], pa.Table], shard: ShardId | None = None) -> Encoded:
        """A filter or transform is known by the reader's `steps_key`, or else by the rows that it returns."""
        reader, name = self.reader, key_of(self._key, self.encoder.identity, digest)
        if reader.steps_key:
            return self._mapped(key_of(name, reader.steps_key), records)
        rows = cache(lambda: reader.rows(records()))
        if reader.steps.any and digest not in self._names:
            if shard:
                reader.note_output(*shard, rows())
            self._names[digest] = key_of(name, _digest_of_rows(rows()))
        name = self._names.get(digest, name)
        return stored if (stored := self._stored(name)) is not None else self._store(name, rows())

    def _mapped(self, key: str, records: Callable[[], pa.Table]) -> Encoded:
        if (stored := self._stored(with_files(self.reader.entry, key))) is not None:
            return stored
        table = records()
        with noting_files(opened := set[str]()):
            rows = self.reader.rows(table)
        return self._store(with_files(self.reader.entry, key, opened), rows)

    def _stored(self, name: str) -> Encoded | None:
        stored = self.reader.entry.get(f"{name}-0")
        return None if stored is None else from_table(stored.table, self._shard_class)

    def _store(self, name: str, rows: Placed) -> Encoded:
        table = to_table(self._encoded(rows))
        self.reader.entry.put(name, [table].copy, table.nbytes + 4096)
        return from_table(table, self._shard_class)

    def in_order(self) -> Iterator[Encoded]:
        """For looking at the examples, so these are not cached."""
        for number, records in enumerate(self.reader.in_order(_IN_ORDER_RECORDS)):
            self.count_bad_rows((-1, number), encoded := self.encode(records))
            yield encoded

    def encode(self, records: pa.Table, only: Container[int] | None = None) -> Encoded:
        """With `only`, a row of another group may be left out."""
        return self._encoded(self.reader.rows(records), only)

    def _encoded(self, placed: Placed, only: Container[int] | None = None) -> Encoded:
        with _encoding_slots(os.getpid()), collections_paused():
            encoded = self.encoder.encode([row for _, row in placed], only)
        return replace(encoded, places=np.array([place for place, _ in placed], np.int64))

    def count_bad_rows(self, shard: ShardId, encoded: Encoded) -> None:
        """Count a shard as it comes into use, and not as it loads: timing must not decide on an error."""
        self.bad_rows.record(shard, encoded)
        if self.bad_rows.looks_broken():
            # First make sure that the rest of the source is no better.
            others = [(0, number) for number in range(min(self.window(0).shards, _JUDGED_SHARDS))]
            for other, loaded in zip(others, self.load_many(others), strict=True):
                self.bad_rows.record(other, loaded)
            if self.bad_rows.looks_broken():
                raise self.bad_rows.broken()
        if self._warns_at_once:
            self.bad_rows.log_bad_rows(near_only=True)

    def _first_rows(self, encoder: Encoder) -> list[Row]:
        """They show the shape. The reader keeps them, so that none is transformed twice."""
        good: list[Row] = []
        log = BadRowLog(self.source, self.reader.locate, encoder)
        for number, records in enumerate(self.reader.in_order(_HEAD_RECORDS)):
            placed = self.reader.rows(records, keep=number < _ENOUGH_TABLES)
            good += [row for _, row in placed if isinstance(row, Mapping)]
            if len(good) >= _ENOUGH_ROWS or (good and number + 1 >= _ENOUGH_TABLES):
                break
            if not good:
                log.add(len(placed), [(at, row.reason) for at, row in placed if isinstance(row, BadRow)], [])
                if log.skipped > _MAX_BAD_ROWS and log.looks_broken():
                    raise log.broken()
        if not good:
            raise log.empty()
        return good

"""A source as shards of examples: from memory, else from the cache, else read and encoded just now."""

import io
import os
import pickle
import threading
import uuid
import weakref
from collections import OrderedDict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import cache, cached_property

import numpy as np
import pyarrow as pa
import xxhash

from tunestream.config.source import Source
from tunestream.data.bad_rows import BadRowLog
from tunestream.data.cache.examples import from_table, to_table
from tunestream.data.cache.folder import key_of
from tunestream.data.encoded import Encoded
from tunestream.data.encoder import Encoder, SourceEncoder
from tunestream.data.garbage_collection import collections_paused
from tunestream.data.rows import BadRow, Row
from tunestream.data.shards import Reader
from tunestream.data.shards.windows import Window
from tunestream.data.threads import map_in_threads

ShardId = tuple[int, int]
"""A window, and a shard's number in it."""

Placed = list[tuple[int, Row]]

SHARDS_IN_MEMORY = 32
"""Of each source, in front of the cache on disk."""
_HEAD_RECORDS, _ENOUGH_ROWS, _ENOUGH_TABLES = 64, 32, 4
_MAX_BAD_ROWS = 5000
_JUDGED_SHARDS = 8
_IN_ORDER_RECORDS = 256
_NOT_IN_KEY = {"path", "generator", "dataset", "load", "name", "weight", "strict", "filter", "transform"}
"""Settings that either don't change a shard's examples, or are part of its key in another way."""


@cache
def _encoding_slots(process: int) -> threading.Semaphore:
    """A tokenizer spreads one shard over all cores, and a second keeps it busy. More only contend."""
    return threading.Semaphore(2)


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
        self.passage_bytes = encoder.passage_bytes
        self.reader = reader = Reader(source, passage_bytes=self.passage_bytes, mode=mode)
        self.bad_rows = BadRowLog(source, reader.locate, encoder)
        self._encoder, self._warns_at_once = encoder, warns_at_once
        self._memory: OrderedDict[ShardId, Future[Encoded]] = OrderedDict()
        self._memory_lock = threading.Lock()
        self._encoder_lock = threading.Lock()
        self._names: dict[str, str] = {}
        """In the cache, of each shard that the source's functions have been run on."""
        self._store = reader.entry
        # Also at exit, where a Parquet iterator that is still open would hang the process.
        self.close = weakref.finalize(self, _close, reader, os.getpid())
        try:
            self._open()
        except BaseException:
            self.close()
            raise

    def _open(self) -> None:
        source, reader, encoder = self.source, self.reader, self._encoder
        if not self.window(0).shards:
            raise self.bad_rows.empty()
        settings = source.model_dump(exclude=_NOT_IN_KEY, exclude_none=True)
        self.data_identity = key_of(encoder.identity, settings, reader.origin.fingerprint())
        self.identity = key_of(encoder.version, self.data_identity)
        # The shape is remembered with the rows that showed it, unless a function has a say in them.
        name = key_of(self.identity, reader.head_digest(_HEAD_RECORDS * _ENOUGH_TABLES))
        self._found: dict[str, str] = {} if reader.steps.any else self._store.get_note(name)
        if not self._found:
            self._found = {"shape": self.encoder.shape, "encoder": self.encoder.identity}
            if not reader.steps.any:
                self._store.put_note(name, self._found)
        self._store.describe(**encoder.about())

    @property
    def is_identified(self) -> bool:
        """If not, its examples last only as long as this object."""
        return not self._store.is_temporary

    @property
    def shape(self) -> str:
        return self._found["shape"]

    @property
    def encoder(self) -> SourceEncoder:
        with self._encoder_lock:
            return self._source_encoder

    def window(self, number: int) -> Window:
        return self.reader.windows.window(number)

    def load(self, shard: ShardId) -> Encoded:
        mine: Future[Encoded] = Future()
        with self._memory_lock:
            held = self._memory.setdefault(shard, mine)
            self._memory.move_to_end(shard)
            if len(self._memory) > SHARDS_IN_MEMORY:
                self._memory.popitem(last=False)
        if held is mine:
            try:
                mine.set_result(self.cached(*self.reader.windows.shard(*shard), shard))
            except BaseException as error:
                with self._memory_lock:
                    self._memory.pop(shard, None)
                mine.set_exception(error)
        return held.result()

    def load_many(self, shards: Sequence[ShardId]) -> list[Encoded]:
        """With two threads, one parses while the other encodes."""
        return map_in_threads(self.load, shards, 2)

    def cached(self, digest: str, records: Callable[[], pa.Table], shard: ShardId | None = None) -> Encoded:
        """Where there is a filter or transform, examples are keyed by the rows that it returns."""
        name, has_steps = key_of(self.identity, self._found["encoder"], digest), self.reader.steps.any
        known = self._names.get(digest) if has_steps else name
        if known and (stored := self._store.get(f"{known}-0")) is not None:
            return from_table(stored.data.table, self._encoder.shard_class)
        placed = self.reader.rows(records())
        if has_steps:
            if shard:
                self.reader.note_output(*shard, placed)
            name = self._names[digest] = key_of(name, _digest_of_rows(placed))
            if (stored := self._store.get(f"{name}-0")) is not None:
                return from_table(stored.data.table, self._encoder.shard_class)
        table = to_table(self._encoded(placed))
        self._store.put(name, [table].copy, table.nbytes + 4096)
        return from_table(table, self._encoder.shard_class)

    def in_order(self) -> Iterator[Encoded]:
        """For looking at the examples, so these are not cached."""
        for number, records in enumerate(self.reader.in_order(_IN_ORDER_RECORDS)):
            self.count_bad_rows((-1, number), encoded := self.encode(records))
            yield encoded

    def encode(self, records: pa.Table, only: Container[int] | None = None) -> Encoded:
        """With `only`, a row of another group may be left out."""
        return self._encoded(self.reader.rows(records), only)

    def _encoded(self, placed: Placed, only: Container[int] | None = None) -> Encoded:
        encoder = self.encoder
        with _encoding_slots(os.getpid()), collections_paused():
            encoded = encoder.encode([row for _, row in placed], only)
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

    @cached_property
    def _source_encoder(self) -> SourceEncoder:
        """The first rows show the shape. They are kept, so that none is transformed twice."""
        good: list[Row] = []
        bad_rows = BadRowLog(self.source, self.reader.locate, self._encoder)
        for number, records in enumerate(self.reader.in_order(_HEAD_RECORDS)):
            placed = self.reader.rows(records, keep=number < _ENOUGH_TABLES)
            good += [row for _, row in placed if isinstance(row, Mapping)]
            if len(good) >= _ENOUGH_ROWS or (good and number + 1 >= _ENOUGH_TABLES):
                break
            if not good:
                bad = [(place, row.reason) for place, row in placed if isinstance(row, BadRow)]
                bad_rows.add(len(placed), bad, [])
                if bad_rows.skipped > _MAX_BAD_ROWS and bad_rows.looks_broken():
                    raise bad_rows.broken()
        if not good:
            raise bad_rows.empty()
        return self._encoder.for_source(self.source, good)

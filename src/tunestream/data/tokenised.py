"""A source as blocks of tokens: from memory, else from the cache, else read and tokenised just now."""

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from itertools import count
from typing import Any, NamedTuple, TypeVar

from tunestream.config.source import Source, redact
from tunestream.data.bad_rows import BadRowLog, BlockIssues
from tunestream.data.blocks import Block
from tunestream.data.cache.entry import CacheEntry, key_of
from tunestream.data.cache.temporary import TemporaryCache
from tunestream.data.encoded import Encoded
from tunestream.data.garbage_collection import collections_paused
from tunestream.data.order import CHUNK_BLOCKS, stratified_sample
from tunestream.data.reading import open_reader
from tunestream.data.sample import SourceSample
from tunestream.data.shard_reader import ShardReader, open_shard_reader
from tunestream.data.tokenising import Encoder

T = TypeVar("T")
U = TypeVar("U")

SAMPLE_BLOCKS = 128
BLOCKS_IN_MEMORY = 512
"""Tokenised blocks of each source that are kept in memory, in front of the cache on disk."""
_NOT_IN_CACHE_KEY = {
    "path",
    "generator",
    "dataset",
    "load",
    "name",
    "weight",
    "strict",
    "filter",
    "transform",
}
"""Settings that either don't change a block's tokens, or are part of its digest already."""


class Loaded(NamedTuple):
    number: int
    size: int
    encoded: Encoded
    block: Block | None
    """Kept only where a message may have to name one of its rows."""


def map_in_threads(function: Callable[[T], U], items: Sequence[T]) -> list[U]:
    """For I/O-bound work."""
    if len(items) <= 1:
        return [function(item) for item in items]
    with ThreadPoolExecutor(min(len(items), 16), "tunestream") as pool:
        return list(pool.map(function, items))


@cache
def _tokenising_slots(process: int) -> threading.Semaphore:
    """The tokenizer spreads one chunk over all cores, and a second keeps it busy. More only contend."""
    return threading.Semaphore(2)


def _close(shard_reader: ShardReader, store: CacheEntry | TemporaryCache, owner: int) -> None:
    if os.getpid() == owner:  # A forked child shares the files and sockets, but has none of the threads.
        shard_reader.close()
        store.close()


class TokenisedSource:
    """`load` is safe from any thread. Call the other methods from the consumer's thread only."""

    def __init__(self, source: Source, encoder: Encoder, *, warns_at_once: bool = False) -> None:
        self.source, self.name = source, source.name
        self.bad_rows = BadRowLog(source)
        self.reader = open_reader(source, passage_bytes=max(16384, 16 * encoder.max_length))
        self.shard_reader = open_shard_reader(self.reader, source.name)
        self._encoder, self._warns_at_once = encoder, warns_at_once
        self.blocks_tokenised = 0
        self._sample = SourceSample(source, self.shard_reader, encoder)
        self._memory: OrderedDict[int, Loaded | Future[dict[int, Loaded]]] = OrderedDict()
        self._memory_lock = threading.Lock()
        # Users' functions need not be thread-safe, and parsing holds the GIL anyway.
        self._rows_lock = threading.Lock()
        try:
            self._open_cache()
        except BaseException:
            self.shard_reader.close()
            raise
        # Also at exit, where a Parquet iterator that is still open would hang the process.
        self.close = weakref.finalize(self, _close, self.shard_reader, self._store, os.getpid())

    @property
    def is_identified(self) -> bool:
        """If not, its tokens last only as long as this object."""
        return isinstance(self._store, CacheEntry)

    @property
    def is_remote(self) -> bool:
        return "://" in (self.source.path or "")

    def load(self, numbers: Sequence[int]) -> list[Loaded]:
        mine: Future[dict[int, Loaded]] = Future()
        with self._memory_lock:
            found = [self._memory.setdefault(number, mine) for number in numbers]
            for number in numbers:
                self._memory.move_to_end(number)
        if missing := [number for number, held in zip(numbers, found, strict=True) if held is mine]:
            self._fill(missing, mine)
        return [
            held if isinstance(held, Loaded) else held.result()[number]
            for number, held in zip(numbers, found, strict=True)
        ]

    def load_many(self, numbers: Sequence[int]) -> list[Loaded]:
        """With two threads, one parses while the other is in the tokenizer."""
        batches = [numbers[start : start + CHUNK_BLOCKS] for start in range(0, len(numbers), CHUNK_BLOCKS)]
        pool = ThreadPoolExecutor(2, "tunestream")
        try:
            return [block for batch in pool.map(self.load, batches) for block in batch]
        finally:
            pool.shutdown(cancel_futures=True)

    def in_order(self) -> Iterator[Loaded]:
        for start in count(0, CHUNK_BLOCKS):
            blocks = self.load(range(start, self.shard_reader.available(start + CHUNK_BLOCKS)))
            if not blocks:
                return
            self.count_bad_rows(blocks)
            yield from blocks

    def count_bad_rows(self, blocks: Iterable[Loaded]) -> None:
        """Count blocks as they come into use, and not as they load: timing must not decide on an error."""
        self._record(blocks)
        if self.bad_rows.looks_broken():
            # Bad rows come in runs, so first make sure that the rest of the source is no better.
            self._record(
                self.load_many(
                    stratified_sample(
                        self.shard_reader.available(max(self.shard_reader.span, 32)), SAMPLE_BLOCKS
                    )
                )
            )
            if self.bad_rows.looks_broken():
                raise self.bad_rows.broken()
        if self._warns_at_once:
            self.bad_rows.log_bad_rows(near_only=True)

    def _record(self, blocks: Iterable[Loaded]) -> None:
        for number, _, encoded, block in blocks:
            self.bad_rows.record(
                number, BlockIssues(encoded.row_count, encoded.skipped, encoded.remarks), block
            )

    def _fill(self, numbers: list[int], future: Future[dict[int, Loaded]]) -> None:
        loaded: dict[int, Loaded] = {}
        try:
            loaded = self._fetch(numbers)
            future.set_result(loaded)
        except BaseException as error:
            future.set_exception(error)
        with self._memory_lock:
            for number in numbers:
                self._memory.pop(number, None)
            self._memory.update(loaded)
            while len(self._memory) > BLOCKS_IN_MEMORY:
                self._memory.popitem(last=False)

    def _fetch(self, numbers: list[int]) -> dict[int, Loaded]:
        blocks = dict(zip(numbers, self._read(numbers), strict=True))
        keys = {number: self._key(number, block) for number, block in blocks.items()}
        tokens = {n: found for n, key in keys.items() if key and (found := self._store.get(key)) is not None}
        if missing := [number for number in numbers if number not in tokens]:
            with self._rows_lock:
                self.blocks_tokenised += len(missing)
                encoder = self._sample.encoder
                rows = [self._sample.rows_of(number, blocks[number]) for number in missing]
            with _tokenising_slots(os.getpid()), collections_paused():
                tokens.update(zip(missing, encoder.encode(rows), strict=True))
            self._store.put({key: tokens[number] for number in missing if (key := keys[number])})
        return {
            number: Loaded(
                number, blocks[number].size, made, blocks[number] if made.skipped or made.remarks else None
            )
            for number, made in tokens.items()
        }

    def _read(self, numbers: list[int]) -> list[Block]:
        if self.reader.block_count is not None and self.is_remote:
            return map_in_threads(self.shard_reader.block, numbers)  # Each is a round trip.
        return [self.shard_reader.block(number) for number in numbers]

    def _key(self, number: int, block: Block) -> str | None:
        """A cached block is found by the hash of the bytes just read, so it can't be stale."""
        if isinstance(self._store, TemporaryCache):
            return str(number)
        return block.digest and key_of(self._tokens_identity, block.digest)

    def _open_cache(self) -> None:
        if not self.shard_reader.available(1):
            raise self.bad_rows.empty()
        fingerprint = self.reader.fingerprint()
        first = fingerprint and self.shard_reader.block(0).digest
        settings = self.source.model_dump(exclude=_NOT_IN_CACHE_KEY, exclude_none=True)
        self.identity = key_of(self._encoder.identity, settings, first and fingerprint, first)
        self.data_identity = self.identity
        """As `identity`, but without the source's functions, whose hash even a counter in one changes."""
        if self.source.filter or self.source.transform:
            self.data_identity = key_of(
                self._encoder.identity, settings, self.reader.size, self.reader.block_count
            )
        self._store: CacheEntry | TemporaryCache = CacheEntry(self.identity) if first else TemporaryCache()
        # The shape is remembered with the blocks that showed it, so a warm cache parses no row at all.
        metadata = self._store.read_metadata() if isinstance(self._store, CacheEntry) else {}
        if not metadata or metadata["head"] != self._sample.digest(metadata["head_blocks"]):
            metadata = self._detect_shape()
        self.shape: str = metadata["shape"]
        self._tokens_identity: str = metadata["tokens"]

    def _detect_shape(self) -> dict[str, Any]:
        encoder = self._sample.encoder
        metadata: dict[str, Any] = {"shape": encoder.shape, "tokens": encoder.identity}
        if isinstance(self._store, CacheEntry):
            metadata |= {
                "source": redact(self.source.path or self.name),
                "tokenizer": self._encoder.tokenizer.name_or_path,
                "max_length": self._encoder.max_length,
                "head_blocks": self._sample.blocks,
                "head": self._sample.digest(self._sample.blocks),
            }
            self._store.write_metadata(metadata)
        return metadata

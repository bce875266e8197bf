"""Blocks by number, from a source that can seek or from one that can only be read in order."""

import threading
from array import array
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

import xxhash

from tunestream.data.blocks import Block, Reader, Row
from tunestream.data.garbage_collection import may_block
from tunestream.errors import InputError

FILE_SPAN = 1024
"""Unparsed blocks of a compressed file that are held to be shuffled: 16 MB at most."""
MIN_BLOCKS_KEPT = 512
"""The fewest recent blocks that are kept, so that going back a little needs no second pass."""
_DIGEST_BYTES = 16
_NO_DIGEST = bytes(_DIGEST_BYTES)


class ShardReader(Protocol):
    span: int
    """How many neighbouring blocks can be read in any order at little cost."""

    @property
    def count(self) -> int | None:
        """The number of blocks, once that is known."""

    def available(self, wanted: int) -> int:
        """`wanted`, or the number of blocks if there are fewer."""

    def block(self, index: int) -> Block: ...

    def close(self) -> None: ...


def open_shard_reader(reader: Reader, name: str) -> ShardReader:
    return _Sequential(reader, name) if reader.block_count is None else _Seekable(reader, reader.block_count)


class _Seekable:
    def __init__(self, reader: Reader, count: int) -> None:
        self._reader, self.count, self.span = reader, count, max(1, count)

    def available(self, wanted: int) -> int:
        return min(wanted, self.count)

    def block(self, index: int) -> Block:
        return self._reader.block(index)

    def close(self) -> None:
        self._reader.close()


class _Sequential:
    """Remembers each block's digest, so going back needs the cache alone and no second reading."""

    def __init__(self, reader: Reader, name: str) -> None:
        # Without a size it is a generator or the like, where reading is itself the costly step.
        self.span = 1 if reader.size is None else FILE_SPAN
        self.count: int | None = None
        self._reader, self._name = reader, name
        self._identified = reader.fingerprint() is not None
        self._digests, self._sizes = bytearray(), array("q")
        self._kept: OrderedDict[int, Block] = OrderedDict()
        self._max_kept = max(MIN_BLOCKS_KEPT, 2 * self.span)
        self._blocks: Iterator[Block] | None = None
        self._next = 0
        self._closed = threading.Event()
        # One thread does all the reading: a generator may hold something, such as an SQLite
        # connection, that works only in the thread that made it.
        self._thread = ThreadPoolExecutor(1, "tunestream-read")

    def available(self, wanted: int) -> int:
        if self.count is None and len(self._sizes) < wanted:
            self._thread.submit(self._read_up_to, wanted).result()
        return min(wanted, len(self._sizes))

    def block(self, index: int) -> Block:
        self.available(index + 1)
        digest = self._digest_at(index)
        known = digest.hex() if digest != _NO_DIGEST else None
        return _LazyBlock(known, self._sizes[index], self, index, self._kept.get(index))

    def read_again(self, index: int) -> Block:
        return self._thread.submit(self._find, index).result()

    def close(self) -> None:
        self._closed.set()
        if not may_block():
            return  # The thread and the iterator end when they are collected.
        try:
            self._thread.submit(self._stop_reading)
        except RuntimeError:  # Python is exiting, and the thread has ended.
            self._stop_reading()
        self._thread.shutdown()
        self._reader.close()

    def _read_up_to(self, wanted: int) -> None:
        while self.count is None and len(self._sizes) < wanted:
            self._read_one()

    def _find(self, index: int) -> Block:
        if index not in self._kept and index < self._next:
            self._stop_reading()
            self._next = index - index % self.span
        while index not in self._kept:
            self._read_one()
        return self._kept[index]

    def _read_one(self) -> None:
        if self._closed.is_set():
            raise InterruptedError(f"{self._name} was closed.")
        self._blocks = self._blocks or self._reader.blocks(self._next)
        try:
            block = next(self._blocks, None)
        except BaseException:
            self._blocks = None  # It is dead, and asking it again would look like the source's end.
            raise
        index, seen = self._next, len(self._sizes)
        digest = self._digest_of(block)
        if index < seen and (block is None or digest != self._digest_at(index)):
            self._stop_reading()
            raise InputError(f"{self._name} changed while it was being read. Leave it as it is during a run.")
        if block is None:
            self.count = seen
            return self._stop_reading()
        self._next += 1
        self._kept[index] = block
        self._kept.move_to_end(index)
        if len(self._kept) > self._max_kept:
            self._kept.popitem(last=False)
        if index == seen:
            self._digests += digest
            self._sizes.append(block.size)

    def _digest_of(self, block: Block | None) -> bytes:
        digest = block.digest if block is not None and self._identified else None
        return _NO_DIGEST if digest is None else xxhash.xxh3_128_digest(digest.encode())

    def _digest_at(self, index: int) -> bytes:
        return bytes(self._digests[index * _DIGEST_BYTES : (index + 1) * _DIGEST_BYTES])

    def _stop_reading(self) -> None:
        blocks, self._blocks = self._blocks, None
        if close := getattr(blocks, "close", None):
            close()


@dataclass(frozen=True, slots=True)
class _LazyBlock:
    digest: str | None
    size: int
    shard_reader: _Sequential
    index: int
    loaded: Block | None

    def rows(self) -> list[Row]:
        return (self.loaded or self.shard_reader.read_again(self.index)).rows()

    def locate(self, index: int) -> str:
        return (self.loaded or self.shard_reader.read_again(self.index)).locate(index)

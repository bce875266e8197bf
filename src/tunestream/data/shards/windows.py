"""Windows: the stretches of a source whose records can be had in any order. Most sources are just one.

A shard holds records from all over its window, and is the same under every seed.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tunestream.data.reading.records import digest_of_table

SHARD_BYTES = 256 << 10
SHARD_ROWS = 1024
"""Short rows make smaller shards, as long as that gives no more than `_MANY_SHARDS` files."""
_MANY_SHARDS = 4096


class Window(NamedTuple):
    shards: int
    rows: int
    size: int
    last: bool

    @classmethod
    def of(cls, rows: int, size: int, last: bool = True) -> "Window":
        shards = max(-(-size // SHARD_BYTES), min(-(-rows // SHARD_ROWS), _MANY_SHARDS))
        return cls(min(shards, rows), rows, size, last)


class Shard(NamedTuple):
    digest: str
    """With the source's key in the cache, it decides the records."""
    records: Callable[[], pa.Table]


class Windows:
    """Safe to use from several threads. A subclass gives `take`, or else `shard` and `in_order`."""

    _only: Window

    def window(self, number: int) -> Window:
        """None may be asked for after the last."""
        return self._only

    def take(self, window: int, rows: NDArray[np.int64]) -> pa.Table:
        raise NotImplementedError

    def shard(self, window: int, number: int) -> Shard:
        """Its digest is the hash of the records just read, so its cached examples can't be stale."""
        shards, rows, *_ = self.window(window)
        records = self.take(window, spread(rows, shards, number))
        return Shard(digest_of_table(records), lambda: records)

    def in_order(self, rows: int) -> Iterator[pa.Table]:
        """All records in file order, in tables of about so many."""
        for number in itertools.count():
            window = self.window(number)
            for start in range(0, window.rows, rows):
                yield self.take(number, np.arange(start, min(start + rows, window.rows)))
            if window.last:
                return

    def close(self) -> None:
        """Most hold nothing open."""


class Divided(Windows):
    """The shards of other windows, each cut into parts of at most about `rows`."""

    def __init__(self, whole: Windows, rows: int) -> None:
        self._whole, self._rows = whole, rows
        self.in_order, self.close = whole.in_order, whole.close  # type: ignore[method-assign]

    def window(self, number: int) -> Window:
        window = self._whole.window(number)
        return window._replace(shards=window.shards * self._parts(window))

    def shard(self, window: int, number: int) -> Shard:
        parts = self._parts(self._whole.window(window))
        digest, records = self._whole.shard(window, number // parts)

        def part() -> pa.Table:
            table = records()
            return table.take(np.arange(number % parts, len(table), parts))

        return Shard(f"{digest} {number % parts} of {parts}", part if parts > 1 else records)

    def _parts(self, window: Window) -> int:
        return max(1, window.rows // max(window.shards, 1) // self._rows)


def spread(count: int, shards: int, number: int) -> NDArray[np.int64]:
    """Which of `count` items a shard has: one from each stretch of `shards` items.

    The stretches are rotated at random, since a file may repeat with their own period.
    """
    starts = np.arange(0, count, shards)
    # NumPy promises the same raw bits in every version, and makes no such promise of its other draws.
    turns = (np.random.PCG64(0).random_raw(len(starts)) % shards).astype(np.int64)
    items = starts + (number + turns) % shards
    return items[items < count]

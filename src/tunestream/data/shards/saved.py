"""Records that `datasets` reads once and saves in the cache: all at once, or a window at a time."""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from datasets.table import MemoryMappedTable
from datasets.utils import tqdm
from numpy.typing import NDArray

from tunestream.data.cache.entry import CacheEntry, put_outside
from tunestream.data.garbage_collection import may_block
from tunestream.data.reading.conversations import KEY, without_the_last
from tunestream.data.reading.origin import Origin
from tunestream.data.reading.records import Tables
from tunestream.data.shards.windows import SHARD_BYTES, SHARD_ROWS, Shard, Window, Windows, spread
from tunestream.errors import InputError

FILE_WINDOWS = (64, 128, 256)
UNSIZED_WINDOWS = (1, 2, 4, 8, 16)
"""The shards in a stream's first windows, and then in each. Reading a generator is itself the slow step."""
_SLOW_PASS_BYTES, _SLOW_PASS_FILES = 16 << 20, 400
_WINDOWS_OPEN = 3


class _Records:
    """A window's records, in units: one record each, or one conversation."""

    def __init__(self, tables: list[MemoryMappedTable]) -> None:
        parts = [datasets.Dataset(table, fingerprint="records") for table in tables]
        self.size, is_mixed = sum(part.data.nbytes for part in parts), len(parts) > 1
        if is_mixed:
            renamed = [
                part.rename_column("row", f"row{number}") if "row" in part.column_names else part
                for number, part in enumerate(parts)
            ]
            parts = [datasets.concatenate_datasets(renamed)]
        self._dataset: Any = parts[0].with_format("arrow") if parts else ()
        is_regrouped = parts and (is_mixed or KEY in parts[0].column_names)
        self._units = _units(parts[0].data.table) if is_regrouped else None
        self.count = len(self._units[1]) - 1 if self._units else len(self._dataset)

    def take(self, units: NDArray[np.int64]) -> pa.Table:
        if self._units:
            order, starts = self._units
            units = np.concatenate([order[starts[unit] : starts[unit + 1]] for unit in units])
        if len(units) and (np.diff(units) == 1).all():  # `datasets` would make a batch of each row.
            return self._dataset[int(units[0]) : int(units[-1]) + 1]
        return self._dataset[units]


def _units(table: pa.Table) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The records' indices by unit, and where each unit starts among them."""
    order = np.argsort(table["place"].to_numpy(), kind="stable")
    if KEY not in table.column_names:
        return order, np.arange(len(order) + 1)
    keys = table[KEY].combine_chunks().take(order).dictionary_encode().indices.fill_null(-1).to_numpy()
    keys = np.where(keys < 0, len(keys) + np.arange(len(keys)), keys)
    _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    by_unit = np.argsort(firsts[inverse], kind="stable")
    return order[by_unit], np.flatnonzero(np.diff(keys[by_unit], prepend=-1, append=-1))


class SavedWindows(Windows):
    """With `shards`, the tables are cut into windows of that many. Without, they are one window."""

    def __init__(
        self,
        origin: Origin,
        tables: Callable[[], Tables],
        check_unchanged: Callable[[], None],
        entry: CacheEntry,
        key: str,
        shards: tuple[int, ...],
    ) -> None:
        self._origin, self._tables, self._check_unchanged = origin, tables, check_unchanged
        self._entry, self._key, self._shards = entry, key, shards
        self._is_slow = not shards and (
            (origin.size or 0) > _SLOW_PASS_BYTES or origin.count > _SLOW_PASS_FILES
        )
        self._known: dict[int, list[Any]] = {}
        """Each window and its number of files."""
        self._open: OrderedDict[int, _Records] = OrderedDict()
        self._cuts: Iterator[tuple[int, tuple[list[pa.Table], bool]]] = iter(())
        self._next = math.inf
        self._closed = threading.Event()
        # One thread does all the reading of a stream: a generator may hold something, such as an SQLite
        # connection, that works only in the thread that made it.
        self._thread = ThreadPoolExecutor(1, "tunestream-read")

    def window(self, number: int) -> Window:
        if not self._recall(number):
            self._records(number)
        return Window(*self._known[number][0])

    def take(self, window: int, rows: NDArray[np.int64]) -> pa.Table:
        return self._records(window).take(rows)

    def shard(self, window: int, number: int) -> Shard:
        shards, rows, *_ = self.window(window)
        return Shard(
            f"{self._key} {window} {number}", lambda: self.take(window, spread(rows, shards, number))
        )

    def close(self) -> None:
        self._closed.set()
        if may_block():  # Otherwise the thread and the iterator end when they are collected.
            try:
                self._thread.submit(self._stop_reading)
            except RuntimeError:  # Python is exiting, and the thread has ended.
                self._stop_reading()
            self._thread.shutdown()

    def _stop_reading(self) -> None:
        self._cuts, self._next = iter(()), math.inf

    def _recall(self, number: int) -> bool:
        if number not in self._known and (note := self._entry.get_note(f"{self._key}-{number}")):
            self._known[number] = note
        return number in self._known

    def _records(self, number: int) -> _Records:
        try:
            return self._open.get(number) or self._thread.submit(self._load, number).result()
        except KeyboardInterrupt:
            self._closed.set()
            raise

    def _load(self, number: int) -> _Records:
        if number not in self._open:
            with self._entry.exclusive() if self._is_slow else nullcontext():
                files = self._known[number][1] if (is_known := self._recall(number)) else 0
                parts = [self._entry.get(f"{self._key}-{number}-{part}") for part in range(files)]
                self._open[number] = _Records(parts) if is_known and None not in parts else self._save(number)
            if len(self._open) > _WINDOWS_OPEN:
                self._open.popitem(last=False)
        return self._open[number]

    def _save(self, number: int) -> _Records:
        name, size, last = f"{self._key}-{number}", self._origin.size or 0, True
        tables: Callable[[], Iterable[pa.Table]] = self._read
        if self._shards:
            held, last = self._cut(number)
            self._check_unchanged()
            tables, size = held.copy, sum(table.nbytes for table in held)
        saved = self._entry.put(name, tables, size)
        records = _Records(parts := put_outside(tables) if saved is None else saved)
        self._known[number] = [list(Window.of(records.count, records.size, last)), len(parts)]
        if saved is not None:
            self._entry.put_note(name, self._known[number])
        return records

    def _read(self) -> Tables:
        name, size = self._entry.about["source"], self._origin.size or 0
        shown = {"desc": f"Reading {name[-40:]}", "unit": "B", "unit_scale": True, "mininterval": 1}
        self._check_unchanged()
        with closing(self._tables()) as tables, tqdm(total=size, disable=not self._is_slow, **shown) as bar:
            for table in filter(len, tables):
                if self._closed.is_set():
                    raise InputError(f"The reading of {name} was stopped.")
                bar.update(min(table.nbytes, size - bar.n))
                yield table
            bar.update(size - bar.n)
        self._check_unchanged()

    def _cut(self, number: int) -> tuple[list[pa.Table], bool]:
        """A window that the cache lacks is found by reading from the start."""
        if self._next > number:
            self._cuts = enumerate(self._windows())
        self._next = math.inf  # After an error the iterator is dead, which would look like the source's end.
        found = next((window for at, window in self._cuts if at == number), ([], True))
        self._next = number + 1
        return found

    def _windows(self) -> Iterator[tuple[list[pa.Table], bool]]:
        held: list[pa.Table] = []
        number = rows = size = 0
        for table in self._read():
            held, rows, size = [*held, table], rows + len(table), size + table.nbytes
            shards = self._shards[min(number, len(self._shards) - 1)]
            if size >= shards * SHARD_BYTES or rows >= shards * SHARD_ROWS:
                window, held = without_the_last(held, self._origin.locate)
                if window:
                    yield window, False
                    number, rows, size = number + 1, 0, 0
        yield held, True

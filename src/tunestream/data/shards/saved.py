"""Records that `datasets` reads once and saves in the cache: all at once, or a window at a time."""

import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from functools import cached_property
from itertools import count
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tunestream.data.cache.entry import CacheEntry, put_outside
from tunestream.data.garbage_collection import may_block
from tunestream.data.reading.conversations import KEY
from tunestream.data.reading.limits import ROW_BYTES
from tunestream.data.reading.loaders import Tables
from tunestream.data.shards.windows import SHARD_BYTES, SHARD_ROWS, Shard, Window, spread
from tunestream.errors import InputError

FILE_WINDOWS = (64, 128, 256)
UNSIZED_WINDOWS = (1, 2, 4, 8, 16)
"""The shards in a stream's first windows, and then in each. Reading a generator is itself the slow step."""
_SLOW_PASS_BYTES, _SLOW_PASS_FILES = 16 << 20, 400
_WINDOWS_OPEN = 3


class _Records:
    """A window's records, in units: one record each, or one conversation."""

    def __init__(self, parts: list[datasets.Dataset]) -> None:
        self.size = sum(part.data.nbytes for part in parts)
        self._is_mixed = len(parts) > 1
        if self._is_mixed:
            renamed = (
                part.rename_column("row", f"row{number}") if "row" in part.column_names else part
                for number, part in enumerate(parts)
            )
            parts = [datasets.concatenate_datasets(list(renamed))]
        self._dataset: Any = parts[0].with_format("arrow") if parts else ()

    def __len__(self) -> int:
        return len(self._dataset) if self._units is None else len(self._units[1]) - 1

    def take(self, units: NDArray[np.int64]) -> pa.Table:
        if self._units is not None:
            order, starts = self._units
            units = np.concatenate([order[starts[unit] : starts[unit + 1]] for unit in units])
        return self._dataset[units]

    @cached_property
    def _units(self) -> tuple[NDArray[np.int64], NDArray[np.int64]] | None:
        """The records' indices by unit, and where each unit starts among them."""
        if not self._dataset or not (self._is_mixed or KEY in self._dataset.column_names):
            return None
        table = self._dataset.data.table
        order = np.argsort(table["place"].to_numpy(), kind="stable")
        if KEY not in table.column_names:
            return order, np.arange(len(order) + 1)
        keys = table[KEY].combine_chunks().take(order).dictionary_encode().indices.fill_null(-1).to_numpy()
        keys = np.where(keys < 0, len(keys) + np.arange(len(keys)), keys)
        _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
        by_unit = np.argsort(firsts[inverse], kind="stable")
        starts = np.flatnonzero(np.diff(keys[by_unit], prepend=-1, append=-1))
        return order[by_unit], starts


class SavedWindows:
    """With `shards`, the tables are cut into windows of that many. Without, they are one window of `size`."""

    def __init__(
        self,
        tables: Callable[[], Tables],
        check_unchanged: Callable[[], None],
        entry: CacheEntry,
        key: str,
        locate: Callable[[int], str],
        *,
        size: int = 0,
        files: int = 1,
        shards: tuple[int, ...] = (),
    ) -> None:
        self._tables, self._entry, self._key, self._locate = tables, entry, key, locate
        self._check_unchanged, self._size, self._shards = check_unchanged, size, shards
        self._is_slow = size > _SLOW_PASS_BYTES or files > _SLOW_PASS_FILES
        self._known: dict[int, tuple[Window, int]] = {}
        """Each window and its number of files."""
        self._open: OrderedDict[int, _Records] = OrderedDict()
        self._cuts: Iterator[tuple[list[pa.Table], bool]] | None = None
        self._next = 0
        self._closed = threading.Event()
        # One thread does all the reading of a stream: a generator may hold something, such as an SQLite
        # connection, that works only in the thread that made it.
        self._thread = ThreadPoolExecutor(1, "tunestream-read")

    def window(self, number: int) -> Window:
        if number not in self._known and not self._recall(number):
            self._records(number)
        return self._known[number][0]

    def shard(self, window: int, number: int) -> Shard:
        shards, units, *_ = self.window(window)
        return Shard(
            f"{self._key} {window} {number}",
            lambda: self._records(window).take(spread(units, shards, number)),
        )

    def in_order(self, rows: int) -> Iterator[pa.Table]:
        for number in count():
            window = self.window(number)
            for start in range(0, window.rows, rows):
                yield self._records(number).take(np.arange(start, min(start + rows, window.rows)))
            if window.last:
                return

    def close(self) -> None:
        self._closed.set()
        if not may_block():
            return  # The thread and the iterator end when they are collected.
        try:
            self._thread.submit(self._stop_reading)
        except RuntimeError:  # Python is exiting, and the thread has ended.
            self._stop_reading()
        self._thread.shutdown()

    def _recall(self, number: int) -> bool:
        if note := self._entry.get_note(f"{self._key}-{number}"):
            self._known[number] = Window(*note[0]), note[1]
        return bool(note)

    def _records(self, number: int) -> _Records:
        if (records := self._open.get(number)) is not None:
            return records
        loading = self._thread.submit(self._load, number)
        try:
            return loading.result()
        except KeyboardInterrupt:
            self._closed.set()
            raise

    def _load(self, number: int) -> _Records:
        if number not in self._open:
            with self._entry.exclusive() if self._is_slow else nullcontext():
                files = self._known[number][1] if number in self._known or self._recall(number) else None
                parts = [self._entry.get(f"{self._key}-{number}-{part}") for part in range(files or 0)]
                is_whole = files is not None and all(part is not None for part in parts)
                self._open[number] = _Records(parts) if is_whole else self._save(number)
            if len(self._open) > _WINDOWS_OPEN:
                self._open.popitem(last=False)
        return self._open[number]

    def _save(self, number: int) -> _Records:
        name, size, last = f"{self._key}-{number}", self._size, True
        tables: Callable[[], Iterable[pa.Table]] = self._first_pass
        if self._shards:
            held, last = self._cut(number)
            self._check_unchanged()
            tables, size = held.copy, sum(table.nbytes for table in held)
        saved = self._entry.put(name, tables, size)
        parts = put_outside(tables) if saved is None else saved
        records = _Records(parts)
        self._known[number] = Window.of(len(records), records.size, last), len(parts)
        if saved is not None:
            self._entry.put_note(name, [list(self._known[number][0]), len(parts)])
        return records

    def _first_pass(self) -> Iterator[pa.Table]:
        title = f"Reading {self._entry.about['source'][-40:]}"
        pause = 0.1 if sys.stderr and sys.stderr.isatty() else 10  # A log keeps every redraw.
        with datasets.utils.tqdm(
            desc=title,
            total=self._size,
            unit="B",
            unit_scale=True,
            disable=not self._is_slow,
            mininterval=pause,
        ) as bar:
            for table in self._read():
                bar.update(min(table.nbytes, self._size - bar.n))
                yield table
            bar.update(self._size - bar.n)
        self._check_unchanged()

    def _read(self) -> Tables:
        with closing(self._tables()) as tables:
            for table in filter(len, tables):
                if self._closed.is_set():
                    raise InputError(f"The reading of {self._entry.about['source']} was stopped.")
                yield table

    def _cut(self, number: int) -> tuple[list[pa.Table], bool]:
        """A window that the cache lacks is found by reading from the start."""
        if self._cuts is None or self._next > number:
            self._cuts, self._next = self._windows(), 0
        try:
            while self._next <= number:
                found = next(self._cuts, ([], True))
                self._next += 1
        except BaseException:
            self._cuts = None  # It is dead, and asking it again would look like the source's end.
            raise
        return found

    def _windows(self) -> Iterator[tuple[list[pa.Table], bool]]:
        held: list[pa.Table] = []
        number = rows = size = 0
        for table in self._read():
            held, rows, size = [*held, table], rows + len(table), size + table.nbytes
            shards = self._shards[min(number, len(self._shards) - 1)]
            if size >= shards * SHARD_BYTES or rows >= shards * SHARD_ROWS:
                window, held = self._between_conversations(held)
                if window:
                    yield window, False
                    number, rows, size = number + 1, 0, 0
        yield held, True

    def _between_conversations(self, held: list[pa.Table]) -> tuple[list[pa.Table], list[pa.Table]]:
        """Without the last conversation, which may go on; and that."""
        if KEY not in held[0].column_names:
            return held, []
        seen: dict[str, int] = {}
        for table in held:
            for key, place in zip(table[KEY].to_pylist(), table["place"].to_pylist(), strict=True):
                if key in seen and key != next(reversed(seen)):
                    raise InputError(
                        f'{self._locate(place)}: the conversation "{key}" goes on after another. In a source '
                        "that is streamed its rows must be adjacent: sort by their conversation."
                    )
                if key is not None:
                    seen.setdefault(key, place)
        key, start = next(reversed(seen.items()), ("", 1 << 62))
        rest = [table.filter(table["place"].to_numpy() >= start) for table in held]
        if sum(table.nbytes for table in rest) > ROW_BYTES:
            raise InputError(
                f'{self._locate(start)}: the conversation "{key}" is over the limit of {ROW_BYTES >> 20} MB. '
                "Check that the source's `conversation` tells conversations apart."
            )
        before = (table.filter(table["place"].to_numpy() < start) for table in held)
        return list(filter(len, before)), list(filter(len, rest))

    def _stop_reading(self) -> None:
        self._cuts = None

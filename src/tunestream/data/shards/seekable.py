"""Sources that need no first pass: byte ranges of large JSON Lines, a `Dataset`, and media files."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import accumulate

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from tunestream.data.cache.folder import key_of
from tunestream.data.reading.json_files import JSON_LINES, check_end, line_records
from tunestream.data.reading.limits import ROW_BYTES, SAMPLE_BYTES
from tunestream.data.reading.objects import records_at
from tunestream.data.reading.origin import OPENED_AT_ONCE, Origin
from tunestream.data.reading.text import UTF8, undecodable
from tunestream.data.rows import FILE_STRIDE
from tunestream.data.shards.windows import Shard, Window, Windows, spread
from tunestream.data.threads import map_in_threads

RANGES_IN_SHARD = 160
_NEAR = 1024
"""Most lines end this close after a range, so reading that much more saves a second read."""
_COUNTED_BYTES = 4 << 20
_COUNTED_DOWNLOAD_BYTES = 64 << 20


def has_ranges(origin: Origin) -> bool:
    """Whether it is JSON Lines that can seek, in which a line ends at each byte 10 and nowhere else."""
    return 0 < len(origin.files) == origin.count <= OPENED_AT_ONCE and all(
        part.format.startswith(JSON_LINES)
        and part.file is file
        and file.seekable
        and not part.encoding.startswith(("utf-16", "utf-32"))
        and b"\n" in file.read(0, SAMPLE_BYTES)
        for file, part in zip(origin.files, map(origin.part, range(origin.count)), strict=True)
    )


class Ranges(Windows):
    """`datasets` can't start to read a text file in its middle. Here a place counts bytes, not lines."""

    def __init__(self, origin: Origin, check_unchanged: Callable[[], None]) -> None:
        self._files, self._check_unchanged = origin.files, check_unchanged
        self._encodings = [origin.part(number).encoding for number in range(origin.count)]
        self._sizes = [file.size or 0 for file in self._files]
        head, size = self._files[0].read(0, SAMPLE_BYTES), sum(self._sizes)
        self._only = Window.of(size * head.count(b"\n") // len(head), size)
        self._step = -(-size // (self._only.shards * RANGES_IN_SHARD))
        self._firsts = [0, *accumulate(-(-size // self._step) for size in self._sizes)]
        self._lines_before = [[0] for _ in self._files]
        # A file that is cut short should stop the command now, and not when a shuffle reaches its end.
        for number, (file, size) in enumerate(zip(self._files, self._sizes, strict=True)):
            if file.read(size - 1, size) != b"\n":
                tail = file.read(max(size - SAMPLE_BYTES, 0), size)
                check_end(file.name, tail.rpartition(b"\n")[2].decode(self._encodings[number], "replace"))

    def shard(self, window: int, number: int) -> Shard:
        spans = []
        for index in spread(self._firsts[-1], self._only.shards, number).tolist():
            file = bisect_right(self._firsts, index) - 1
            spans.append((file, low := (index - self._firsts[file]) * self._step, low + self._step))
        read = map_in_threads if self._files[0].remote else map  # Each is a round trip.
        stretches = list(read(lambda span: self._stretch(*span), spans))
        self._check_unchanged()
        state = xxhash.xxh3_128(repr(self._encodings).encode())
        for place, data in stretches:
            state.update(b"%d %d " % (place, len(data)) + data)
        return Shard(state.hexdigest(), lambda: self._records(stretches))

    def between(self, low: int, high: int) -> pa.Table:
        """The lines that start from the place `low` and before `high`, in the file of `low`."""
        file, start = divmod(low, FILE_STRIDE)
        return self._records([self._stretch(file, start, min(start + high - low, self._sizes[file]))])

    def in_order(self, rows: int) -> Iterator[pa.Table]:
        step = max(rows * self._only.size // self._only.rows, 1)
        for file, size in enumerate(self._sizes):
            for low in range(file * FILE_STRIDE, file * FILE_STRIDE + size, step):
                yield self.between(low, low + step)

    def locate(self, place: int) -> str:
        number, offset = divmod(place, FILE_STRIDE)
        file, counts = self._files[number], self._lines_before[number]
        if file.remote and offset > _COUNTED_DOWNLOAD_BYTES:
            return f"{file.name}, the line at byte {offset}"
        for mark in range(len(counts) - 1, goal := offset // _COUNTED_BYTES):
            low = mark * _COUNTED_BYTES
            counts.append(counts[-1] + file.read(low, low + _COUNTED_BYTES).count(b"\n"))
        line = counts[goal] + file.read(goal * _COUNTED_BYTES, offset).count(b"\n") + 1
        return f"{file.name}:{line}"

    def _stretch(self, number: int, low: int, high: int) -> tuple[int, bytes]:
        """The lines that start in a range, after the place of the first."""
        file, origin = self._files[number], max(low - 1, 0)
        data = file.read(origin, high + _NEAR)
        start = data.find(b"\n", 0, high - 1 - origin) + 1 if low else 0
        if low and not start:
            return 0, b""
        most = high - origin + ROW_BYTES + 1
        while (end := data.find(b"\n", high - 1 - origin)) < 0 and len(data) < most:
            if not (more := file.read(origin + len(data), origin + min(4 * len(data), most))):
                break
            data += more
        return number * FILE_STRIDE + origin + start, data[start : end + 1 or None]

    def _records(self, stretches: list[tuple[int, bytes]]) -> pa.Table:
        places, lines = [], []
        for place, data in stretches:
            encoding = self._encodings[number := place // FILE_STRIDE].replace(UTF8, "utf-8")
            for line in data.split(b"\n")[: -1 if data.endswith(b"\n") or not data else None]:
                try:
                    text = line.decode(encoding) if len(line) <= ROW_BYTES else None
                except UnicodeError as error:
                    raise undecodable(self._files[number].name, encoding, error) from None
                places.append(place)
                lines.append(text)
                place += len(line) + 1
        return line_records(places, lines)


class DatasetRows(Windows):
    def __init__(self, origin: Origin) -> None:
        self._dataset, self._only = origin.dataset, Window.of(len(origin.dataset), (origin.size or 0) + 1)

    def take(self, window: int, rows: NDArray[np.int64]) -> pa.Table:
        return records_at(self._dataset, rows)


class MediaRows(DatasetRows):
    def take(self, window: int, rows: NDArray[np.int64]) -> pa.Table:
        return self._dataset.records(rows)

    def shard(self, window: int, number: int) -> Shard:
        """Its files are known by their versions or times, so a cached shard opens none."""
        rows = spread(self._only.rows, self._only.shards, number)
        files = [self._dataset.files[row] for row in rows.tolist()]
        stamps = [(file.name, file.version or file.stamp()) for file in files]
        return Shard(key_of(stamps), lambda: self.take(window, rows))

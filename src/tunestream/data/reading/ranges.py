"""Byte ranges of whole records: the random access that `datasets` lacks for text formats.

A file is divided into windows of equal size. A block runs from the first record that starts in its
window to the first that starts in a later one, so blocks tile the file and each is found on its own.
"""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import count, islice
from typing import Protocol

from tunestream.data.blocks import BadRow, Row
from tunestream.data.reading.files import Chunks, File
from tunestream.data.reading.limits import BLOCK_BYTES, BLOCK_ROWS, HELD_BYTES, ROW_BYTES, ROW_TOO_LONG
from tunestream.data.reading.pieces import NOTHING, Indexed, Part, Piece, Pieces, Sequential, digest_of
from tunestream.errors import InputError

NEAR = 2048
"""Most records start this close to a window's edge, so looking there first saves a second read."""
_LINE_MARK_BYTES = 1 << 20


class View(Protocol):
    known: int
    """An offset, before any that is asked about, where a record is known to start."""

    def read(self, start: int, stop: int) -> bytes: ...


class Layout(Protocol):
    """How a format lays out its records. Its repr holds all that decides which rows some bytes give."""

    @property
    def newline(self) -> bytes: ...

    def first_start(self, view: View, low: int, high: int) -> int | None:
        """The first offset from `low` and below `high` where a record starts."""

    def parse(self, data: bytes, name: str, last: bool) -> Iterator[tuple[int, Row]]:
        """Each record with its line in `data`, from 0. `last` says that the file ends here."""


def next_line(view: View, newline: bytes, low: int, high: int) -> int | None:
    for stop in (min(low + NEAR, high), high):
        if (found := view.read(low - 1, stop - 1).find(newline)) >= 0:
            return low + found
    return None


def window_for(record_bytes: float) -> int:
    """A power of two, so that an edit seldom moves the windows and with them every digest."""
    return min(1 << max(int(BLOCK_ROWS * record_bytes).bit_length() - 1, 8), BLOCK_BYTES)


def open_ranges(file: File, layout: Layout, format: str, start: int, step: int) -> Part:
    """The records of `file` from offset `start` on."""
    ranges = _Ranges(file, layout, start, step)
    if not file.seekable or file.size is None:
        return Sequential(format, file.size, ranges.in_order)
    part = Indexed(format, file.size - start, -((start - file.size) // step), ranges.at)
    # A file that is cut short should stop the command now, and not when a shuffle reaches its end.
    backwards = islice(map(part.piece, reversed(range(part.count))), ROW_BYTES // BLOCK_BYTES)
    next((piece for piece in backwards if piece.size), NOTHING).rows()
    return part


class _Ranges:
    def __init__(self, file: File, layout: Layout, start: int, step: int) -> None:
        self.file, self.layout, self.start, self.step = file, layout, start, step
        self.identity = digest_of(repr(layout))
        self.lines_before_mark = {0: 0}

    def at(self, index: int) -> Piece:
        low = self.start + index * self.step
        view = _SeekingView(self.file, self.start, low, low + self.step)
        start = self.start if index == 0 else self.layout.first_start(view, low, low + self.step)
        if start is None or not view.read(start, start + 1):
            return NOTHING
        for high in range(low + self.step, start + ROW_BYTES + 2 * self.step, self.step):
            if high >= (self.file.size or 0):
                return self._piece(view.read(start, high), start, None, last=True)
            if (stop := self.layout.first_start(view, high, high + self.step)) is not None:
                return self._piece(view.read(start, stop), start, None, last=stop == self.file.size)
        return self._too_long(view, start, low + self.step, None)

    def in_order(self) -> Pieces:
        with closing(self.file.chunks()) as chunks:
            view = _ForwardView(chunks)
            line = view.read(0, self.start).count(self.layout.newline)
            start = view.known = self.start
            skipping = False
            for low in count(self.start + self.step, self.step):
                ended = not view.read(low, low + 1)
                stop = low if ended else self.layout.first_start(view, low, low + self.step)
                if stop is None and not skipping and low - start <= ROW_BYTES + self.step:
                    continue
                if stop is None and not skipping:
                    yield self._too_long(view, start, start + self.step, line)
                    # Only one line is passed over from here on, so there is no need to copy it.
                    line += view.read(start, start + self.step).count(self.layout.newline)
                    start, skipping = low - 1, True
                data = view.read(start, stop or low)
                if data and not skipping:
                    end = start + len(data)
                    yield self._piece(data, start, line, last=not view.read(end, end + 1))
                if ended:
                    return
                line += data.count(self.layout.newline)
                start = view.known = start + len(data)
                skipping = stop is None

    def _too_long(self, view: View, start: int, stop: int, line: int | None) -> Piece:
        """A long line can be skipped. Where a record of many lines ends, nothing tells."""
        piece = self._piece(view.read(start, stop), start, line, too_long=True)
        if any(
            self.layout.newline in view.read(at, at + NEAR * 64)
            for at in range(stop, start + ROW_BYTES, ROW_BYTES // 8)
        ):
            place = piece.locate([isinstance(row, BadRow) for row in piece.rows()].index(True))
            raise InputError(f"{place}: {ROW_TOO_LONG}. Split it, or mend a missing quote there.")
        return piece

    def _piece(
        self, data: bytes, start: int, line: int | None, *, last: bool = False, too_long: bool = False
    ) -> Piece:
        def records() -> Iterator[tuple[int, Row]]:
            whole = data[: data.rfind(self.layout.newline) + 1] if too_long else data
            yield from self.layout.parse(whole, self.file.name, last)
            if too_long:
                yield whole.count(self.layout.newline), BadRow(ROW_TOO_LONG)

        def locate(index: int) -> str:
            within = next(islice(records(), index, None))[0] + 1
            if line is None and self.file.remote and start > HELD_BYTES:  # Not worth the download.
                return f"{self.file.name}, line {within} after byte {start}"
            return f"{self.file.name}:{within + (self._lines_before(start) if line is None else line)}"

        digest = digest_of(self.identity, b"%d%d" % (last, too_long), data)
        return Piece(digest, len(data), lambda: [row for _, row in records()], locate)

    def _lines_before(self, offset: int) -> int:
        marks, goal = self.lines_before_mark, offset // _LINE_MARK_BYTES
        for mark in range(len(marks) - 1, goal):
            data = self.file.read(mark * _LINE_MARK_BYTES, (mark + 1) * _LINE_MARK_BYTES)
            marks[mark + 1] = marks[mark] + data.count(self.layout.newline)
        return marks[goal] + self.file.read(goal * _LINE_MARK_BYTES, offset).count(self.layout.newline)


class _SeekingView:
    """Serves the reads for one block, usually from a single read of the file."""

    def __init__(self, file: File, known: int, low: int, high: int) -> None:
        self.file, self.known = file, known
        self.low, self.high = max(low - NEAR, 0), high + NEAR
        self.data = bytearray(file.read(self.low, self.high))

    def read(self, start: int, stop: int) -> bytes:
        if start < self.low:
            self.data, self.low = bytearray().join((self.file.read(start, self.low), self.data)), start
        if stop > self.high:
            stop_ahead = stop + min((stop - self.low) // 2, 4 << 20)
            self.data += self.file.read(self.high, stop_ahead)
            self.high = stop_ahead
        return bytes(memoryview(self.data)[start - self.low : stop - self.low])


@dataclass
class _ForwardView:
    """Keeps what a stream gave since shortly before `known`."""

    chunks: Chunks
    known: int = 0

    def __post_init__(self) -> None:
        self.low, self.data = 0, bytearray()

    def read(self, start: int, stop: int) -> bytes:
        while self.low + len(self.data) < stop and (chunk := next(self.chunks, None)) is not None:
            spent = max(self.known - NEAR - self.low, 0)
            del self.data[:spent]
            self.low += spent
            self.data += chunk
        return bytes(memoryview(self.data)[start - self.low : stop - self.low])

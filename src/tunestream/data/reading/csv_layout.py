"""Records of a CSV or TSV file: where they start, though quotes may hold line breaks, and their fields."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from tunestream.data.blocks import BadRow, Row
from tunestream.data.reading import faults
from tunestream.data.reading.encodings import decode
from tunestream.data.reading.headers import Columns
from tunestream.data.reading.limits import ROW_BYTES
from tunestream.data.reading.ranges import NEAR, View, next_line

csv.field_size_limit(max(csv.field_size_limit(), 2 * ROW_BYTES))

Quoting = Literal["quoted", "literal", "unknown"]
"""`unknown` is for a TSV whose sample has no quotes: each record then shows for itself."""

# Quotes this far back are always looked for. Only lines that look like whole rows end the search there.
_LOOK_BACK = 64 << 10


@dataclass(frozen=True)
class Dialect:
    separator: str
    quoting: Quoting = "quoted"
    padded: bool = False
    """Whether a space follows each separator."""

    def split(self, line: str) -> list[str]:
        cells = line.rstrip("\r\n").split(self.separator)
        return [cell.lstrip(" ") for cell in cells] if self.padded else cells

    def records(self, lines: list[str]) -> Iterator[tuple[int, int, list[str] | None]]:
        """Each record's first line, the line after its last, and its fields, or None if a quote is amiss."""
        if self.quoting == "literal":
            yield from ((number, number + 1, self.split(line)) for number, line in enumerate(lines))
            return
        start = 0
        while start < len(lines):
            rest = (lines[number] for number in range(start, len(lines)))
            reader = csv.reader(rest, delimiter=self.separator, skipinitialspace=self.padded, strict=True)
            base = start
            try:
                for cells in reader:
                    yield start, base + reader.line_num, cells
                    start = base + reader.line_num
            except csv.Error:
                yield start, base + reader.line_num, None
                start += 1


def split_lines(text: str) -> list[str]:
    """Only at line ends: `str.splitlines` also splits at form feeds and Unicode separators."""
    return io.StringIO(text, newline="").readlines()


@dataclass(frozen=True)
class Table:
    dialect: Dialect
    columns: Columns
    encoding: str
    newline: bytes

    def first_start(self, view: View, low: int, high: int) -> int | None:
        if self.dialect.quoting == "literal":
            return next_line(view, self.newline, low, high)
        origin = self._outside_quotes(view, low)
        for stop in (min(low + NEAR, high), high):
            # With the byte before the origin, which tells whether a field starts there.
            data = view.read(origin - 1, stop - 1) if origin else b"\n" + view.read(0, stop - 1)
            position = low - origin
            for field in self._quoted_field.finditer(data, 1):
                if (found := data.find(self.newline, position, field.start())) >= 0:
                    return origin + found
                position = max(position, field.end())
            if (found := data.find(self.newline, position)) >= 0:
                return origin + found
        return None

    def _outside_quotes(self, view: View, offset: int) -> int:
        """An offset before `offset` that no quotes enclose.

        An odd run of quotes in the middle of a field either closes it or is a plain character. Either
        way what follows is outside, whatever came before.
        """
        reach = NEAR
        while (start := offset - reach) > view.known:
            data = view.read(start, offset - 1)
            if b'"' in data and (found := self._after_last_closing_quote(data)):
                return start + found
            if reach >= ROW_BYTES or (reach >= _LOOK_BACK and self._are_whole_rows(data[-2 * NEAR :])):
                return start + data.find(self.newline) + 1
            reach = min(32 * reach, ROW_BYTES)
        return view.known

    def _after_last_closing_quote(self, data: bytes) -> int | None:
        found = self._closing_quote_reversed.search(data[::-1], 1)
        return len(data) - found.start() if found else None

    def _are_whole_rows(self, data: bytes) -> bool:
        lines = [line for line in data.split(self.newline)[1:-1][-24:] if line.strip()]
        separator, widths = self.dialect.separator.encode(), (self.columns.needed, len(self.columns.names))
        return bool(lines) and sum(line.count(separator) + 1 in widths for line in lines) >= 0.8 * len(lines)

    @cached_property
    def _edges(self) -> bytes:
        """What a quote must follow to open a field."""
        return rb"\r\n" + re.escape(self.dialect.separator).encode() + b" " * self.dialect.padded

    @cached_property
    def _quoted_field(self) -> re.Pattern[bytes]:
        return re.compile(rb'"(?<=[%s]")[^"]*+(?:""[^"]*+)*+"?' % self._edges)

    @cached_property
    def _closing_quote_reversed(self) -> re.Pattern[bytes]:
        return re.compile(rb'"(?<!"")(?:"")*+(?=[^"%s])' % self._edges)

    def parse(self, data: bytes, name: str, last: bool) -> Iterator[tuple[int, Row]]:
        text = decode(data, self.encoding)
        lines = split_lines(text.rstrip("\x1a") if last else text)
        if last and lines and lines[-1].strip() == "```" and self.columns.needed > 1:
            lines.pop()
        for start, stop, cells in self._records(lines):
            at_end = last and stop == len(lines)
            if cells is None:
                if at_end and not self._rows_follow(lines[start:]):
                    raise faults.cut_short(name, "it ends inside a quoted field")
                yield start, BadRow("a quote in it is never closed, or is not doubled")
            elif self.columns.is_record(cells):
                if at_end and len(cells) < self.columns.needed and lines[-1][-1] not in "\r\n":
                    raise faults.cut_short(name, "it ends in the middle of a row")
                yield start, self.columns.row(cells)

    def _records(self, lines: list[str]) -> Iterator[tuple[int, int, list[str] | None]]:
        """With plain lines in place of the records whose quotes turn out to be part of the text."""
        unknown = self.dialect.quoting == "unknown"
        for start, stop, cells in self.dialect.records(lines):
            if cells is None:
                plain = self.dialect.split(lines[start])
                balanced = all(cell.count('"') % 2 == 0 for cell in plain)
                usable = self.columns.fits(plain) and (unknown or balanced)
                yield (start, start + 1, plain) if usable else (start, stop, None)
            elif unknown and '"' in lines[start] and self._need_no_quotes(lines[start:stop], cells):
                yield from ((at, at + 1, self.dialect.split(lines[at])) for at in range(start, stop))
            else:
                yield start, stop, cells

    def _need_no_quotes(self, lines: list[str], cells: list[str]) -> bool:
        whole = all(self.columns.fits(self.dialect.split(line)) for line in lines)
        return whole and (len(lines) > 1 or not any('"' in cell for cell in cells))

    def _rows_follow(self, lines: list[str]) -> bool:
        """Whether an open quote is a slip in one row, and not the place where the file broke off."""
        later = [self.dialect.split(line) for line in lines[1:] if line.strip()]
        return bool(later) and all(map(self.columns.fits, later)) and (len(later) > 1 or "\n" in lines[-1])

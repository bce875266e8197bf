"""Records of a CSV or TSV file: where they start, though quotes may hold line breaks, and their fields."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from tunestream.data.blocks import BadRow, Row
from tunestream.data.reading import faults
from tunestream.data.reading.csv_dialect import Dialect, split_lines
from tunestream.data.reading.encodings import decode
from tunestream.data.reading.headers import Columns
from tunestream.data.reading.limits import ROW_BYTES
from tunestream.data.reading.ranges import NEAR, View, next_line

# Quotes this far back are always looked for. Only lines that look like whole rows end the search there.
_LOOK_BACK = 64 << 10
_PLAINLY_QUOTED = re.compile(r'"[^"]*"')


@dataclass(frozen=True)
class Table:
    dialect: Dialect
    columns: Columns
    encoding: str
    newline: bytes

    def first_start(self, view: View, low: int, high: int) -> int | None:
        line = next_line(view, self.newline, low, high)
        if line is None or self.dialect.quoting == "literal":
            return line
        opened, origin = self._long_field_at(view, low) or (None, self._outside_quotes(view, low))
        if opened is None and origin < line and b'"' not in view.read(origin, line):
            return line
        if origin >= high:
            return None
        for stop in (min(max(line, origin) + NEAR, high), high):
            # Two bytes stand before the origin, which tell whether a field starts or goes on there.
            before = b'\n"' if opened is not None else view.read(max(origin - 1, 0), origin).rjust(2, b"\n")
            data, position, field = before + view.read(origin, stop - 1), low - origin + 1, None
            for field in self._quoted_field.finditer(data, 2 if opened is None else 1):
                if (found := data.find(self.newline, max(position, 1), field.start())) >= 0:
                    return origin + found - 1
                position = max(position, field.end())
            if (found := data.find(self.newline, max(position, 1))) >= 0:
                return origin + found - 1
        if field and field.end() == len(data):
            start = opened if opened is not None and field.start() == 1 else origin + field.start() - 2
            if (reached := origin + len(data.rstrip(b'"')) - 2) - start > _LOOK_BACK:
                self._long_fields[start] = max(reached, self._long_fields.get(start, 0))
        return None

    @cached_property
    def _long_fields(self) -> dict[int, int]:
        """How far each is known to stay open, by its start. Or every window would scan it from there."""
        return {}

    def _long_field_at(self, view: View, offset: int) -> tuple[int, int] | None:
        for start, reached in list(self._long_fields.items()):
            if max(start, view.known) + _LOOK_BACK < offset <= reached + _LOOK_BACK:
                looks_like_rows = self._are_whole_rows(view.read(offset - 1 - 2 * NEAR, offset - 1))
                return None if looks_like_rows else (start, reached)
        return None

    def _outside_quotes(self, view: View, offset: int) -> int:
        """An offset before `offset` that no quotes enclose.

        An odd run of quotes in the middle of a field either closes it or is a plain character. Either
        way what follows is outside, whatever came before. One that starts a field and has text after
        it can only open the field.
        """
        reach = NEAR
        while (start := offset - reach) > view.known:
            data = view.read(start, offset - 1)
            if (last := data.rfind(b'"')) >= 0:
                for first in (max(last - 64, 0), 0):
                    if found := self._by_last_telling_quote(data[first : last + 2]):
                        return start + first + found
            if reach >= ROW_BYTES or (reach >= _LOOK_BACK and self._are_whole_rows(data[-2 * NEAR :])):
                return offset - 1 if last < 0 else start + data.find(self.newline) + 1
            reach = min(32 * reach, ROW_BYTES)
        return view.known

    def _by_last_telling_quote(self, data: bytes) -> int | None:
        if found := self._closing_quote.search(backwards := data[::-1], 1):
            return len(data) - found.start()
        found = self._opening_quote.search(backwards, 1)
        return len(data) - found.end() if found else None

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
    def _closing_quote(self) -> re.Pattern[bytes]:
        """In reversed bytes, as the next is."""
        return re.compile(rb'"(?<!"")(?:"")*+(?=[^"%s])' % self._edges)

    @cached_property
    def _opening_quote(self) -> re.Pattern[bytes]:
        return re.compile(rb'"(?<=[^"%s]")(?:"")*+(?=[%s])' % (self._edges, self._edges))

    def parse(self, data: bytes, name: str, last: bool) -> Iterator[tuple[int, Row]]:
        text = decode(data, self.encoding)
        lines = split_lines(text.rstrip("\x1a") if last else text)
        if last and lines and lines[-1].strip() == "```" and self.columns.needed > 1:
            lines.pop()
        for start, stop, cells in self._records(lines):
            at_end = last and stop == len(lines)
            if cells is None:
                if (
                    at_end
                    and self.dialect.never_closes(lines[start:])
                    and not self._rows_follow(lines[start:])
                ):
                    raise faults.cut_short(name, "it ends inside a quoted field")
                yield start, BadRow("a quote in it is never closed, or is not doubled")
            elif self.columns.is_record(cells):
                if len(self.columns.names) == 1 < len(cells) and stop == start + 1 and self.columns.header:
                    cells = [lines[start].rstrip("\r\n")]  # With one column, a comma is part of the text.
                if at_end and len(cells) < self.columns.needed and lines[-1][-1] not in "\r\n":
                    raise faults.cut_short(name, "it ends in the middle of a row")
                yield start, self.columns.row(cells)

    def _records(self, lines: list[str]) -> Iterator[tuple[int, int, list[str] | None]]:
        """With plain lines in place of the records whose quotes turn out to be part of the text."""
        unknown = self.dialect.quoting == "unknown"
        for start, stop, cells in self.dialect.records(lines):
            if cells is None:
                plain = self.dialect.split(lines[start])
                balanced = all(cell.count('"') % 2 == 0 for cell in plain if cell.startswith('"'))
                usable = self.columns.fits(plain) and (unknown or balanced)
                if not unknown and any(_PLAINLY_QUOTED.fullmatch(cell) for cell in plain):
                    # Its writer quotes fields, and only fails to double the quotes inside them.
                    plain = [cell[1:-1] if cell[:1] == cell[1:][-1:] == '"' else cell for cell in plain]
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

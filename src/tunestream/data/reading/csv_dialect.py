"""How a table's lines divide into fields, found from a sample."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from tunestream.data.reading.headers import is_blank, usual_width
from tunestream.data.reading.limits import ROW_BYTES

csv.field_size_limit(max(csv.field_size_limit(), ROW_BYTES))

Record = tuple[int, int, list[str] | None]
"""Its first line, the line after its last, and its fields, or None if a quote is amiss."""
Quoting = Literal["quoted", "literal", "backslash"]
"""With `backslash`, that escapes a quote, as in the CSV of Spark and MySQL."""


@dataclass(frozen=True)
class Dialect:
    separator: str
    quoting: Quoting = "quoted"
    padded: bool = False
    """Whether a space follows each separator."""

    def reader(self, lines: Iterable[str]) -> Any:
        if self.quoting == "backslash":  # The parser's `escapechar` would also drop that of C:\temp.
            unescape = partial(re.compile(r'\\(["\\])').sub, lambda found: '""' if found[1] == '"' else "\\")
            lines = map(unescape, lines)
        quoting: Any = csv.QUOTE_NONE if self.quoting == "literal" else csv.QUOTE_MINIMAL
        return csv.reader(
            lines, delimiter=self.separator, skipinitialspace=self.padded, quoting=quoting, strict=True
        )

    def split(self, line: str) -> list[str]:
        cells = line.rstrip("\r\n").split(self.separator)
        return [cell.lstrip(" ") for cell in cells] if self.padded else cells

    def records(self, lines: Iterable[str]) -> Iterator[Record]:
        reader = self.reader(lines)
        while True:
            start = reader.line_num
            try:
                cells: list[str] | None = next(reader)
            except StopIteration:
                return
            except csv.Error:
                cells = None
            yield start, reader.line_num, cells


def split_lines(text: str) -> list[str]:
    """Only at line ends: `str.splitlines` also splits at form feeds and Unicode separators."""
    return io.StringIO(text, newline="").readlines()


def find_dialect(lines: list[str], separator: str, whole: bool) -> Dialect:
    first = [line.rstrip() for line in lines[:200] if separator in line.rstrip()]
    bare = [re.sub(r'"[^"]*"', "x", line).rstrip(separator) for line in first[:1]]
    # Some writers leave the space out before a quote, where it would stop other programs from reading it.
    bare += [re.sub(r'"[^"]*"?', " x", line).rstrip(separator) for line in first[1:]]
    spaced = [line.count(separator) == line.count(separator + " ") for line in bare]
    padded = separator not in "\t " and len(spaced) > 0 and spaced[0] and sum(spaced) >= 0.8 * len(spaced)
    # Under a lone name such as "text", a comma and a space are part of a sentence.
    dialect = Dialect(separator, padded=padded and not lines[0].strip().isidentifier())
    if not any('"' in line for line in lines):
        return dialect
    quoting = _tsv_quoting if separator == "\t" else _csv_quoting
    return replace(dialect, quoting=quoting(lines, dialect, whole))


def _records(lines: list[str], dialect: Dialect, whole: bool) -> list[Record]:
    """The sample may end inside a field."""
    return [record for record in dialect.records(lines) if whole or record[1] < len(lines)]


def _csv_quoting(lines: list[str], dialect: Dialect, whole: bool) -> Quoting:
    def parses(quoting: Quoting) -> bool:
        return all(
            cells is not None for *_, cells in _records(lines, replace(dialect, quoting=quoting), whole)
        )

    if parses("quoted"):
        return "quoted"
    if any('\\"' in line for line in lines) and parses("backslash"):
        return "backslash"
    plain = [dialect.split(line) for line in lines]
    # A writer that never quotes a field leaves none that is wholly in quotes, or half.
    cells = [cell for row in plain for cell in row if cell.startswith('"')]
    unquoted = not any(cell.endswith('"') or cell.count('"') % 2 for cell in cells)
    return "literal" if unquoted else "quoted"


def _tsv_quoting(lines: list[str], dialect: Dialect, whole: bool) -> Quoting:
    """Spreadsheets quote a TSV as they would a CSV. Most other programs write quotes as they come."""
    records = _records(lines, dialect, whole)
    plain = [dialect.split(line) for line in lines]
    parsed = [cells or [] for _, _, cells in records]
    failures = sum(cells is None for _, _, cells in records) + _misfits(parsed)
    if failures != _misfits(plain):
        return "quoted" if failures < _misfits(plain) else "literal"
    field = r'(?:"(?:[^"]++|"")*+"|[^"\t\r\n]*+)'
    well_formed = re.compile(rf"{field}(?:\t{field})*+[\r\n]*")
    if not all(well_formed.fullmatch("".join(lines[start:stop])) for start, stop, _ in records):
        return "literal"
    if any(re.search(r'["\t]', cell) for row in parsed for cell in row):
        return "quoted"
    filled = [row for row in plain if not is_blank(row)]
    if any(all(cell.startswith('"') for cell in column) for column in zip(*filled, strict=False)):
        return "quoted"
    # Excel also quotes the fields that hold a comma, and then it quotes all of them.
    cells = [cell for row in filled for cell in row]
    like_excel = all(cell.startswith('"') == ("," in cell) for cell in cells)
    return "quoted" if like_excel and lines[0].endswith("\r\n") else "literal"


def _misfits(rows: list[list[str]]) -> int:
    width = usual_width(rows)
    return sum(len(row) != width for row in rows if not is_blank(row))

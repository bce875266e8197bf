"""How a table's lines divide into fields."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from tunestream.data.reading.headers import is_blank, usual_width
from tunestream.data.reading.limits import ROW_BYTES

csv.field_size_limit(max(csv.field_size_limit(), 2 * ROW_BYTES))

_ESCAPE = re.compile(r'\\(["\\])')

Quoting = Literal["quoted", "literal", "unknown"]
"""`unknown` is for a TSV whose sample has no quotes: each record then shows for itself."""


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
            reader = self._reader(lines[number] for number in range(start, len(lines)))
            base = start
            try:
                for cells in reader:
                    yield start, base + reader.line_num, cells
                    start = base + reader.line_num
            except csv.Error:
                stop = base + reader.line_num
                escaped = self._with_backslashes(lines, start) if '\\"' in lines[stop - 1] else None
                yield escaped or (start, stop, None)
                start = escaped[1] if escaped else start + 1

    def _with_backslashes(self, lines: list[str], start: int) -> tuple[int, int, list[str]] | None:
        """The record at `start`, if a backslash escapes its quotes, as in the CSV of Spark and MySQL."""
        if self.separator == "\t":
            return None  # There they are as a rule JSON in an unquoted field.
        reader = self._reader(
            _ESCAPE.sub(lambda found: '""' if found[1] == '"' else "\\", lines[number])
            for number in range(start, len(lines))
        )
        try:
            cells = next(reader)
        except csv.Error:
            return None
        return start, start + reader.line_num, cells

    def never_closes(self, lines: list[str]) -> bool:
        try:
            next(self._reader(lines))
        except csv.Error as error:
            return "unexpected end" in str(error)
        return False

    def _reader(self, lines: Iterable[str]) -> Any:
        return csv.reader(lines, delimiter=self.separator, skipinitialspace=self.padded, strict=True)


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
    return replace(dialect, quoting=_tsv_quoting(lines, dialect, whole)) if separator == "\t" else dialect


def _tsv_quoting(lines: list[str], dialect: Dialect, whole: bool) -> Quoting:
    """Spreadsheets quote a TSV as they would a CSV. Most other programs write quotes as they come."""
    if not any('"' in line for line in lines):
        return "unknown"
    records = list(dialect.records(lines))
    if not whole:  # The sample may end inside a field.
        records = records[: next((at for at, r in enumerate(records) if r[1] == len(lines)), len(records))]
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
    return "quoted" if like_excel and lines[0].endswith("\r\n") else "unknown"


def _misfits(rows: list[list[str]]) -> int:
    width = usual_width(rows)
    return sum(len(row) != width for row in rows if not is_blank(row))

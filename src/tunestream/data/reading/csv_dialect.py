"""How a table's lines divide into fields, found from a sample."""

import csv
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
_CSV_QUOTINGS: tuple[Quoting, ...] = ("quoted", "backslash")
_QUOTED_TSV_ROW = re.compile(r"{0}(?:\t{0})*+[\r\n]*".format(r'(?:"(?:[^"]++|"")*+"|[^"\t\r\n]*+)'))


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

    def parsed(quoting: Quoting) -> list[Record]:  # The sample may end inside a field.
        return [
            each for each in replace(dialect, quoting=quoting).records(lines) if whole or each[1] < len(lines)
        ]

    if separator == "\t":
        return dialect if _is_quoted_tsv(lines, parsed("quoted")) else replace(dialect, quoting="literal")
    fitting = (each for each in _CSV_QUOTINGS if all(cells is not None for *_, cells in parsed(each)))
    return replace(dialect, quoting=next(fitting, "quoted"))


def _is_quoted_tsv(lines: list[str], records: list[Record]) -> bool:
    """Spreadsheets quote a TSV as they would a CSV. Most other programs write quotes as they come."""
    plain = [row for line in lines if not is_blank(row := line.rstrip("\r\n").split("\t"))]
    parsed = [cells or [] for _, _, cells in records]
    if (failures := sum(cells is None for _, _, cells in records) + _misfits(parsed)) != _misfits(plain):
        return failures < _misfits(plain)
    if not all(_QUOTED_TSV_ROW.fullmatch("".join(lines[start:stop])) for start, stop, _ in records):
        return False
    is_needed = any(re.search(r'["\t]', cell) for row in parsed for cell in row)
    by_column = any(all(cell.startswith('"') for cell in column) for column in zip(*plain, strict=False))
    # Excel also quotes the fields that hold a comma, and then it quotes all of them.
    by_comma = all(cell.startswith('"') == ("," in cell) for row in plain for cell in row)
    return is_needed or by_column or (by_comma and lines[0].endswith("\r\n"))


def _misfits(rows: list[list[str]]) -> int:
    width = usual_width(rows)
    return sum(len(row) != width for row in rows if not is_blank(row))

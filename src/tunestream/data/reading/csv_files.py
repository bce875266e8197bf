"""The dialect and header of a CSV or TSV file, found from a sample. `datasets` takes both as given."""

import re
from dataclasses import dataclass, replace
from itertools import islice

from tunestream.data.reading.csv_layout import Dialect, Quoting, Table, split_lines
from tunestream.data.reading.encodings import decode
from tunestream.data.reading.files import File
from tunestream.data.reading.headers import find_columns, is_blank, known_names, usual_width
from tunestream.data.reading.limits import SAMPLE_BYTES
from tunestream.data.reading.options import Options
from tunestream.data.reading.pieces import Part
from tunestream.data.reading.ranges import open_ranges, window_for

_SEPARATORS = {"\t": "TSV", ",": "CSV", ";": "CSV, semicolons", "|": "CSV, vertical bars"}
_SAMPLED_ROWS = 200


@dataclass(frozen=True)
class TableSample:
    table: Table
    start: int
    """The offset of the first record."""
    header_line: int | None
    regularity: float
    """The share of rows that fit the columns."""
    known: int
    """How many of the columns have expected names."""
    rows: int
    row_bytes: float

    def is_evident(self) -> bool:
        """Whether the content alone shows a table, whatever the file is called."""
        width = self.table.columns.needed
        if width < 2 or not self.rows:
            return False
        if self.known >= 2 or (self.known and self.header_line == 1):
            return self.regularity >= 0.8
        tabs = self.table.dialect.separator == "\t"
        return self.regularity == 1 and (self.rows >= 2 if tabs else self.rows >= 3 and self.header_line == 1)

    def open(self, file: File) -> Part:
        separator = self.table.dialect.separator
        words = [_SEPARATORS.get(separator, f'CSV, "{separator}" between fields')]
        if self.header_line != 1:
            words.append(f"header on line {self.header_line}" if self.header_line else "no header")
        return open_ranges(file, self.table, ", ".join(words), self.start, window_for(self.row_bytes))


def sample_table(head: bytes, start: int, encoding: str, suffix: str, options: Options) -> TableSample:
    stated = re.match(
        rb'(?:```\w*\r?\n)?(?:"?sep=([\t -~])"?[,;\t]*(?:\r\n?|\n))?', head[start:], re.IGNORECASE
    )
    assert stated
    separator = options.separator or (stated[1] and stated[1].decode())
    start += stated.end()
    stored = head[start:].splitlines(keepends=True)
    if len(head) >= SAMPLE_BYTES and len(stored) > 1:
        stored.pop()
    lines = split_lines(decode(b"".join(stored), encoding))

    def sample(separator: str) -> TableSample:
        dialect = _dialect(lines, separator, whole=len(head) < SAMPLE_BYTES)
        records = list(islice(dialect.records(lines), _SAMPLED_ROWS))
        rows = [cells or dialect.split(lines[first]) for first, _, cells in records]
        index, columns = find_columns(rows, options)
        first, stop, _ = (0, 0, None) if index is None else records[index]
        body = [row for row in rows[0 if index is None else index + 1 :] if not is_blank(row)]
        ends_in_cr = sum(lines[stop - 1].endswith("\r") for _, stop, _ in records) > len(records) / 2
        return TableSample(
            Table(dialect, columns, encoding, b"\r" if ends_in_cr else b"\n"),
            start + sum(map(len, stored[:stop])),
            None
            if index is None
            else len(head[:start].splitlines(True)) - (head[:start] == _BOM) + first + 1,
            sum(map(columns.fits, body)) / len(body) if body else 1,
            known_names(columns.header, options),
            len(body),
            sum(map(len, stored[: records[-1][1]])) / len(records) if records else 0,
        )

    def merit(found: TableSample) -> tuple[object, ...]:
        columns, separator = found.table.columns, found.table.dialect.separator
        # One named column, such as "text", outranks the commas that its sentences hold.
        plausible = columns.needed > 1 and found.regularity >= 0.5
        by_name = separator == ("\t" if suffix in (".tsv", ".tab") else ",")
        has_header = plausible and found.header_line is not None
        return (
            found.known,
            has_header,
            plausible,
            round(found.regularity, 1),
            separator == "\t" and plausible,
            by_name,
        )

    if separator:
        return sample(separator)
    present = [separator for separator in _SEPARATORS if separator.encode() in head or separator == ","]
    return max(map(sample, present), key=merit)


_BOM = b"\xef\xbb\xbf"


def _dialect(lines: list[str], separator: str, whole: bool) -> Dialect:
    first = [line.rstrip() for line in lines[:_SAMPLED_ROWS] if separator in line.rstrip()]
    bare = [re.sub(r'"[^"]*"', "x", line).rstrip(separator) for line in first]
    spaced = [line.count(separator) == line.count(separator + " ") for line in bare]
    padded = separator not in "\t " and len(spaced) > 0 and spaced[0] and sum(spaced) >= 0.8 * len(spaced)
    dialect = Dialect(separator, padded=padded)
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
    if _misfits(parsed) + parsed.count([]) - sum(is_blank(row) for row in plain) < _misfits(plain):
        return "quoted"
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

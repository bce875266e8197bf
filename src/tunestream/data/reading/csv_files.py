"""The dialect and header of a CSV or TSV file, found from a sample. `datasets` takes both as given."""

import re
from codecs import BOM_UTF8
from dataclasses import dataclass
from itertools import islice

from tunestream.data.reading.csv_dialect import find_dialect, split_lines
from tunestream.data.reading.csv_layout import Table
from tunestream.data.reading.encodings import decode
from tunestream.data.reading.files import File
from tunestream.data.reading.headers import find_columns, is_blank, known_names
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
    indented: bool

    def is_evident(self) -> bool:
        """Whether the content alone shows a table, whatever the file is called."""
        width = self.table.columns.needed
        if width < 2 or not self.rows:
            return False
        if self.known >= 2 or (self.known and self.header_line == 1 and not self.table.dialect.padded):
            return self.regularity >= 0.8
        # Prose has a space after its commas, and tabs only to indent.
        dialect = self.table.dialect
        named = self.header_line == 1 and not dialect.padded
        return (
            self.regularity == 1
            and self.rows >= 2
            and (named or (dialect.separator == "\t" and not self.indented))
        )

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
        dialect = find_dialect(lines, separator, whole=len(head) < SAMPLE_BYTES)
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
            else len(head[:start].splitlines(True)) - (head[:start] == BOM_UTF8) + first + 1,
            sum(map(columns.fits, body)) / len(body) if body else 1,
            known_names(columns.header, options),
            len(body),
            len(head) / len(stored) * records[-1][1] / len(records) if records else 0,
            2 * sum(not row[0].strip() for row in body) > len(body),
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

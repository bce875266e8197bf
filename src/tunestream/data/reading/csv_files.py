"""CSV and TSV: the separator and header that a sample shows, and then the standard `csv`.

pyarrow's parser, like pandas' quick one, drops a misplaced quote and joins the rows after an open one.
"""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa

from tunestream.data.reading import faults
from tunestream.data.reading.csv_dialect import Dialect, find_dialect
from tunestream.data.reading.files import File
from tunestream.data.reading.headers import Columns, find_columns, is_blank, known_names
from tunestream.data.reading.limits import ENCODING_SAMPLE_BYTES, ROW_BYTES, ROW_TOO_LONG, SAMPLE_BYTES
from tunestream.data.reading.options import Options
from tunestream.data.reading.records import Kind, Part, Tables, by_line, records_of
from tunestream.data.reading.text import lines_of, reading
from tunestream.data.rows import BadRow
from tunestream.errors import InputError

_SEPARATORS = {"\t": "TSV", ",": "CSV", ";": "CSV, semicolons", "|": "CSV, vertical bars"}
_NO_SEPARATOR = "\x1f"
_SAMPLED_ROWS = 200
_BATCH_ROWS = 4096
"""The first has one fewer. A stream's windows end between batches, and stored positions rest on them."""
_FAULTS = {
    "field limit": f":{{}}: {ROW_TOO_LONG}. Split it, or mend a missing quote there.",
    "unexpected end": " is cut short, or a quote on line {} is never closed. Mend or export it again.",
    "": ":{}: a quote in this row is never closed, or is not doubled, so where its fields end is unclear. "
    'Put such a field in quotes, and write each quote inside it twice: "Say ""hi"" now".',
}
"""By the words of the parser's error."""


@dataclass(frozen=True)
class TableSample:
    dialect: Dialect
    columns: Columns
    skipped: int
    """The lines above the first record."""
    header_line: int | None
    regularity: float
    """The share of rows that fit the columns."""
    known: int
    """How many of the columns have expected names."""
    rows: int
    indented: bool

    def is_evident(self) -> bool:
        """Whether the content alone shows a table, whatever the file is called."""
        if self.columns.needed < 2 or not self.rows:
            return False
        named = self.header_line == 1 and not self.dialect.padded
        if self.known >= 2 or (self.known and named):
            return self.regularity >= 0.8
        # Prose has a space after its commas, and tabs only to indent.
        tabbed = self.dialect.separator == "\t" and not self.indented
        return self.regularity == 1 and self.rows >= 2 and (named or tabbed)


def sample_table(head: str, usual: str, options: Options) -> TableSample:
    """`usual` is the separator that the file's name suggests."""
    stated = re.match(r'(?i)(?:"?sep=([\t -~])"?[,;\t]*(?:\r\n?|\n))?', head)
    assert stated
    whole, above, lines = len(head) < SAMPLE_BYTES, bool(stated[0]), _lines(head[stated.end() :])
    lines = lines if whole else lines[:-1] or lines

    def sample(separator: str) -> TableSample:
        dialect = find_dialect(lines, separator, whole)
        records = list(islice(dialect.records(lines), _SAMPLED_ROWS))
        rows = [cells or lines[first].rstrip("\r\n").split(separator) for first, _, cells in records]
        index, columns = find_columns(rows, options)
        first, stop, _ = (0, 0, None) if index is None else records[index]
        body = [row for row in rows[0 if index is None else index + 1 :] if not is_blank(row)]
        return TableSample(
            dialect,
            columns,
            above + stop,
            None if index is None else above + first + 1,
            sum(map(columns.fits, body)) / len(body) if body else 1,
            known_names(columns.header, options),
            len(body),
            2 * sum(not row[0].strip() for row in body) > len(body),
        )

    def merit(found: TableSample) -> tuple[object, ...]:
        separator = found.dialect.separator
        # One named column, such as "text", outranks the commas that its sentences hold.
        plausible = found.columns.needed > 1 and found.regularity >= 0.5
        has_header, is_tabbed = plausible and found.header_line is not None, plausible and separator == "\t"
        return found.known, has_header, plausible, round(found.regularity, 1), is_tabbed, separator == usual

    if separator := options.sep or stated[1]:
        return sample(separator)
    return max((sample(each) for each in _SEPARATORS if each in head or each == ","), key=merit)


def open_table(file: File, head: str, encoding: str, sample: TableSample) -> Part:
    dialect, separator = sample.dialect, sample.dialect.separator
    words = [_SEPARATORS.get(separator, f'CSV, "{separator}" between fields')]
    if sample.header_line != 1:
        words.append(f"header on line {sample.header_line}" if sample.header_line else "no header")
    if '"' not in head and len(head) >= SAMPLE_BYTES and not file.remote:
        with reading(file, encoding) as stream:  # The first quotes tell how all are meant.
            text = stream.read(ENCODING_SAMPLE_BYTES)
        if (quote := text.find('"')) >= 0:
            lines = _lines(text[quote - SAMPLE_BYTES // 8 : quote + SAMPLE_BYTES])[1:]
            whole = len(text) < min(quote + SAMPLE_BYTES, ENCODING_SAMPLE_BYTES)
            dialect = replace(dialect, quoting=find_dialect(lines, separator, whole).quoting)
    if len(sample.columns.names) == 1 and sample.columns.header:  # Then a comma is part of the text.
        dialect = replace(dialect, separator=_NO_SEPARATOR)
    tables = partial(_tables, file, encoding, dialect, sample.columns, sample.skipped)
    return Part(", ".join(words), file.size, tables, by_line(file.name))


def _lines(text: str) -> list[str]:
    """`str.splitlines` would also split at form feeds and Unicode separators."""
    return io.StringIO(text, newline="").readlines()


def _tables(file: File, encoding: str, dialect: Dialect, columns: Columns, skipped: int) -> Tables:
    line, last = skipped + 1, "\n"

    def lines() -> Iterator[str]:
        nonlocal last
        with closing(lines_of(file, encoding, "")) as found:
            for text in islice(found, skipped, None):
                if text is None:
                    raise csv.Error("field limit")
                yield (last := text)

    reader, size, width = dialect.reader(lines()), _BATCH_ROWS - 1, columns.needed
    last_name = columns.header[-1] if columns.header else None
    while True:
        start, places, reasons = line, [], {}
        rows: list[list[str]] = []
        try:
            for cells in islice(reader, size):
                stop = skipped + reader.line_num + 1
                if (
                    stop > line + 1 and sum(map(len, cells)) > ROW_BYTES
                ):  # Others may raise the parser's limit.
                    raise csv.Error("field limit")
                place, line = line, stop
                if len(cells) != width or cells[-1] == last_name or not cells[0].strip():
                    if not columns.is_record(cells) or cells == ["\x1a"]:
                        continue
                    if isinstance(row := columns.row(cells), BadRow):
                        if len(cells) < width and last[-1] not in "\r\n":
                            raise faults.damaged(file.name, "it ends in the middle of a row")
                        reasons[len(rows)] = row.reason.encode()
                    cells = cells[:width] + [None] * (width - len(cells))
                places.append(place)
                rows.append(cells)
        except csv.Error as error:
            fault = next(words for sign, words in _FAULTS.items() if sign in str(error))
            raise InputError(file.name + fault.format(line)) from None
        if line == start:
            return
        if rows:
            yield _records(columns, places, rows, reasons)
        size = _BATCH_ROWS


def _records(
    columns: Columns, places: list[int], rows: list[list[str]], reasons: dict[int, bytes]
) -> pa.Table:
    fields = [pa.array(cells, pa.large_string()) for cells in zip(*rows, strict=True)]
    kinds = np.full(len(rows), Kind.TYPED)
    kinds[list(reasons)] = Kind.BAD
    records = records_of(places, kinds, list(map(reasons.get, range(len(rows)))))
    typed = pa.StructArray.from_arrays(fields, columns.names[: len(fields)])
    # This gives each field a validity bitmap, which counts in the size of a stream's window.
    return records.append_column("row", typed).filter(np.ones(len(rows), np.bool_))

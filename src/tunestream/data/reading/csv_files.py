"""CSV and TSV: the separator and header that a sample shows, and then the `csv` builder."""

import re
from dataclasses import dataclass, replace
from functools import reduce
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tunestream.data.reading import faults
from tunestream.data.reading.csv_dialect import Dialect, find_dialect, split_lines
from tunestream.data.reading.files import File
from tunestream.data.reading.headers import Columns, find_columns, is_blank, known_names
from tunestream.data.reading.limits import ENCODING_SAMPLE_BYTES, ROW_BYTES, ROW_TOO_LONG, SAMPLE_BYTES
from tunestream.data.reading.loaders import Tables, load_file, tables_of
from tunestream.data.reading.options import Options
from tunestream.data.reading.records import Kind, Part, by_line, records_of
from tunestream.data.reading.text import LONG_LINE, as_utf8_lines, reading
from tunestream.data.rows import BadRow
from tunestream.errors import InputError

_SEPARATORS = {"\t": "TSV", ",": "CSV", ";": "CSV, semicolons", "|": "CSV, vertical bars"}
_NO_SEPARATOR = "\x1f"
_SAMPLED_ROWS = 200
_SPARE_COLUMNS = 3
"""They show which rows have too many fields."""
_BATCH_ROWS = 4096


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
    widest: int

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


def sample_table(head: str, suffix: str, options: Options) -> TableSample:
    stated = re.match(r'(?i)(?:```\w*\r?\n)?(?:"?sep=([\t -~])"?[,;\t]*(?:\r\n?|\n))?', head)
    assert stated
    whole, above, lines = (
        len(head) < SAMPLE_BYTES,
        len(split_lines(stated[0])),
        split_lines(head[stated.end() :]),
    )
    lines = lines if whole else lines[:-1] or lines

    def sample(separator: str) -> TableSample:
        dialect = find_dialect(lines, separator, whole)
        records = list(islice(dialect.records(lines), _SAMPLED_ROWS))
        rows = [cells or dialect.split(lines[first]) for first, _, cells in records]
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
            max(map(len, rows), default=0),
        )

    def merit(found: TableSample) -> tuple[object, ...]:
        separator = found.dialect.separator
        # One named column, such as "text", outranks the commas that its sentences hold.
        plausible = found.columns.needed > 1 and found.regularity >= 0.5
        by_name = separator == ("\t" if suffix in (".tsv", ".tab") else ",")
        has_header = plausible and found.header_line is not None
        regularity = round(found.regularity, 1)
        return found.known, has_header, plausible, regularity, separator == "\t" and plausible, by_name

    if separator := options.separator or stated[1]:
        return sample(separator)
    return max((sample(each) for each in _SEPARATORS if each in head or each == ","), key=merit)


def open_table(file: File, head: str, encoding: str, sample: TableSample) -> Part:
    dialect, separator = sample.dialect, sample.dialect.separator
    words = [_SEPARATORS.get(separator, f'CSV, "{separator}" between fields')]
    if sample.header_line != 1:
        words.append(f"header on line {sample.header_line}" if sample.header_line else "no header")
    if '"' not in head and len(head) == SAMPLE_BYTES and not file.remote:
        with reading(file, encoding) as stream:  # The first quotes tell how all are meant.
            text = stream.read(ENCODING_SAMPLE_BYTES)
        if (quote := text.find('"')) >= 0:
            lines = split_lines(text[quote - SAMPLE_BYTES // 8 : quote + SAMPLE_BYTES])[1:]
            whole = len(text) < min(quote + SAMPLE_BYTES, ENCODING_SAMPLE_BYTES)
            dialect = replace(dialect, quoting=find_dialect(lines, separator, whole).quoting)
    if len(sample.columns.names) == 1 and sample.columns.header:  # Then a comma is part of the text.
        dialect = replace(dialect, separator=_NO_SEPARATOR)
    reader = _TableReader(file, encoding, dialect, sample.columns, sample.skipped, sample.widest)
    return Part(", ".join(words), file.size, reader.tables, by_line(file.name))


@dataclass(frozen=True)
class _TableReader:
    file: File
    encoding: str
    dialect: Dialect
    columns: Columns
    skipped: int
    widest: int

    def tables(self) -> Tables:
        line, last = self.skipped, ""
        names = [str(number) for number in range(max(len(self.columns.names), self.widest) + _SPARE_COLUMNS)]
        # With `usecols` a row may have any width, but the first must have all columns. So a blank one leads.
        blank = self.dialect.separator * (len(names) - 1) + "\n"

        def unescaped(text: str) -> str:
            nonlocal last
            first, last = not last, text[-1]
            return blank * first + self.dialect.unescaped(text)

        lines = as_utf8_lines(self.file, self.encoding, self.skipped, unescaped)
        # The C engine drops a misplaced quote without a word, and gives a missing field as an empty one.
        dataset = load_file(
            "csv",
            lines,
            engine="python",
            converters=dict.fromkeys(names, _as_typed),
            names=names,
            usecols=list(range(len(names))),
            header=None,
            index_col=False,
            na_filter=False,
            skip_blank_lines=False,
            chunksize=_BATCH_ROWS,
            **self.dialect.options,
        )
        schema, ends_short = pa.schema(dict.fromkeys(names, pa.large_string())), False
        try:
            for table in tables_of(dataset, _BATCH_ROWS):
                records, line = self._records(table.cast(schema), line)
                ends_short = len(records) > 0 and records["kind"][-1].as_py() == Kind.BAD
                ends_short = ends_short and not table[self.columns.needed - 1][-1].is_valid
                yield records
        except InputError:
            raise
        except Exception as error:  # pandas passes on those of `csv`, or wraps them in its own.
            raise self._fault(error) from None
        if ends_short and last not in "\r\n":
            raise faults.cut_short(self.file.name, "it ends in the middle of a row")

    def _records(self, table: pa.Table, line: int) -> tuple[pa.Table, int]:
        """And the line after them. Only a row that may be no ordinary one is looked at in Python."""
        columns, empty = self.columns, pa.scalar("", pa.large_string())
        joined = pc.binary_join_element_wise(
            *table.columns, pa.scalar(" ", empty.type), null_handling="replace"
        )
        breaks = [pc.count_substring(joined, end).to_numpy() for end in ("\r", "\n", "\r\n")]
        heights = 1 + breaks[0] + breaks[1] - breaks[2]
        places = line + np.cumsum(heights) - heights
        if (long := np.flatnonzero(pc.binary_length(joined).to_numpy() > ROW_BYTES)).size:
            raise self._too_long(places[long[0]])
        final = table[columns.needed - 1].fill_null(empty)
        suspects = [
            pc.equal(pc.utf8_trim_whitespace(joined), ""),
            table[columns.needed - 1].is_null(),
            table[len(columns.names)].is_valid(),
            pc.is_in(final, pa.array(["\x1a", *columns.header[columns.needed - 1 :][:1]], empty.type)),
            pc.match_substring(joined, LONG_LINE),
        ]
        kinds, reasons = np.full(len(table), Kind.TYPED), [None] * len(table)
        kept = np.ones(len(table), np.bool_)
        suspect = np.flatnonzero(reduce(pc.or_, suspects).to_numpy())
        for index, row in zip(suspect, table.take(suspect).to_pylist(), strict=True):
            cells = [cell for cell in row.values() if cell is not None]
            made = BadRow(ROW_TOO_LONG) if LONG_LINE in "".join(cells) else columns.row(cells)
            kept[index] = columns.is_record(cells) and cells not in (["```"], ["\x1a"])
            overflows = len(cells) == len(row)
            if overflows and not isinstance(made, BadRow):  # Its further fields are unseen.
                made = BadRow(f"it has {len(cells)} fields, but the table has {columns.needed} columns")
            if isinstance(made, BadRow):
                reason = made.reason.replace("it has", "it has at least", overflows)
                kinds[index], reasons[index] = Kind.BAD, reason.encode()  # type: ignore[call-overload]
        rows = table.select(range(columns.needed)).rename_columns(columns.names[: columns.needed])
        records = records_of(places, kinds, reasons).append_column("row", rows.to_struct_array())
        return records.filter(kept), line + int(heights.sum())

    def _fault(self, error: Exception) -> InputError:
        """The parser's error names no line, so this looks for the first record that fails."""
        name = self.file.name
        with reading(as_utf8_lines(self.file, self.encoding, self.skipped), "utf-8") as text:
            start = next((start for start, _, cells in self.dialect.records(text) if cells is None), None)
        if start is None:
            return faults.damaged(name, error)
        line = self.skipped + start + 1
        if "field limit" in str(error):
            return self._too_long(line)
        if "unexpected end" in str(error):
            return InputError(
                f"{name} is cut short, or a quote on line {line} is never closed. Mend or export it again."
            )
        return InputError(
            f"{name}:{line}: a quote in this row is never closed, or is not doubled, so where its fields end "
            'is unclear. Inside a quoted field, write each quote twice: "Say ""hi"" now".'
        )

    def _too_long(self, line: int) -> InputError:
        return InputError(
            f"{self.file.name}:{line}: {ROW_TOO_LONG}. Split it, or mend a missing quote there."
        )


def _as_typed(cell: str | None) -> str | None:
    """With string features in place of this, the Python engine still reads 007 as 7."""
    return cell

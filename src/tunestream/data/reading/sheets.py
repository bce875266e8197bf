"""Spreadsheets, for which `datasets` has no builder. The format can't be streamed, so they are read whole."""

import datetime
import io
import json
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from functools import partial
from typing import Any

from tunestream.data.reading import faults
from tunestream.data.reading.files import File
from tunestream.data.reading.headers import find_columns, is_blank, known_names
from tunestream.data.reading.limits import SHEET_BYTES, SHEET_CELLS
from tunestream.data.reading.options import Options
from tunestream.data.reading.records import Kind, Part, by_line, generated
from tunestream.data.rows import BadRow
from tunestream.errors import InputError, suggest

Sheet = list[list[str]]
_FILLED_CELL = re.compile(rb' r="([A-Z]{1,7})(\d{1,10})"[^<>/]{,200}>\s*<(?!/)')
_SHARED_CELL = re.compile(rb""" t=["']s["'][^<>]{,200}>\s*<(?:\w+:)?v>(\d{1,9})<""")
_CELL_PARTS = re.compile(r"(?i)(^xl/worksheets/.*|sharedstrings)\.xml$")
SPREADSHEET = "spreadsheet"


def check_size(members: Mapping[str, File], name: str) -> None:
    """Before an xlsx is opened. calamine takes room for every empty cell, and for a shared string in each
    cell that uses it, and aborts the process if there is none."""
    too_large = InputError(f"{name} unpacks to over the limit of {SHEET_BYTES >> 30} GB. Save it as CSV.")
    size = sum(file.size or 0 for path, file in members.items() if path.endswith(".xml"))
    if size > SHEET_BYTES:
        raise too_large
    parts = {path: b"".join(file.chunks()) for path, file in members.items() if _CELL_PARTS.search(path)}
    strings = b"".join(parts.pop(path) for path in [*parts] if path.lower().endswith("sharedstrings.xml"))
    lengths = dict(enumerate(map(len, re.split(rb"<(?:\w+:)?si[\s/>]", strings)), -1))
    for sheet in parts.values():
        size += sum(lengths.get(int(cell[1]), 0) for cell in _SHARED_CELL.finditer(sheet))
        if size > SHEET_BYTES:
            raise too_large
        column, row = b"", 0
        for cell in _FILLED_CELL.finditer(sheet):
            column, row = max(column, cell[1].rjust(7, b"@")), max(row, int(cell[2]))
        width = sum((letter - ord("@")) * 26**place for place, letter in enumerate(reversed(column)))
        if width * row > SHEET_CELLS:
            raise InputError(
                f"{name} has a sheet that reaches to column {column.decode().lstrip('@')} and row {row:,}, "
                f"which is over the limit of {SHEET_CELLS:,} cells. Delete stray cells, or save it as CSV."
            )


def open_workbook(file: File, options: Options) -> Part:
    data = b"".join(file.chunks())
    sheets = _read_sheets(data, file.name, options.sheet)
    if not sheets:
        raise faults.empty(file.name)
    title = _choose(sheets, file.name, options)
    rows = sheets[title]
    index, columns = find_columns(rows[:200], options)

    def records() -> Iterator[tuple[int, Kind, bytes]]:
        for number in range(0 if index is None else index + 1, len(rows)):
            if columns.is_record(rows[number]):
                if isinstance(row := columns.row(rows[number]), BadRow):
                    yield number + 1, Kind.BAD, row.reason.encode()
                else:
                    yield number + 1, Kind.JSON, json.dumps(row, ensure_ascii=False).encode()

    size = sum(len(cell) + 16 for row in rows for cell in row)
    return Part(f'{SPREADSHEET}, sheet "{title}"', size, partial(generated, records), by_line(file.name))


def _read_sheets(data: bytes, name: str, wanted: str | None) -> dict[str, Sheet]:
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    with faults.decoding(name), CalamineWorkbook.from_filelike(io.BytesIO(data)) as book:
        if wanted is not None and wanted not in book.sheet_names:
            raise InputError(f'{name} has no sheet "{wanted}". {suggest(wanted, book.sheet_names)}')
        visible = [each.name for each in book.sheets_metadata if each.visible == SheetVisibleEnum.Visible]
        sheets = {title: _cells(book.get_sheet_by_name(title)) for title in ([wanted] if wanted else visible)}
    return {title: rows for title, rows in sheets.items() if not all(map(is_blank, rows))}


def _cells(sheet: Any) -> Sheet:
    """With the empty rows above the table, which count in row numbers, but no empty columns to its left."""
    above = sheet.start[0] if sheet.start else 0
    return [[]] * above + [list(map(_as_typed, row)) for row in sheet.to_python()]


def _as_typed(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        # A spreadsheet has no integers, and keeps 15 digits of other numbers.
        digits = str(int(value)) if value.is_integer() and abs(value) <= 2**53 else f"{value:.15g}"
        return f"{Decimal(digits):f}" if 1e-10 < abs(value) < 1e21 else digits
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)


def _choose(sheets: dict[str, Sheet], name: str, options: Options) -> str:
    known = {
        title: min(max(known_names(row, options) for row in rows[:50]), 2) for title, rows in sheets.items()
    }
    split = options.split or "train"
    title = max(sheets, key=lambda title: (title.lower() == split, known[title], len(sheets[title])))
    rivals = [other for other in sheets if other != title and known[other] >= known[title]]
    if rivals and title.lower() != split:
        choices = '" or "'.join([title, *rivals])
        raise InputError(
            f'{name}: the rows may be in the sheet "{choices}". Name it, as in load: {{sheet: "{title}"}}. '
            "To train on several, give the file once for each."
        )
    return title

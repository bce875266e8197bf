"""Spreadsheets, for which `datasets` has no builder. The format can't be streamed, so they are read whole."""

import datetime
import io
import logging
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from tunestream.data.reading import faults
from tunestream.data.reading.files import File
from tunestream.data.reading.headers import find_columns, is_blank, known_names
from tunestream.data.reading.limits import SHEET_BYTES, SHEET_CELLS
from tunestream.data.reading.options import Options
from tunestream.data.reading.pieces import Part, digest_of, in_memory
from tunestream.data.reading.records import pieces_of
from tunestream.errors import InputError, suggest

log = logging.getLogger("tunestream")

Sheet = list[list[str]]
_FILLED_CELL = re.compile(rb' r="([A-Z]{1,7})(\d{1,10})"[^<>/]{,200}>\s*<(?!/)')


def check_size(members: Mapping[str, File], name: str) -> None:
    """Before an xlsx is opened: calamine takes room for every empty cell too, and aborts if there is none."""
    if sum(file.size or 0 for path, file in members.items() if path.endswith(".xml")) > SHEET_BYTES:
        raise InputError(f"{name} unpacks to over the limit of {SHEET_BYTES >> 30} GB. Save it as CSV.")
    for path, file in members.items():
        if path.startswith("xl/worksheets/"):
            column, row = _furthest_cell(file)
            width = sum((letter - ord("@")) * 26**place for place, letter in enumerate(reversed(column)))
            if width * row > SHEET_CELLS:
                raise InputError(
                    f"{name} has a sheet that reaches to column {column.decode()} and row {row:,}, which is "
                    f"over the limit of {SHEET_CELLS:,} cells. Delete stray cells, or save it as CSV."
                )


def _furthest_cell(sheet: File) -> tuple[bytes, int]:
    columns, row, tail = {b""}, 0, b""
    for chunk in sheet.chunks():
        for letters, digits in _FILLED_CELL.findall(text := tail + chunk):
            columns.add(letters)
            row = max(row, int(digits))
        tail = text[-256:]
    return max(columns, key=lambda letters: (len(letters), letters)), row


def open_workbook(file: File, options: Options) -> Part:
    data = b"".join(file.chunks())
    sheets = _read_sheets(data, file.name, options.sheet)
    if not sheets:
        raise faults.empty(file.name)
    title = _choose(sheets, file.name, options)
    rows = sheets[title]
    index, columns = find_columns(rows[:200], options)
    records = (
        (f"{file.name}:{number + 1}", columns.row(rows[number]))
        for number in range(0 if index is None else index + 1, len(rows))
        if columns.is_record(rows[number])
    )
    pieces = pieces_of(records, digest_of(repr((title, index, columns)), data))
    return in_memory(f'spreadsheet, sheet "{title}"', list(pieces))


def _read_sheets(data: bytes, name: str, wanted: str | None) -> dict[str, Sheet]:
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    try:
        with CalamineWorkbook.from_filelike(io.BytesIO(data)) as book:
            if wanted is not None and wanted not in book.sheet_names:
                raise InputError(f'{name} has no sheet "{wanted}". {suggest(wanted, book.sheet_names)}')
            visible = [each.name for each in book.sheets_metadata if each.visible == SheetVisibleEnum.Visible]
            sheets = {
                title: _cells(book.get_sheet_by_name(title)) for title in ([wanted] if wanted else visible)
            }
    except (InputError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # A panic in its Rust code is no Exception.
        if "password" in str(error).lower():
            raise InputError(f"{name} is protected by a password. Save a copy without one.") from None
        raise faults.damaged(name, f"it can't be opened as a spreadsheet ({error})") from None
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
    if others := [other for other in sheets if other != title and known[other] >= known[title]]:
        log.warning(
            '%s: reading the sheet "%s", and not "%s". To choose, use load: {sheet: NAME}',
            name,
            title,
            '" or "'.join(others),
        )
    return title

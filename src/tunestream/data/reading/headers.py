"""Which row of a table names its columns, and the other rows under those names."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tunestream.data.reading.options import Options
from tunestream.data.rows import BadRow, Row

Cells = Sequence[str]
_ROWS_ABOVE_HEADER = 30
_LETTER = re.compile(r"[^\W\d]")
_NUMBER = re.compile(r"\s*[-+]?[\d.,]+\s*")
_DATE = re.compile(r"^(19|20)\d\d\b(?![.,]\d+$)|^\d\d?[./]\d\d?[./]\d+$")


@dataclass(frozen=True)
class Columns:
    names: tuple[str, ...]
    needed: int
    """The fields that a row must have. Nameless columns at the end may be left off."""
    header: tuple[str, ...] = ()
    keeps_blank: bool = False

    def row(self, cells: Cells) -> Row:
        if len(cells) != len(self.names) and not self.fits(cells):
            fields = f"{len(cells)} field{'s' * (len(cells) != 1)}"
            hint = " (is a separator in the text not quoted?)" if len(cells) > self.needed else ""
            return BadRow(f"it has {fields}, and the table has {self.needed} columns{hint}")
        return dict(zip(self.names[: self.needed], cells, strict=False))

    def fits(self, cells: Cells) -> bool:
        return len(cells) >= self.needed and is_blank(cells[len(self.names) :])

    def is_record(self, cells: Cells) -> bool:
        """Not a blank row, nor the header again, as where files were joined."""
        if self.keeps_blank and is_blank(cells):
            return len(cells) >= self.needed
        if self.header and cells and cells[-1] == self.header[-1] and len(cells) > 1:
            return (cells[0].lstrip("\ufeff"), *cells[1:]) != self.header and not is_blank(cells)
        return not is_blank(cells)


def is_blank(cells: Cells) -> bool:
    return not any(map(str.strip, cells))


def usual_width(rows: Sequence[Cells]) -> int:
    widths = Counter(len(row) for row in rows if not is_blank(row))
    return max(widths, key=lambda width: (widths[width], width), default=0)


def find_columns(rows: Sequence[Cells], options: Options) -> tuple[int | None, Columns]:
    """The header's index among a table's first rows, or None if it has none, and the columns."""
    index = _find_header(rows, options)
    header = tuple(rows[index]) if index is not None else ()
    body = [row for row in rows[0 if index is None else index + 1 :] if not is_blank(row)]
    names = list(options.names or [cell.strip() for cell in header] or [""] * usual_width(body))
    if header and body and all(len(row) == len(names) + 1 and row[0].isdigit() and row[-1] for row in body):
        names.insert(0, "")  # R gives its row numbers no place in the header.
    ends = (number for row in (names, *body) for number, cell in enumerate(row, 1) if cell.strip())
    needed = min(max(ends, default=1), len(names))
    return index, Columns(_distinct(names), needed, header, options.keeps_blank)


def _distinct(names: Sequence[str]) -> tuple[str, ...]:
    distinct: dict[str, None] = {}
    for number, name in enumerate(names, 1):
        name = name or f"column{number}"
        while name in distinct:
            name = f"{name}_{number}"
        distinct[name] = None
    return tuple(distinct)


def _find_header(rows: Sequence[Cells], options: Options) -> int | None:
    if options.header is not None:
        return None if options.header is False or options.header >= len(rows) else options.header
    top = [(index, row) for index, row in enumerate(rows) if not is_blank(row)][:_ROWS_ABOVE_HEADER]
    for index, row in top:
        if known_names(row, options) >= 2:
            return index
    if options.wanted and all(re.fullmatch(r"column\d+", name) for name in options.wanted):
        return next((index for index, row in top[:1] if known_names(row, options)), None)
    if top and len(top[0][1]) == 1 and known_names(top[0][1], options) and _one_column(top[1:]):
        return top[0][0]
    if len(top) > 1 and _heads_an_index(top[0][1], [row for _, row in top[1:]]):
        return top[0][0]
    width = usual_width(rows)
    filled = usual_width([_filled(row) for row in rows])
    for index, row in top:
        if len(row) >= width - 1 and len(_filled(row)) >= min(filled, max(2, filled - 1)):
            if _names_columns(row, rows[index + 1 :], options):
                return index
            if not any(known_names(later, options) and _are_names(later) for at, later in top if at > index):
                return None
            if index + 1 < len(rows) and not any(is_blank(later) for later in rows[index : index + 6]):
                return None
    return None


def _heads_an_index(row: Cells, body: Sequence[Cells]) -> bool:
    """pandas leaves the cell above its row numbers empty."""
    numbered = all(len(later) == len(row) and later[0].isdigit() for later in body)
    return numbered and not row[0].strip() and _are_names(row)


def _one_column(rows: Sequence[tuple[int, Cells]]) -> bool:
    """Whether every separator is followed by a space, as a comma in a sentence is."""
    return all(cell.startswith(" ") for _, row in rows for cell in row[1:])


def known_names(row: Cells, options: Options) -> int:
    return len({cell.strip().lower() for cell in row if len(cell) < 200 and options.knows(cell)})


def _filled(row: Cells) -> list[str]:
    return [cell.strip() for cell in row if cell.strip()]


def _are_names(row: Cells) -> bool:
    """Short and no sentences. After the first, a year or a date may name a column too."""
    return all(
        len(cell) <= 40
        and len(cell.split()) <= 4
        and (_LETTER.search(cell) or (number and _DATE.search(cell)))
        and cell[-1] not in "?!。"
        and not (cell.endswith(".") and len(cell) > 5)
        for number, cell in enumerate(_filled(row))
    )


def _names_columns(row: Cells, body: Sequence[Cells], options: Options) -> bool:
    body = [later for later in body if later != row and not is_blank(later)]
    # A word above nothing but numbers is their name, whatever the other cells look like.
    for name, *cells in zip(row, *body, strict=False) if len(body) > 1 else ():
        if _LETTER.search(name) and all(map(_NUMBER.fullmatch, cells)):
            if _are_names([cell for cell in row if _LETTER.search(cell)]):
                return True
            break
    # A value that comes again in its column, such as a label, is data.
    if any(a.strip() and a == b for later in body for a, b in zip(row, later, strict=False)):
        return False
    numbered = _filled(row) == [str(number) for number in range(len(_filled(row)))]  # By pandas.
    return bool(known_names(row, options)) or _are_names(row) or (numbered and len(row) > 1)

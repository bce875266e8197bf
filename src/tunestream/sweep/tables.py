"""Tables in a command's output, whose rows are read by their header."""

import re
from collections.abc import Sequence

_BORDERS = re.compile(r" *[|│┃,;\t] *| {2,}")
_BAR = re.compile(r": +\d+%.*")
_NUMBER = re.compile(r"[-+]?\.?\d|(?:nan|-?inf)$", re.IGNORECASE)


class Tables:
    """Reads the tables whose header has one of the `wanted` words."""

    def __init__(self, wanted: Sequence[str]) -> None:
        self._wanted = wanted
        self._headers: dict[int, list[str]] = {}
        """By number of columns."""
        self._latest = ""

    def as_pairs(self, line: str) -> str:
        """A row as `name: value` for each column. Any other line stays as it is."""
        text = _BAR.sub("", line).rstrip()
        has_wanted = any(word in text for word in self._wanted)
        cells, words = _BORDERS.split(text.strip(" |│┃")), text.split()
        if not any(map(_NUMBER.match, cells + words)):
            names = cells if len(cells) > 1 else words
            if len(names) > 1 and has_wanted:
                self._headers[len(names)], self._latest = names, text
            elif len(cells) > 1 and re.search(r"\w", text):  # The header of another table.
                self._headers[len(cells)] = []
            return line
        if has_wanted:
            return line
        row = self._row(cells, 0.5) or self._row(words, 1) or self._row_with_a_gap(text)
        labels = [cell for _, cell in row if not _NUMBER.match(cell)]
        return ", ".join([*labels, *(f"{name}: {cell}" for name, cell in row if _NUMBER.match(cell))]) or line

    def _row(self, cells: list[str], numbers: float) -> list[tuple[str, str]]:
        """Each cell with its column's name, if at least the share `numbers` of the cells are numbers."""
        is_row = sum(bool(_NUMBER.match(cell)) for cell in cells) >= numbers * len(cells)
        return list(zip(self._headers.get(len(cells), ()), cells, strict=False)) if is_row else []

    def _row_with_a_gap(self, text: str) -> list[tuple[str, str]]:
        """A row with an empty cell, or with a mark beside it. Each number belongs to the name above it."""
        names, cells = list(re.finditer(r"\S+", self._latest)), list(re.finditer(r"[^\s*+]\S*", text))
        if len(cells) in self._headers and not self._headers[len(cells)]:
            return []
        if "  " not in self._latest or not all(_NUMBER.match(cell[0]) for cell in cells):
            return []
        row = [(n[0], c[0]) for n in names for c in cells if n.start() < c.end() and c.start() < n.end()]
        return row if len(dict(row)) == len(cells) == len(row) >= max(2, len(names) - 1) else []

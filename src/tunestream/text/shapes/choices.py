"""Multiple choice: the options as lettered lines, and the answer as its option's letter."""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from string import ascii_uppercase as LETTERS
from typing import Any

from tunestream.data import columns as usual
from tunestream.data.columns import ColumnNames
from tunestream.text.shapes.cells import as_text, is_blank, structure
from tunestream.text.shapes.fields import Column, Record
from tunestream.text.shapes.items import Unusable

_INDEX = re.compile(r"\s*([0-9]{1,2})(\.0)?\s*")


class Choices:
    """A field, from one column of options or from a column for each."""

    def __init__(self, paths: list[str]) -> None:
        self.paths = paths

    @classmethod
    def among(cls, columns: ColumnNames) -> "Choices | None":
        for prefix in usual.CHOICE_PREFIXES:
            for marks in (LETTERS, "0123456789", "123456789") if prefix else (LETTERS,):
                names = takewhile(bool, (columns.find([prefix + mark]) or "" for mark in marks))
                if len(found := list(names)) > 1:
                    return cls(found)
        return cls([name]) if (name := columns.find(usual.CHOICES)) else None

    def options(self, row: Record) -> dict[str, str]:
        """By their marks. Empty where the cell is not a list of options."""
        cells = [row.get(path) for path in self.paths]
        cell = cells if len(cells) > 1 else structure(cells[0], of_texts=True)
        if isinstance(cell, Mapping) and "text" in cell:
            cell = dict(zip(cell.get("label") or LETTERS, cell["text"] or (), strict=False))
        elif isinstance(cell, list | tuple):
            cell = dict(_marked(letter, option) for letter, option in zip(LETTERS, cell, strict=False))
        if not isinstance(cell, Mapping) or len(cell) < 2 or any(len(str(mark)) > 2 for mark in cell):
            return {}
        return {str(mark): as_text(option) for mark, option in cell.items()}

    def __call__(self, row: Record) -> str:
        lines = [
            text if re.match(rf"\(?{re.escape(mark)}(\s?\)|[.:]\s)", text) else f"{mark}. {text}"
            for mark, text in self.options(row).items()
            if not is_blank(text)
        ]
        return "\n".join(lines) or (as_text(row.get(self.paths[0]) or None))

    def first_index(self, answer: str, records: Sequence[Record]) -> int | None:
        """The number by which these rows name their first option, or None if they don't give numbers."""
        rows = [(as_text(row.get(answer)).strip(), self.options(row)) for row in records]
        rows = [(text, options) for text, options in rows if options and text not in ("", "-1")]
        numbers = [(int(m[1]), len(options)) for text, options in rows if (m := _INDEX.fullmatch(text))]
        are_options = all(text in options or text in options.values() for text, options in rows)
        if are_options or len(numbers) < len(rows):
            return None
        if any(number == 0 for number, _ in numbers):
            return 0
        return int(any(number == count for number, count in numbers) or self.paths[0].endswith("1"))

    def __str__(self) -> str:
        return "the choices " + ", ".join(f'"{path}"' for path in self.paths)


def _marked(letter: str, option: Any) -> tuple[str, Any]:
    if isinstance(option, Mapping) and (key := ColumnNames(option).find(("text", "value"))):
        return as_text(option.get("label") or option.get("key") or letter), option[key]
    return letter, option


class ChosenIndex(Column):
    """A column that gives the right option's number."""

    def __init__(self, name: str, choices: Choices, first: int) -> None:
        super().__init__(name)
        self._choices, self._first = choices, first

    def __call__(self, row: Record) -> str:
        marks, text = list(self._choices.options(row)), as_text(row.get(self.name))
        match = _INDEX.fullmatch(text)
        if not match or not 0 <= (index := int(match[1]) - self._first) < len(marks):
            raise Unusable(f'the answer "{text[:40]}" is none of its choices, counted from {self._first}')
        return marks[index]

"""A source's templates, such as "Q: {question}". Data is put in once and never read as a template."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from tunestream.data.columns import ColumnNames
from tunestream.text.shapes.cells import as_text, is_blank, structure
from tunestream.text.shapes.items import Unusable

# Braces around quotes are left alone, so a template can hold JSON.
_SYNTAX = re.compile(r"\{\{|\}\}|\{([^{}\"\n]+)\}")
_STEP = re.compile(r"\[\s*'?([^\]']*)'?\s*\]|([^.\[\]]+)")

Record = Mapping[str, Any]


class Field(Protocol):
    """Takes one value out of a row. `str()` names it in messages."""

    paths: list[str]

    def __call__(self, row: Record, /) -> Any: ...


@dataclass
class Column:
    name: str

    def __post_init__(self) -> None:
        self.paths = [self.name]

    def __call__(self, row: Record) -> Any:
        return row.get(self.name)

    def __str__(self) -> str:
        return f'"{self.name}"'


class Template:
    def __init__(self, text: str, columns: ColumnNames, *, lenient: bool = False) -> None:
        """With `lenient`, it is plain text but for the names of columns in braces."""
        self._text, self._lenient, is_name = text, lenient, not lenient and text in columns.names
        paths = filter(None, [text] if is_name else _SYNTAX.findall(text))
        self.paths: list[str] = [path for path in paths if not lenient or column_of(path, columns)]
        self._is_bare = len(self.paths) == 1 and (is_name or text == f"{{{self.paths[0]}}}")

    def __call__(self, row: Record) -> Any:
        if self._is_bare:
            return reach(row, self.paths[0])  # As it is, for it may be a list of messages.
        values = {path: as_text(reach(row, path)) for path in self.paths}
        if values and all(map(is_blank, values.values())):
            return ""
        return _SYNTAX.sub(lambda m: values.get(m[1], m[0] if self._lenient else m[0][0]), self._text)

    def __str__(self) -> str:
        return '"' + self._text.replace("\n", "\\n") + '"'


def records_in(rows: Iterable[Any]) -> list[Record]:
    """Without the bad and the filtered rows."""
    return [row for row in rows if isinstance(row, Mapping)]


def columns_of(rows: Iterable[Record]) -> ColumnNames:
    return ColumnNames(dict.fromkeys(name for row in rows for name in row))


def column_of(path: str, columns: ColumnNames) -> str | None:
    """The column that a path starts in."""
    return columns.find([path, *_steps(path)[:1]])


def reach(row: Record, path: str) -> Any:
    """The value at "name", "extra.answer" or "turns[0]"."""
    if path in row:
        return row[path]
    steps = _steps(path) or [path]
    if steps[0] not in row and (name := ColumnNames(row).find([path])) is not None:
        return row[name]
    value: Any = row
    for step in steps:
        value = structure(value)
        if isinstance(value, Mapping) and (key := step if step in value else ColumnNames(value).find([step])):
            value = value[key]
        elif isinstance(value, list | tuple) and _is_index(step, len(value)):
            value = value[int(step)]
        else:
            raise Unusable(f"it has no {{{path}}}")
    return value


def peek(row: Record, path: str, default: Any = None) -> Any:
    """As `reach`, but the row need not have the path."""
    try:
        return reach(row, path)
    except Unusable:
        return default


def _steps(path: str) -> list[str]:
    return [index or key for index, key in _STEP.findall(path)]


def _is_index(step: str, length: int) -> bool:
    return re.fullmatch(r"-?[0-9]{1,9}", step) is not None and -length <= int(step) < length

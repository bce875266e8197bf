"""What reading gives the rest of the data layer: rows, and the places where they are stored."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class BadRow:
    """A record that gives no example, and why."""

    reason: str


class Passage(str):
    """Running text that continues in the next row, so no end-of-text token follows it."""

    __slots__ = ()


# None is a row that the source's `filter` dropped. It keeps its place, so that row numbers stay right.
Row = Mapping[str, Any] | BadRow | None

FILE_STRIDE = 1 << 44
"""A place is a file's number times this, plus a line, row or byte in it. So places sort in file order."""

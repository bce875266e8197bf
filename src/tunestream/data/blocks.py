"""What reading gives the rest of the data layer: a source as a sequence of small blocks of rows."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True, slots=True)
class BadRow:
    """A record that gives no example, and why."""

    reason: str


# None is a record that the source's `filter` dropped. It keeps its place, so that row numbers stay right.
Row = Mapping[str, Any] | BadRow | None


class Block(Protocol):
    """A run of whole records. Its bytes are loaded, but not parsed until `rows` is called."""

    @property
    def digest(self) -> str | None:
        """A hash of its bytes and of all that decides which rows they give, or None if unknowable."""

    @property
    def size(self) -> int:
        """How much of `Reader.size` it covers."""

    def rows(self) -> list[Row]:
        """Its records in order, filtered and transformed. There may be none."""

    def locate(self, index: int) -> str:
        """Where `rows()[index]` is stored, as "file:line". It may be slow, so it is for messages."""


class Reader(Protocol):
    """An opened source. It is safe to use from several threads, and its blocks are the same every time."""

    @property
    def format(self) -> str:
        """In words, such as "CSV, semicolons, Windows-1252"."""

    @property
    def size(self) -> int | None:
        """The sum of its blocks' sizes, or an estimate of it, where that is known without a pass."""

    @property
    def block_count(self) -> int | None:
        """None where the source can't seek: then only `blocks` works."""

    def block(self, index: int) -> Block: ...

    def blocks(self, start: int = 0) -> Iterator[Block]:
        """In order, from block `start`. Close the iterator when done with it."""

    def fingerprint(self) -> str | None:
        """A cheap identifier of the data, equal for a moved or copied file; None if unknowable."""

    def close(self) -> None: ...

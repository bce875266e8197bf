"""Rows that are already Python objects, gathered into pieces."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tunestream.data.blocks import Row
from tunestream.data.reading.limits import BLOCK_BYTES, BLOCK_ROWS, NESTING
from tunestream.data.reading.pieces import Piece, Pieces, digest_of

Record = tuple[str, Row]
"""A row, after the place where it is stored."""


def pieces_of(records: Iterable[Record], identity: str | None) -> Pieces:
    """`identity` is a digest of all the records."""
    batch: list[Record] = []
    size = number = 0
    for record in records:
        batch.append(record)
        size += 16 + text_size(record[1])
        if size >= BLOCK_BYTES or len(batch) == BLOCK_ROWS:
            yield piece_of(batch, size, digest_of(identity, str(number)))
            batch, size, number = [], 0, number + 1
    if batch:
        yield piece_of(batch, size, digest_of(identity, str(number)))


def piece_of(records: Sequence[Record], size: int, digest: str | None) -> Piece:
    return Piece(digest, size, lambda: [copied(row) for _, row in records], lambda index: records[index][0])


def copied(value: Any, depth: int = NESTING) -> Any:
    """A transform may change its row in place, and a generator may reuse one."""
    if type(value) is dict and depth:
        return {key: item if type(item) is str else copied(item, depth - 1) for key, item in value.items()}
    return [copied(item, depth - 1) for item in value] if type(value) is list and depth else value


def text_size(value: Any, depth: int = 8) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    if depth and isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return sum(text_size(item, depth - 1) for item in items)
    return 4

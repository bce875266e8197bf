"""A source's `filter` and `transform`."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

from tunestream.config.functions import load_function
from tunestream.config.source import Source, redact
from tunestream.data.blocks import BadRow, Row
from tunestream.data.reading.identity import identify
from tunestream.data.reading.pieces import Indexed, Part, Piece, Pieces, digest_of
from tunestream.errors import InputError


class Steps:
    def __init__(self, source: Source, version: str) -> None:
        self.filter = None if source.filter is None else load_function(source.filter)
        self.transform = None if source.transform is None else load_function(source.transform)
        self.code = identify((self.filter, self.transform)) if self.filter or self.transform else ""
        self._identity = digest_of(version, self.code)

    def apply(self, part: Part) -> Part:
        if isinstance(part, Indexed):
            return replace(part, piece=lambda index: self._wrap(part.piece(index)))

        def replay() -> Pieces:
            with closing(part.pieces()) as pieces:
                yield from map(self._wrap, pieces)

        return replace(part, replay=replay)

    def _wrap(self, piece: Piece) -> Piece:
        def rows() -> list[Row]:
            if self.filter is None and self.transform is None:
                return piece.rows()
            return [self._row(row, piece, index) for index, row in enumerate(piece.rows())]

        return Piece(digest_of(self._identity, piece.digest), piece.size, rows, piece.locate)

    def _row(self, row: Row, piece: Piece, index: int) -> Row:
        if row is None or isinstance(row, BadRow):
            return row
        if self.filter is not None and not _call("filter", self.filter, row, piece, index):
            return None
        if self.transform is None:
            return row
        result = _call("transform", self.transform, row, piece, index)
        if not isinstance(result, Mapping):
            raise InputError(
                f'{piece.locate(index)}: the transform "{name_of(self.transform)}" returned {result!r:.60}. '
                "It must return the row as a dict. To drop rows, use a filter."
            )
        return result


def name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _call(role: str, function: Callable[..., Any], row: Row, piece: Piece, index: int) -> Any:
    try:
        result = function(row)
        return bool(result) if role == "filter" else result
    except Exception as error:
        raise InputError(
            f'{piece.locate(index)}: the {role} "{name_of(function)}" raised '
            f"{type(error).__name__}: {redact(str(error))}\nMend the function, or that row."
        ) from error

"""Pieces, which are blocks, and parts, which are runs of them: one file, or several joined."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice

import xxhash

from tunestream.data.blocks import Row
from tunestream.data.reading.limits import HELD_BYTES


@dataclass(frozen=True, slots=True)
class Piece:
    digest: str | None
    size: int
    rows: Callable[[], list[Row]]
    locate: Callable[[int], str]


Pieces = Generator[Piece, None, None]


def digest_of(*items: str | bytes | None) -> str | None:
    """A hash of the items, or None if one of them is unknown."""
    state = xxhash.xxh3_128()
    for item in items:
        if item is None:
            return None
        data = item.encode(errors="surrogatepass") if isinstance(item, str) else item
        state.update(b"%d:" % len(data))
        state.update(data)
    return state.hexdigest()


NOTHING = Piece(digest_of(), 0, list, str)


def join(pieces: Sequence[Piece]) -> Piece:
    if len(pieces) <= 1:
        return pieces[0] if pieces else NOTHING

    def locate(index: int) -> str:
        for piece in pieces:
            if index < (count := len(piece.rows())):
                return piece.locate(index)
            index -= count
        raise IndexError(index)

    return Piece(
        digest_of(*(piece.digest for piece in pieces)),
        sum(piece.size for piece in pieces),
        lambda: [row for piece in pieces for row in piece.rows()],
        locate,
    )


@dataclass(frozen=True)
class Indexed:
    """A part whose pieces can be had in any order."""

    format: str
    size: int
    count: int
    piece: Callable[[int], Piece]
    held: bool = False
    """Whether opening it took a pass, whose result is in memory."""
    dear: bool = False
    """Whether a piece taken out of order costs a download many times its size."""

    def pieces(self, start: int = 0) -> Pieces:
        return (self.piece(index) for index in range(start, self.count))


@dataclass(frozen=True)
class Sequential:
    """A part that can only be read from its start."""

    format: str
    size: int | None
    replay: Callable[[], Pieces]

    def pieces(self, start: int = 0) -> Pieces:
        with closing(self.replay()) as pieces:
            yield from islice(pieces, start, None)


Part = Indexed | Sequential


def each_piece(part: Part, change: Callable[[Piece], Piece]) -> Part:
    if isinstance(part, Indexed):
        return replace(part, piece=lambda index: change(part.piece(index)))

    def replay() -> Pieces:
        with closing(part.pieces()) as pieces:
            yield from map(change, pieces)

    return replace(part, replay=replay)


def in_memory(format: str, pieces: Sequence[Piece]) -> Indexed:
    return Indexed(format, sum(piece.size for piece in pieces), len(pieces), pieces.__getitem__, held=True)


def hold(part: Part, limit: int = HELD_BYTES) -> Part:
    """`part` with random access, if it has that or fits in `limit` bytes."""
    if isinstance(part, Indexed) or (part.size or 0) > limit:
        return part
    held, size = [], 0
    with closing(part.pieces()) as pieces:
        for piece in pieces:
            held.append(piece)
            if (size := size + piece.size) > limit:
                return part
    return in_memory(part.format, held)

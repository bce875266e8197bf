"""The elements of a JSON array, or values that follow each other, streamed. `datasets` reads them whole."""

import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tunestream.data.blocks import Row
from tunestream.data.reading import faults
from tunestream.data.reading.encodings import decode
from tunestream.data.reading.files import File
from tunestream.data.reading.json_rows import parse_row
from tunestream.data.reading.json_structure import Scanner
from tunestream.data.reading.limits import BLOCK_BYTES, BLOCK_ROWS, ROW_BYTES, ROW_TOO_LONG
from tunestream.data.reading.pieces import Piece, Pieces, digest_of
from tunestream.errors import InputError

_GAP = re.compile(rb"(?:[\s,]|\xef\xbb\xbf|(?://|```)[^\n]*+)*+")


@dataclass(frozen=True)
class Elements:
    file: File
    encoding: str
    start: int
    """The offset of the first element: just past the array's bracket, if there is an array."""
    depth: int
    """How many brackets are open there."""

    def pieces(self) -> Pieces:
        scanner, pending = Scanner(), _Pending(self)
        scanner.depth, inside = self.depth, True
        with closing(self.file.chunks()) as chunks:
            for chunk in pending.from_start(chunks):
                offsets, marks, depths = scanner.scan(chunk)
                if self.depth == 1:  # Also where arrays follow each other, as in files that were joined.
                    ends = (depths == 0) | ((depths == 1) & ((marks == ord(",")) | (marks == ord("["))))
                    if ((depths == 1) & (marks == ord("{"))).any():
                        raise faults.damaged(self.file.name, "an object follows the end of its array")
                elif self.depth:
                    ends = (depths == self.depth) & (marks == ord(","))
                else:
                    ends = (depths == 0) & (marks != ord(","))
                if not inside:  # Only to see that the wrapping object closes.
                    continue
                if self.depth > 1 and len(closed := np.flatnonzero(depths < self.depth)):
                    last, inside = closed[0], False
                    pending.add(chunk[: offsets[last] + 1], [*offsets[:last][ends[:last]], offsets[last]])
                else:
                    pending.add(chunk, offsets[ends].tolist())
                yield from pending.take()
        if scanner.depth > 0 or scanner.in_string:
            raise faults.cut_short(self.file.name, "its JSON never closes, or a quote or bracket is missing")
        if scanner.depth < 0 or pending.has_leftovers():
            raise faults.damaged(self.file.name, "more follows the end of its JSON")
        yield from pending.take(all_of_it=True)


class _Pending:
    """Bytes that are read and not yet in a piece, and where the elements among them end."""

    def __init__(self, elements: Elements) -> None:
        self.elements = elements
        self.data, self.line = bytearray(), 1
        self.ends: list[int] = []

    def from_start(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        before = self.elements.start
        for chunk in chunks:
            self.line += chunk.count(b"\n", 0, before)
            yield chunk[before:]
            before = max(before - len(chunk), 0)

    def add(self, chunk: bytes, last_bytes: list[int]) -> None:
        self.ends += [len(self.data) + int(offset) + 1 for offset in last_bytes]
        self.data += chunk
        if len(self.data) - (start := self.ends[-1] if self.ends else 0) > ROW_BYTES:
            line = self.line + self.data.count(b"\n", 0, _skip(_GAP, self.data, start))
            raise InputError(
                f"{self.elements.file.name}:{line}: {ROW_TOO_LONG}. Split it, or mend a missing quote there."
            )

    def has_leftovers(self) -> bool:
        rest = bytes(self.data[self.ends[-1] if self.ends else 0 :]).rstrip(b"\x1a\0")
        return _skip(_GAP, rest, 0) < len(rest)

    def take(self, all_of_it: bool = False) -> Pieces:
        start, first = 0, 0
        for index, end in enumerate(self.ends):
            full = end - start >= BLOCK_BYTES or index + 1 - first >= BLOCK_ROWS
            if full or (all_of_it and index == len(self.ends) - 1):
                data = bytes(self.data[start:end])
                yield self._piece(
                    data, [0, *(end - start for end in self.ends[first : index + 1])], self.line
                )
                self.line += data.count(b"\n")
                start, first = end, index + 1
        del self.data[:start]
        self.ends = [end - start for end in self.ends[first:]]

    def _piece(self, data: bytes, edges: list[int], line: int) -> Piece:
        name, encoding = self.elements.file.name, self.elements.encoding
        separator = 1 if self.elements.depth else 0

        def spans() -> list[tuple[int, int]]:
            found = [(_skip(_GAP, data, start), stop - separator) for start, stop in pairwise(edges)]
            return [(start, stop) for start, stop in found if start < stop]

        def rows() -> list[Row]:
            return [parse_row(decode(data[start:stop], encoding)) for start, stop in spans()]

        def locate(index: int) -> str:
            within = data.count(b"\n", 0, spans()[index][0])
            return f"{name}:{line + within}"

        return Piece(digest_of(f"JSON {encoding} {separator}", data), len(data), rows, locate)


def _skip(pattern: re.Pattern[bytes], data: bytes | bytearray, start: int) -> int:
    found = pattern.match(data, start)
    return found.end() if found else start

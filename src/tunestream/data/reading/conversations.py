"""One row for each message, joined into one row for each conversation."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain, islice
from typing import Any

from tunestream.data.blocks import BadRow, Row
from tunestream.data.reading.limits import HELD_BYTES, HELD_DOWNLOAD_BYTES, ROW_BYTES
from tunestream.data.reading.pieces import Indexed, Part, Piece, Pieces, digest_of, hold
from tunestream.data.reading.records import copied
from tunestream.data.reading.steps import Steps
from tunestream.data.shapes import turn_column
from tunestream.errors import InputError, suggest

_CHECKED_BLOCKS = 16
_Message = tuple[Mapping[str, Any], Callable[[int], str], int]


@dataclass
class _Entry:
    """A conversation or a bad row, at the place of its first record."""

    locate: Callable[[int], str]
    index: int
    key: str | None
    row: Any
    messages: list[_Message] = field(default_factory=list)


def _in_turn(entry: _Entry) -> list[_Message]:
    """By their numbers where they have some, since a database exports rows in any order."""
    if (column := turn_column(entry.messages[0][0])) is None:
        return entry.messages
    try:
        return sorted(entry.messages, key=lambda message: float(message[0][column]))
    except (KeyError, TypeError, ValueError, OverflowError):
        return entry.messages


def join_conversations(part: Part, column: str, steps: Steps, source: str) -> Part:
    """In a small source a conversation's rows may lie anywhere. In a large one they must be adjacent."""
    joiner = _Joiner(column, steps, source)
    part = hold(part, HELD_DOWNLOAD_BYTES) if part.size is None else part
    if isinstance(part, Indexed) and part.size <= HELD_BYTES:
        return joiner.anywhere(part)
    joiner.check_adjacent(part)
    if isinstance(part, Indexed):
        return replace(part, piece=lambda index: joiner.starting_in(part, index))
    return replace(part, replay=lambda: joiner.in_order(part))


@dataclass(frozen=True)
class _Joiner:
    column: str
    steps: Steps
    source: str

    def anywhere(self, part: Indexed) -> Indexed:
        pieces = list(part.pieces())
        whole = digest_of(*(piece.digest for piece in pieces))

        @cache
        def joined() -> list[list[_Entry]]:
            started: dict[str | None, _Entry] = {}
            blocks: list[list[_Entry]] = [[] for _ in pieces]
            for block, piece in zip(blocks, pieces, strict=True):
                for entry in self._entries(piece):
                    if entry.key is not None and entry.key in started:
                        started[entry.key].messages += entry.messages
                    else:
                        block.append(started.setdefault(entry.key, entry) if entry.key is not None else entry)
            return blocks

        def piece(index: int) -> Piece:
            return self._piece(lambda: joined()[index], pieces[index].size, [whole, str(index)])

        return replace(part, piece=piece)

    def starting_in(self, part: Indexed, index: int) -> Piece:
        before = (self._entries(part.piece(at)) for at in reversed(range(index)))
        keys = (entry.key for entries in before for entry in reversed(entries) if entry.key is not None)
        own, key_before = part.piece(index), next(keys, None)
        later = ((piece, self._entries(piece)) for piece in part.pieces(index + 1))
        return self._adjacent(key_before, own, self._entries(own), later)

    def in_order(self, part: Part) -> Pieces:
        key_before: str | None = None
        ahead: list[tuple[Piece, list[_Entry]]] = []
        with closing(part.pieces()) as pieces:

            def fetched() -> Iterator[tuple[Piece, list[_Entry]]]:
                for piece in pieces:
                    ahead.append((piece, self._entries(piece)))
                    yield ahead[-1]

            while ahead or any(fetched()):
                piece, entries = ahead.pop(0)
                yield self._adjacent(key_before, piece, entries, chain(list(ahead), fetched()))
                key_before = next((e.key for e in reversed(entries) if e.key is not None), key_before)

    def _adjacent(
        self,
        key_before: str | None,
        piece: Piece,
        own: list[_Entry],
        later: Iterable[tuple[Piece, list[_Entry]]],
    ) -> Piece:
        """The conversations that start in `piece`, the last of them completed from the later pieces."""
        kept, digests, key, current = [], [piece.digest, repr(key_before)], key_before, None
        for entry in own:
            if entry.key is None:
                kept.append(entry)
            elif entry.key != key:
                key, current = entry.key, replace(entry, messages=list(entry.messages))
                kept.append(current)
            elif current:
                current.messages += entry.messages
        size = 0
        for following, entries in later if current else ():
            digests.append(following.digest)
            keyed = [entry for entry in entries if entry.key is not None]
            end = next((at for at, entry in enumerate(keyed) if entry.key != key), None)
            assert current
            current.messages += [message for entry in keyed[:end] for message in entry.messages]
            if end is not None:
                break
            if (size := size + following.size) > ROW_BYTES:
                raise InputError(
                    f'{self.source}: the conversation "{key}" is over the limit of {ROW_BYTES >> 20} MB. '
                    f'Check that "{self.column}" tells conversations apart.'
                )
        return self._piece(lambda: kept, piece.size, digests)

    def check_adjacent(self, part: Part) -> None:
        with closing(part.pieces()) as pieces:
            entries = [entry for piece in islice(pieces, _CHECKED_BLOCKS) for entry in self._entries(piece)]
        seen: dict[str, None] = {}
        for entry in entries:
            if entry.key in seen and entry.key != next(reversed(seen)):
                raise InputError(
                    f'{entry.locate(entry.index)}: the conversation "{entry.key}" goes on after another. '
                    f'In a source this large its rows must be adjacent: sort by "{self.column}".'
                )
            if entry.key is not None:
                seen[entry.key] = None

    def _entries(self, piece: Piece) -> list[_Entry]:
        rows = piece.rows()
        names = dict.fromkeys(name for row in rows if isinstance(row, Mapping) for name in row)
        spelled = [name for name in names if str(name).strip().lower() == self.column.strip().lower()]
        if names and not spelled and sum(isinstance(row, Mapping) for row in rows) > 1:
            advice = suggest(self.column, map(str, names))
            raise InputError(
                f'{self.source} has no column "{self.column}" to join conversations by. {advice}'
            )
        column = self.column if self.column in names or not spelled else spelled[0]
        entries = []
        for index, row in enumerate(rows):
            if isinstance(row, BadRow):
                entries.append(_Entry(piece.locate, index, None, row))
            elif row is not None and row.get(column) in (None, ""):
                entries.append(_Entry(piece.locate, index, None, BadRow(f'its "{self.column}" is empty')))
            elif row is not None:
                entries.append(
                    _Entry(
                        piece.locate,
                        index,
                        str(row[column]).strip(),
                        row[column],
                        [(row, piece.locate, index)],
                    )
                )
        return entries

    def _piece(self, entries: Callable[[], list[_Entry]], size: int, digests: list[str | None]) -> Piece:
        def locate(index: int) -> str:
            entry = entries()[index]
            return entry.locate(entry.index)

        return Piece(
            digest_of("conversations", self.column, *digests),
            size,
            lambda: list(map(self._row, entries())),
            locate,
        )

    def _row(self, entry: _Entry) -> Row:
        if entry.key is None:
            return BadRow(entry.row.reason)
        changed = (self.steps.apply(copied(row), locate, index) for row, locate, index in _in_turn(entry))
        messages = [message for message in changed if message is not None]
        return {self.column: entry.row, "messages": messages} if messages else None

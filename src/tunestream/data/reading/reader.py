"""A source of any kind behind the one interface, with its filter and transform applied."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from functools import cache

from tunestream.config.source import Source
from tunestream.data.blocks import Block, Reader
from tunestream.data.reading.conversations import join_conversations
from tunestream.data.reading.objects import open_generator, open_object
from tunestream.data.reading.options import Options
from tunestream.data.reading.origins import open_path
from tunestream.data.reading.pieces import NOTHING, Indexed, Part, Piece, digest_of, each_piece
from tunestream.data.reading.steps import Steps
from tunestream.data.shapes import conversation_column

_VERSION = "1"
"""Part of every digest. Raise it when the same bytes come to give other rows."""


def open_reader(source: Source, *, passage_bytes: int = 16384) -> Reader:
    """Open a source, reading only enough to know its format. Text comes in passages of about that size."""
    steps = Steps(source)
    options = Options.of(source, passage_bytes)
    if source.path is not None:
        part, fingerprint = open_path(source, options)
    elif source.generator is not None:
        part, fingerprint = open_generator(source)
    else:
        part, fingerprint = open_object(source.dataset, source.name, options.split)
    if column := source.conversation or _evident_conversation(part, source):
        part = join_conversations(part, column, steps, source.name)
    else:
        part = each_piece(part, steps.on_rows)
    identity = digest_of(_VERSION, steps.identity)

    def stamped(piece: Piece) -> Piece:
        return Piece(digest_of(identity, piece.digest), piece.size, piece.rows, piece.locate)

    return _Reader(each_piece(part, stamped), cache(lambda: digest_of(fingerprint(), steps.fingerprint())))


def _evident_conversation(part: Part, source: Source) -> str | None:
    """The column that joins messages, where the stored columns leave no doubt that there is one."""
    templates = source.prompt, source.completion, source.chosen, source.text, source.label
    # Looking at the first rows of a generator would run it once more than its author expects.
    if any(templates) or source.transform is not None or part.size is None:
        return None
    with closing(part.pieces()) as pieces:
        first = next(pieces, NOTHING).rows()
    return conversation_column(list(next((row for row in first if isinstance(row, Mapping)), ())))


class _Reader:
    def __init__(self, part: Part, fingerprint: Callable[[], str | None]) -> None:
        self._part, self._fingerprint = part, fingerprint
        self.format, self.size = part.format, part.size
        self.block_count = part.count if isinstance(part, Indexed) else None

    def block(self, index: int) -> Block:
        if not isinstance(self._part, Indexed) or not 0 <= index < self._part.count:
            raise IndexError(f"no block {index} of {self.block_count}")
        return self._part.piece(index)

    def blocks(self, start: int = 0) -> Iterator[Block]:
        return self._part.pieces(start)

    def fingerprint(self) -> str | None:
        return self._fingerprint()

    def close(self) -> None:
        """Nothing stays open between reads: an iterator of blocks holds its own connection."""

"""A source of any kind behind the one interface, with its filter and transform applied."""

from collections.abc import Callable, Iterator
from functools import cache, partial

from tunestream.config.source import Source
from tunestream.data.blocks import Block, Reader
from tunestream.data.reading.conversations import join_conversations
from tunestream.data.reading.objects import open_generator, open_object
from tunestream.data.reading.options import Options
from tunestream.data.reading.origins import open_path
from tunestream.data.reading.pieces import Indexed, Part, digest_of
from tunestream.data.reading.steps import Steps

_VERSION = "1"
"""Part of every digest. Raise it when the same bytes come to give other rows."""


def open_reader(source: Source, *, passage_bytes: int = 16384) -> Reader:
    """Open a source, reading only enough of it to know its format. Text comes in passages of about that size."""
    steps = Steps(source, _VERSION)
    options = Options.of(source, passage_bytes)
    if source.path is not None:
        part, fingerprint = open_path(source, options)
    elif source.generator is not None:
        part, fingerprint = open_generator(source)
    else:
        part, fingerprint = open_object(source.dataset, source.name, options.split)
    part = steps.apply(part)
    if source.conversation is not None:
        part = join_conversations(part, source.conversation, source.name)
    return _Reader(part, cache(partial(_fingerprint, fingerprint, steps)))


def _fingerprint(of_data: Callable[[], str | None], steps: Steps) -> str | None:
    return digest_of(of_data(), steps.code or "")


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

"""A stream of plain rows, or of batches of them."""

from collections.abc import Callable
from functools import partial
from itertools import repeat, takewhile
from typing import Any

from tunestream.config.source import RowSource
from tunestream.data.encoded import Encoded
from tunestream.data.mix import Mix, MixState
from tunestream.data.plain.encoder import PlainEncoder
from tunestream.data.plain.items import Collator
from tunestream.data.shuffle import Draw
from tunestream.data.stream import Items, Stream
from tunestream.errors import whole_number


class RowStream(Stream):
    _source_class = RowSource

    def __init__(self, sources: Any, batch_size: int | None, **order: Any) -> None:
        super().__init__(sources, **order)
        self._batch_size = None if batch_size is None else whole_number("batch_size", batch_size, least=1)

    def _encoder(self) -> PlainEncoder:
        return PlainEncoder()

    def _unpack(self, source: str, shard: Encoded) -> list[Draw]:
        return [(1, shard, index, source) for index in range(len(shard))]

    def _items_from(self, mix_at: Callable[[MixState | None], Mix], position: Any) -> Items:
        mix = mix_at(position)
        collator, draws = Collator(mix.shuffles), iter(mix)
        if self._batch_size is None:
            return map(collator.row, draws), mix.state
        return takewhile(bool, map(partial(collator.batch, draws), repeat(self._batch_size))), mix.state

"""A source's first rows, which show its shape."""

from itertools import count

from tunestream.config.source import Source
from tunestream.data.bad_rows import BadRowLog, BlockIssues
from tunestream.data.blocks import BadRow, Block, Row
from tunestream.data.cache.entry import key_of
from tunestream.data.shard_reader import ShardReader
from tunestream.data.tokenising import Encoder, SourceEncoder

_ENOUGH_ROWS = 32
_ENOUGH_BLOCKS = 4
_MAX_BAD_ROWS = 5000


class SourceSample:
    def __init__(self, source: Source, shard_reader: ShardReader, encoder: Encoder) -> None:
        self.blocks = 0
        """How many were read to detect the shape."""
        self._source, self._shard_reader, self._encoder = source, shard_reader, encoder
        self._rows: dict[int, list[Row]] = {}
        self._found: SourceEncoder | None = None

    @property
    def encoder(self) -> SourceEncoder:
        if self._found is None:
            self._found = self._encoder.for_source(self._source, self._good_rows())
        return self._found

    def digest(self, blocks: int) -> str:
        return key_of(
            [
                self._shard_reader.block(number).digest
                for number in range(self._shard_reader.available(blocks))
            ]
        )

    def rows_of(self, number: int, block: Block) -> list[Row]:
        """Any block's rows. Those that were parsed to detect the shape are not transformed twice."""
        return self._rows.pop(number, None) or block.rows()

    def _good_rows(self) -> list[Row]:
        good: list[Row] = []
        bad_rows = BadRowLog(self._source)
        for number in count():
            enough = len(good) >= _ENOUGH_ROWS or (good and number >= _ENOUGH_BLOCKS)
            if enough or self._shard_reader.available(number + 1) == number:
                break
            block, self.blocks = self._shard_reader.block(number), number + 1
            rows = block.rows()
            if number < _ENOUGH_BLOCKS:
                self._rows[number] = rows
            good += [row for row in rows if row is not None and not isinstance(row, BadRow)]
            if not good:
                bad = [(index, row.reason) for index, row in enumerate(rows) if isinstance(row, BadRow)]
                bad_rows.record(number, BlockIssues(len(rows), bad, []), block)
                if bad_rows.skipped > _MAX_BAD_ROWS and bad_rows.looks_broken():
                    raise bad_rows.broken()
        if not good:
            raise bad_rows.empty()
        return good

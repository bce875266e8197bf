"""The encoder of plain rows. The reader has mapped them, so it only gives each its group."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tunestream.config.source import Source
from tunestream.data.encoded import Encoded
from tunestream.data.encoder import Encoder, SourceEncoder
from tunestream.data.groups import group_of
from tunestream.data.plain.reader import ColumnReader
from tunestream.data.plain.shard import RowShard
from tunestream.data.rows import BadRow, Row
from tunestream.errors import InputError, suggest


class PlainEncoder(Encoder):
    reader_class, shard_class, identity, unit = ColumnReader, RowShard, "rows", "row"

    def for_source(self, source: Source, sample: Sequence[Row]) -> SourceEncoder:
        return _Grouping(source)


@dataclass(frozen=True)
class _Grouping:
    source: Source
    shape = identity = "rows"

    def encode(self, rows: Sequence[Row], only: Container[int] | None = None) -> Encoded:
        good = [index for index, row in enumerate(rows) if isinstance(row, dict)]
        shard = RowShard(
            columns=next((row for row in rows if isinstance(row, dict)), {}),
            costs=np.ones(len(good), np.int64),
            groups=np.zeros(0, np.uint64),
            rows=np.array(good, np.int32),
            places=np.arange(len(rows)),
            skipped=[(index, row.reason) for index, row in enumerate(rows) if isinstance(row, BadRow)],
        )
        return replace(shard, groups=np.array(self._groups(shard), np.uint64))

    def labels(self, rows: Sequence[Row]) -> Iterator[str]:
        return iter(())

    def _groups(self, shard: RowShard) -> list[int]:
        if not (group := self.source.group):
            return shard.digests()
        try:
            rows = range(len(shard))
            keys = (
                group.format_map(shard.row(at)) if "{" in group else shard.cells[group](at) for at in rows
            )
            return [group_of(str(key).removesuffix(".0")) for key in keys]
        except KeyError as error:
            advice = suggest(error.args[0], shard.cells)
            raise InputError(
                f"{self.source.name} gives no column {error} for its `group`. {advice}"
            ) from None

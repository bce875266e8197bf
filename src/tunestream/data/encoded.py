"""The examples of one shard, in columns: what an encoder gives and the cache keeps."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tunestream.data.examples import RowExample

LINKS = "links"
"""The column, if there is one, of the hashes by which examples of several groups belong together."""


@dataclass(frozen=True)
class Encoded:
    """A subclass may read its `columns` in a faster way, and give another type of example."""

    columns: Mapping[str, pa.Array]
    """The encoder's own, with a value for each example."""
    costs: NDArray[np.int64]
    groups: NDArray[np.uint64]
    rows: NDArray[np.int32]
    """The index in the shard of the row that each example came from. A long row may give several."""
    places: NDArray[np.int64]
    """Where each of the shard's rows is stored, the bad and the filtered included."""
    labels: list[str] | None = None
    skipped: list[tuple[int, str]] = field(default_factory=list)
    """Bad rows, as (index in the shard, reason)."""
    remarks: list[tuple[int, str]] = field(default_factory=list)
    """Rows that are not bad, but that need a warning, as (index in the shard, kind of remark)."""

    def __len__(self) -> int:
        return len(self.rows)

    def example(self, index: int, source: str) -> Any:
        values = {name: column[index].as_py() for name, column in self.columns.items() if name != LINKS}
        label = self.labels[index] if self.labels else None
        return RowExample(source, int(self.groups[index]), int(self.costs[index]), values, label)

    def digests(self) -> list[int]:
        return [self.example(index, "").digest for index in range(len(self))]

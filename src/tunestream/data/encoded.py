"""The examples of one shard, in columns: what tokenising gives and the cache keeps."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tunestream.data.examples import Example, Tokens


@dataclass(frozen=True)
class Encoded:
    ids: NDArray[np.int32]
    """Every example's tokens, end to end. For dpo, each is its chosen side and then its rejected side."""
    trained: NDArray[np.bool_]
    offsets: NDArray[np.int64]
    """Example i spans offsets[i]:offsets[i + 1]."""
    rows: NDArray[np.int32]
    """The index in the shard of the row that each example came from. A long row gives several."""
    groups: NDArray[np.uint64]
    places: NDArray[np.int64]
    """Where each of the shard's rows is stored, the bad and the filtered included."""
    chosen_lengths: NDArray[np.int32] | None = None
    labels: list[str] | None = None
    skipped: list[tuple[int, str]] = field(default_factory=list)
    """Bad rows, as (index in the shard, reason)."""
    remarks: list[tuple[int, str]] = field(default_factory=list)
    """Rows that are not bad, but that need a warning, as (index in the shard, kind of remark)."""

    def __len__(self) -> int:
        return len(self.rows)

    def remark_counts(self) -> Counter[str]:
        return Counter(kind for _, kind in self.remarks if ":" not in kind)

    def example(self, index: int, source: str) -> Example:
        start, stop = self.offsets[index], self.offsets[index + 1]
        middle = stop if self.chosen_lengths is None else start + self.chosen_lengths[index]
        return Example(
            source,
            Tokens(self.ids[start:middle], self.trained[start:middle]),
            int(self.groups[index]),
            Tokens(self.ids[middle:stop], self.trained[middle:stop]) if middle < stop else None,
            None if self.labels is None else self.labels[index],
        )

"""Examples on their way into the columns of a `TokenShard`."""

from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tunestream.text import remarks
from tunestream.text.examples import ExampleKind
from tunestream.text.shard import TokenShard
from tunestream.text.tokenising.vocabulary import Tokenised


class DraftExample(NamedTuple):
    """One example."""

    ids: list[int]
    runs: list[tuple[int, int]]
    """The trained stretches, in order."""
    group: int | None = None
    """For a passage of plain text, its own."""
    chosen_length: int = 0
    label: str = ""


# The texts that a row needs tokenised, and what makes its examples of them. It is in two steps so that the
# texts of many rows go to the tokenizer in one call.
Draft = tuple[list[str], Callable[[Sequence[Tokenised]], list[DraftExample]]]


class ShardBuilder:
    def __init__(self, kind: ExampleKind, row_count: int) -> None:
        self._kind, self._row_count = kind, row_count
        self._ids = array("i")
        self._offsets = [0]
        self._switches = [0]
        """Where training turns on, then off, and so on."""
        self._rows: list[int] = []
        self._groups: list[int | None] = []
        self._chosen_lengths: list[int] = []
        self._labels: list[str] = []
        self._skipped: list[tuple[int, str]] = []
        self._remarks: list[tuple[int, str]] = []
        self._details: set[str] = set()

    def note(self, row: int, noted: list[str]) -> None:
        """Cuts and drops count examples, and a row may give several. The other kinds count rows."""
        counted = (remarks.CUT, remarks.DROPPED, remarks.TOOLS_LEFT_OUT)
        seen: set[str] = set()
        for kind in noted:
            if kind not in self._details and (kind in counted or kind not in seen):
                seen.add(kind)
                self._remarks.append((row, kind))
                if ":" in kind:
                    self._details.add(kind)

    def skip(self, row: int, reason: str) -> None:
        self._skipped.append((row, reason))

    def add(self, row: int, group: int | None, piece: DraftExample) -> None:
        ids, runs, own_group, chosen_length, label = piece
        offset = self._offsets[-1]
        for start, stop in runs:
            self._switches += (offset + start, offset + stop)
        self._ids.fromlist(ids)
        self._offsets.append(offset + len(ids))
        self._rows.append(row)
        self._groups.append(own_group if group is None else group)
        self._chosen_lengths.append(chosen_length)
        self._labels.append(label)

    def build(self) -> TokenShard:
        lengths, offsets = np.diff([*self._switches, len(self._ids)]), np.array(self._offsets, np.int32)
        columns = {
            "input_ids": pa.ListArray.from_arrays(offsets, np.array(self._ids, np.int32)),
            "trained": pa.ListArray.from_arrays(
                offsets, np.repeat((np.arange(len(lengths)) % 2).astype(np.uint8), lengths)
            ),
        }
        if self._kind == ExampleKind.PREFERENCE:
            columns["chosen_length"] = pa.array(self._chosen_lengths, pa.int32())
        return TokenShard(
            columns=columns,
            costs=np.diff(offsets).astype(np.int64),
            groups=np.array(self._groups, np.uint64),
            rows=np.array(self._rows, np.int32),
            places=np.arange(self._row_count),
            labels=self._labels if self._kind == ExampleKind.LABELLED else None,
            skipped=sorted(self._skipped),
            remarks=self._remarks,
        )

"""Sequences laid end to end with no padding, and with the tokens that they open with stored once.

The sequences form a tree of pieces: a system prompt that they share, below it the prompt of a
preference pair, below that its two answers. A token attends to its own piece and to those above it.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]
Places = NDArray[np.int64]

# Sharing fewer tokens than this saves less than the extra attention call costs.
_LEAST_SHARED = 8


@dataclass(frozen=True)
class Span:
    """Neighbouring pieces that one attention call serves."""

    pieces: range
    size: int
    above: tuple[int, ...]
    """The earlier spans that lie above it. Each is a single piece."""


class PrefixTree:
    def __init__(self, sequences: Sequence[Ids], *, causal: bool, span_tokens: int) -> None:
        self.causal = causal
        self._sequences = sequences
        self._ids: list[Ids] = []
        self._starts: list[int] = []
        self._lineages: list[tuple[int, ...]] = []
        self._paths: dict[int, tuple[int, ...]] = {}
        members = list(range(len(sequences)))
        for group in [members] if causal else [[member] for member in members]:
            self._grow(group, 0, ())
        sizes = [len(ids) for ids in self._ids]
        self._offsets = np.cumsum([0, *sizes])
        self.ids = np.concatenate(self._ids).astype(np.int64)
        self.positions = np.arange(len(self.ids)) + np.repeat(self._starts - self._offsets[:-1], sizes)
        self._piece_of_token = np.repeat(np.arange(len(sizes)), sizes)
        self.spans = self._join(sizes, span_tokens)

    def _grow(self, members: list[int], start: int, above: tuple[int, ...]) -> None:
        sequences = [self._sequences[member] for member in members]
        shortest = min(map(len, sequences))
        stacked = np.stack([ids[:shortest] for ids in sequences])
        differs = (stacked != stacked[0]).any(axis=0)
        agreed = int(differs.argmax()) if differs.any() else shortest
        branches = defaultdict(list)
        for member, ids in zip(members, sequences, strict=True):
            branches[int(ids[agreed]) if agreed < len(ids) else None].append(member)
        all_end_here = list(branches) == [None]
        if agreed - start >= (1 if all_end_here else _LEAST_SHARED):
            above = (*above, len(self._ids))
            self._ids.append(sequences[0][start:agreed])
            self._starts.append(start)
            self._lineages.append(above)
            start = agreed
        if all_end_here:
            self._paths.update(dict.fromkeys(members, above))
        else:
            for branch in branches.values():
                self._grow(branch, start, above)

    def _join(self, sizes: list[int], span_tokens: int) -> list[Span]:
        spans: list[Span] = []
        span_of_piece: list[int] = []
        # Where the pieces below each piece end. They follow it directly.
        ends = {piece: index + 1 for index, lineage in enumerate(self._lineages) for piece in lineage}
        while (first := len(span_of_piece)) < len(sizes):
            # Whole branches only, so that no later span has to look through unrelated tokens.
            stop = first
            while stop < len(sizes) and self._offsets[ends[stop]] - self._offsets[first] <= span_tokens:
                stop = ends[stop]
            stop = max(stop, first + 1)
            earlier = {piece for lineage in self._lineages[first:stop] for piece in lineage if piece < first}
            above = tuple(sorted({span_of_piece[piece] for piece in earlier}))
            span_of_piece += [len(spans)] * (stop - first)
            spans.append(Span(range(first, stop), sum(sizes[first:stop]), above))
        return spans

    def _places_of(self, pieces: Sequence[int]) -> Places:
        return np.concatenate([np.arange(self._offsets[piece], self._offsets[piece + 1]) for piece in pieces])

    def places(self, wanted: Sequence[Places]) -> Places:
        """Where the wanted positions of each sequence lie in `ids`."""
        return np.concatenate([self._places_of(self._paths[i])[chosen] for i, chosen in enumerate(wanted)])

    def keys_by_piece(self) -> tuple[Places, Places]:
        """The places that each piece attends to, end to end, after a table with a row for each piece.

        A row holds the piece's first place and size, and where its keys start and how many they are.
        """
        keys = [self._places_of(lineage) for lineage in self._lineages]
        counts = np.array([len(places) for places in keys])
        columns = (self._offsets[:-1], np.diff(self._offsets), counts.cumsum() - counts, counts)
        return np.column_stack(columns), np.concatenate(keys)

    @cached_property
    def _sees(self) -> NDArray[np.bool_]:
        sees = np.zeros((len(self._lineages),) * 2, dtype=bool)
        for piece, lineage in enumerate(self._lineages):
            sees[piece, lineage] = True
        return sees

    def visible(self, span: Span, window: int | None) -> NDArray[np.bool_]:
        """For each token of `span`, which tokens of the spans above it and of itself it attends to."""
        queries = self._places_of(span.pieces)
        keys = self._places_of([*(p for above in span.above for p in self.spans[above].pieces), *span.pieces])
        visible: NDArray[np.bool_] = self._sees[self._piece_of_token[queries]][:, self._piece_of_token[keys]]
        distance = self.positions[queries, None] - self.positions[keys]
        if self.causal:
            visible &= distance >= 0
        if window:
            visible &= abs(distance) < window
        return visible

"""Sequences concatenated without padding, with each shared prefix stored once.

The sequences form a radix tree, whose nodes are runs of tokens called pieces: a shared system prompt,
below it the prompt of a preference pair, below that its two answers. A token attends to its own piece
and to that piece's ancestors.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]
Places = NDArray[np.int64]
"""Indices of tokens."""

# Sharing fewer tokens than this saves less than the extra attention call costs.
_MIN_SHARED_PREFIX = 8


@dataclass(frozen=True)
class Span:
    """Neighbouring pieces that one attention call serves."""

    pieces: range
    size: int
    ancestors: tuple[int, ...]
    """The earlier spans that hold its shared prefix. Each is a single piece."""


class PrefixTree:
    def __init__(
        self, sequences: Sequence[Ids], *, causal: bool, span_tokens: int, groups: Sequence[int] = ()
    ) -> None:
        """`groups` counts the sequences of each trial, in their order. No prefix is shared between two."""
        self.causal = causal
        self._sequences = sequences
        self._ids: list[Ids] = []
        self._starts: list[int] = []
        self._piece_paths: list[tuple[int, ...]] = []
        self._paths: dict[int, tuple[int, ...]] = {}
        pieces = []
        for start, stop in pairwise([0, *accumulate(groups or [len(sequences)])]):
            members = list(range(start, stop))
            for sharing in [members] if causal and members else [[member] for member in members]:
                self._insert(sharing, 0, ())
            pieces.append(len(self._ids))
        sizes = [len(ids) for ids in self._ids]
        self._offsets = np.cumsum([0, *sizes])
        self.group_ends: Places = self._offsets[pieces]
        self.ids = np.concatenate(self._ids).astype(np.int64)
        self.positions = np.arange(len(self.ids)) + np.repeat(self._starts - self._offsets[:-1], sizes)
        self._piece_of_token = np.repeat(np.arange(len(sizes)), sizes)
        self.spans = self._join(sizes, span_tokens)

    def _insert(self, members: list[int], start: int, ancestors: tuple[int, ...]) -> None:
        sequences = [self._sequences[member] for member in members]
        shortest = min(map(len, sequences))
        stacked = np.stack([ids[:shortest] for ids in sequences])
        differs = (stacked != stacked[0]).any(axis=0)
        prefix_end = int(differs.argmax()) if differs.any() else shortest
        branches = defaultdict(list)
        for member, ids in zip(members, sequences, strict=True):
            branches[int(ids[prefix_end]) if prefix_end < len(ids) else None].append(member)
        all_end_here = list(branches) == [None]
        if prefix_end - start >= (1 if all_end_here else _MIN_SHARED_PREFIX):
            ancestors = (*ancestors, len(self._ids))
            self._ids.append(sequences[0][start:prefix_end])
            self._starts.append(start)
            self._piece_paths.append(ancestors)
            start = prefix_end
        if all_end_here:
            self._paths.update(dict.fromkeys(members, ancestors))
        else:
            for branch in branches.values():
                self._insert(branch, start, ancestors)

    def _join(self, sizes: list[int], span_tokens: int) -> list[Span]:
        spans: list[Span] = []
        span_of_piece: list[int] = []
        # Where each piece's subtree ends. Pieces are stored in depth-first order.
        ends = {piece: index + 1 for index, path in enumerate(self._piece_paths) for piece in path}
        while (first := len(span_of_piece)) < len(sizes):
            # Whole branches only, so that no later span has to look through unrelated tokens.
            stop = first
            while stop < len(sizes) and self._offsets[ends[stop]] - self._offsets[first] <= span_tokens:
                stop = ends[stop]
            stop = max(stop, first + 1)
            earlier = {piece for path in self._piece_paths[first:stop] for piece in path if piece < first}
            ancestors = tuple(sorted({span_of_piece[piece] for piece in earlier}))
            span_of_piece += [len(spans)] * (stop - first)
            spans.append(Span(range(first, stop), sum(sizes[first:stop]), ancestors))
        return spans

    def _places_of(self, pieces: Sequence[int]) -> Places:
        return np.concatenate([np.arange(self._offsets[piece], self._offsets[piece + 1]) for piece in pieces])

    def places(self, wanted: Sequence[Places]) -> Places:
        """Where the wanted positions of each sequence lie in `ids`."""
        return np.concatenate([self._places_of(self._paths[i])[chosen] for i, chosen in enumerate(wanted)])

    @property
    def uses(self) -> Places:
        """How many of the sequences each token belongs to."""
        return np.bincount(self.places([np.arange(len(ids)) for ids in self._sequences]))

    def keys_by_piece(self) -> tuple[Places, Places]:
        """A table with a row for each piece, and the concatenated indices of the tokens that each attends to.

        A row holds the piece's first index and size, and where its keys start and how many they are.
        """
        keys = [self._places_of(path) for path in self._piece_paths]
        counts = np.array([len(places) for places in keys])
        columns = (self._offsets[:-1], np.diff(self._offsets), counts.cumsum() - counts, counts)
        return np.column_stack(columns), np.concatenate(keys)

    @cached_property
    def _attends_to(self) -> NDArray[np.bool_]:
        attends_to = np.zeros((len(self._piece_paths),) * 2, dtype=bool)
        for piece, path in enumerate(self._piece_paths):
            attends_to[piece, path] = True
        return attends_to

    def visible(self, span: Span, window: int | None) -> NDArray[np.bool_]:
        """For each token of `span`, which tokens of its ancestors and of the span itself it attends to."""
        queries = self._places_of(span.pieces)
        keys = self._places_of(
            [*(p for ancestors in span.ancestors for p in self.spans[ancestors].pieces), *span.pieces]
        )
        visible: NDArray[np.bool_] = self._attends_to[self._piece_of_token[queries]][
            :, self._piece_of_token[keys]
        ]
        distance = self.positions[queries, None] - self.positions[keys]
        if self.causal:
            visible &= distance >= 0
        if window:
            visible &= abs(distance) < window
        return visible

"""Line up two studies' examples of the same rows. Their tokenizers may cut a long row at other places."""

from collections.abc import Container
from dataclasses import dataclass, replace

import numpy as np

from tunestream.data.examples import Example
from tunestream.inference.reading import Rows
from tunestream.train.scores import HeldOut, Scores

Pair = tuple[list[Example], list[Example]]
"""The same text, as the examples that each study makes of it."""


def pairs_of(
    first: Rows, second: Rows, tests: tuple[Container[int], Container[int]] | None = None
) -> list[Pair]:
    """With `tests`, only those that lie in each study's groups."""
    pairs: list[Pair] = []
    for place, ours in first.examples.items():
        theirs, groups = second.examples.get(place), dict.fromkeys(example.group for example in ours)
        if theirs and groups.keys() == {example.group for example in theirs}:
            pairs += [
                ([e for e in ours if e.group == g], [e for e in theirs if e.group == g]) for g in groups
            ]
        elif theirs:
            pairs.append((ours, theirs))
    if tests is None:
        return pairs
    return [pair for pair in pairs if all(e.group in tests[side] for side in (0, 1) for e in pair[side])]


@dataclass(frozen=True)
class Paired:
    pairs: dict[str, list[Pair]]
    """By source."""

    def __len__(self) -> int:
        return sum(map(len, self.pairs.values()))

    def without(self, groups: set[int], side: int) -> "Paired":
        kept = {
            name: [pair for pair in pairs if groups.isdisjoint(example.group for example in pair[side])]
            for name, pairs in self.pairs.items()
        }
        return Paired({name: pairs for name, pairs in kept.items() if pairs})

    def held_out(self, side: int) -> HeldOut:
        examples = {name: [e for pair in pairs for e in pair[side]] for name, pairs in self.pairs.items()}
        return HeldOut(examples, dict.fromkeys(examples, 1.0))

    def by_pair(self, scores: Scores, side: int) -> Scores:
        """With a row for each pair, and the same groups on both sides."""
        counts, groups = {}, {}
        for name, pairs in self.pairs.items():
            starts = np.cumsum([0, *(len(pair[side]) for pair in pairs[:-1])])
            counts[name] = np.add.reduceat(scores.counts[name], starts)
            groups[name] = np.array([pair[0][0].group for pair in pairs], np.uint64)
        return replace(scores, counts=counts, groups=groups, counted_in={})

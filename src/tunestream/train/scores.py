"""A held-out set, and a model's scores on it, kept by example so that they can be resampled."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tunestream.config.scoring import Direction
from tunestream.data.examples import Example
from tunestream.data.holdout import stratified

Array = NDArray[np.float64]


@dataclass(frozen=True)
class Formula:
    """How a metric follows from statistics that have one row an example, and can be summed.

    A row is a numerator and a denominator, such as a summed loss and its tokens, and the metric is the ratio
    of their totals. A metric of another form is a subclass.
    """

    direction: Direction
    finish: Callable[[Array], Array] = np.asarray
    """It is applied to the mean over the sources: `np.exp` gives perplexity."""
    needs_base: bool = False
    """Whether it is measured against the base model."""

    def terms(self, counts: Array) -> Any:
        """The matrix, perhaps sparse, whose columns are summed."""
        return counts

    def of_totals(self, totals: Array) -> Array:
        """With several numerators, and then as many denominators, the mean of the ratios that exist."""
        numerators, denominators = np.split(totals, 2, axis=-1)
        present = denominators > 0
        with np.errstate(invalid="ignore"):
            return np.asarray((numerators / np.where(present, denominators, 1)).sum(-1) / present.sum(-1))

    def by_example(self, counts: Array) -> Array:
        return self.of_totals(counts)

    def counted_in(self, examples: Sequence[Any]) -> list[int]:
        """The row that counts for each example. Examples that are scored as one share the first of theirs."""
        return list(range(len(examples)))


@dataclass(frozen=True)
class Scores:
    formula: Formula
    counts: dict[str, Array]
    """By source, the statistics of each example."""
    groups: dict[str, NDArray[np.uint64]]
    """By source, each example's group. Examples of one group are not independent."""
    weights: dict[str, float]
    counted_in: dict[str, list[int]] = field(default_factory=dict)

    def terms(self, source: str) -> Any:
        return self.formula.terms(self.counts[source])

    def value_of(self, totals: dict[str, Array]) -> Array:
        """The metric from column totals by source. Leading axes, such as resamples, are kept."""
        weights = [self.weights[name] for name in totals] if len(totals) > 1 else None
        values = [self.formula.of_totals(total) for total in totals.values()]
        return self._finished(np.average(values, axis=0, weights=weights))

    @property
    def value(self) -> float:
        return float(self.value_of({name: self.terms(name).sum(0) for name in self.counts}))

    def by_source(self) -> dict[str, float]:
        return {name: float(self.value_of({name: self.terms(name).sum(0)})) for name in self.counts}

    def by_example(self) -> list[float]:
        """In the order of `HeldOut.all`."""
        rows = [counts[self.counted_in.get(name, slice(None))] for name, counts in self.counts.items()]
        return [float(value) for each in rows for value in self._finished(self.formula.by_example(each))]

    def _finished(self, values: Array) -> Array:
        with np.errstate(over="ignore"):
            return np.asarray(self.formula.finish(values))


@dataclass(frozen=True)
class HeldOut:
    examples: dict[str, list[Any]]
    """By source."""
    weights: dict[str, float]
    is_stratified: bool = False

    def __len__(self) -> int:
        return sum(map(len, self.examples.values()))

    def all(self) -> list[Example]:
        return [example for examples in self.examples.values() for example in examples]

    @property
    def tokens(self) -> int:
        return sum(map(len, self.all()))

    def thinned(self, share: float, least: int = 16) -> "HeldOut":
        """Evenly spaced examples of each source or class, and about `least` in all at the least."""
        if not self or (share := max(share, least / len(self))) >= 1:
            return self
        if self.is_stratified:
            found = self.examples.items()
            return replace(
                self, examples={n: stratified(each, round(share * len(each))) for n, each in found}
            )
        kept = {
            name: [
                found[i] for i in np.linspace(0, len(found) - 1, max(1, round(share * len(found))), dtype=int)
            ]
            for name, found in self.examples.items()
        }
        return HeldOut(kept, self.weights)

    def by_source(self, rows: ArrayLike) -> dict[str, Array]:
        """`rows` has one for each of `all`."""
        ends = np.cumsum([len(examples) for examples in self.examples.values()])
        return dict(zip(self.examples, np.split(np.asarray(rows, np.float64), ends[:-1]), strict=True))

    def scores(self, formula: Formula, counts: Mapping[str, ArrayLike]) -> Scores:
        kept = {name: np.array(rows, np.float64) for name, rows in counts.items()}
        counted_in = {name: formula.counted_in(self.examples[name]) for name in kept}
        for name, rows in kept.items():
            rows[np.arange(len(rows)) != counted_in[name]] = 0
        groups = {n: np.array([e.group for e in found], np.uint64) for n, found in self.examples.items()}
        return Scores(formula, kept, groups, self.weights, counted_in)

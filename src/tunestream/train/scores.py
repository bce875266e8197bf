"""A held-out set, and a model's scores on it, kept by example so that they can be resampled."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tunestream.config.scoring import Metric
from tunestream.data.examples import Example
from tunestream.data.holdout import stratified
from tunestream.train.text_metrics import CORPUS_LEVEL, from_statistics


@dataclass(frozen=True)
class Scores:
    metric: str
    counts: dict[str, NDArray[np.float64]]
    """By source, one row an example: some numerators, then as many denominators.

    Every metric is the mean of the ratios of their totals. Loss has one (summed loss over trained tokens);
    macro F1 has one a class. BLEU and chrF differ: see `CORPUS_LEVEL`.
    """
    groups: dict[str, NDArray[np.uint64]]
    """By source, each example's group. Examples of one group are not independent."""
    weights: dict[str, float]

    def value_of(self, totals: dict[str, NDArray[np.float64]]) -> NDArray[np.float64]:
        """The metric from column totals by source. Leading axes, such as resamples, are kept."""
        weights = [self.weights[name] for name in totals] if len(totals) > 1 else None
        of = partial(from_statistics, self.metric) if self.metric in CORPUS_LEVEL else _mean_ratio
        mean = np.average([of(total) for total in totals.values()], axis=0, weights=weights)
        with np.errstate(over="ignore"):
            return np.asarray(np.exp(mean) if self.metric == "perplexity" else mean)

    @property
    def value(self) -> float:
        return float(self.value_of({name: counts.sum(0) for name, counts in self.counts.items()}))

    def by_source(self) -> dict[str, float]:
        return {name: float(self.value_of({name: counts.sum(0)})) for name, counts in self.counts.items()}

    def by_example(self, source: str) -> NDArray[np.float64]:
        if self.metric in CORPUS_LEVEL:
            return from_statistics(self.metric, self.counts[source], sentence=True)
        return self.value_of({source: self.counts[source]})


def _mean_ratio(totals: NDArray[np.float64]) -> NDArray[np.float64]:
    numerators, denominators = np.split(totals, 2, axis=-1)
    present = denominators > 0
    with np.errstate(invalid="ignore"):
        return np.asarray((numerators / np.where(present, denominators, 1)).sum(-1) / present.sum(-1))


@dataclass(frozen=True)
class HeldOut:
    examples: dict[str, list[Example]]
    weights: dict[str, float]
    is_stratified: bool = False

    def __len__(self) -> int:
        return sum(map(len, self.examples.values()))

    @property
    def tokens(self) -> int:
        return sum(len(example) for examples in self.examples.values() for example in examples)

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

    def scores(self, metric: Metric, counts: Mapping[str, ArrayLike]) -> Scores:
        return Scores(
            "custom" if metric.is_custom else metric.label,
            {name: np.asarray(rows, np.float64) for name, rows in counts.items()},
            {name: np.array([e.group for e in found], np.uint64) for name, found in self.examples.items()},
            self.weights,
        )

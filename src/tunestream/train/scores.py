"""A held-out set, and a model's scores on it, kept by example so that they can be resampled."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tunestream.config.scoring import Metric
from tunestream.data.holdout import stratified
from tunestream.text.examples import Example
from tunestream.train.references import rows_scored_together
from tunestream.train.text_metrics import CORPUS_LEVEL, from_statistics


@dataclass(frozen=True)
class Scores:
    metric: str
    counts: dict[str, NDArray[np.float64]]
    """By source, one row an example: some numerators, then as many denominators.

    Every metric is the mean of the ratios of their totals. Loss has one (summed loss over trained tokens).
    BLEU and chrF differ: see `CORPUS_LEVEL`. So does macro F1: see `terms`.
    """
    groups: dict[str, NDArray[np.uint64]]
    """By source, each example's group. Examples of one group are not independent."""
    weights: dict[str, float]
    counted_in: dict[str, list[int]] = field(default_factory=dict)
    """By source, the row that holds each example's counts. A prompt with several references counts once."""

    def terms(self, source: str) -> Any:
        """The matrix whose column totals give the metric.

        Macro F1 has a ratio for each class, so its matrix is sparse, and its counts are only the predicted
        class, the true one and the number of classes. Format 1 stored the whole matrix.
        """
        counts = self.counts[source]
        if self.metric != "macro_f1" or counts.shape[1] != 3:
            return counts
        from scipy.sparse import csr_array

        said, true, classes = counts.astype(np.int64).T
        values = np.concatenate([2.0 * (said == true), np.ones(2 * len(counts))])
        places = np.tile(np.arange(len(counts)), 3), np.concatenate([true, classes + said, classes + true])
        return csr_array((values, places), shape=(len(counts), 2 * classes[0]))

    def value_of(self, totals: dict[str, NDArray[np.float64]]) -> NDArray[np.float64]:
        """The metric from column totals by source. Leading axes, such as resamples, are kept."""
        weights = [self.weights[name] for name in totals] if len(totals) > 1 else None
        of = partial(from_statistics, self.metric) if self.metric in CORPUS_LEVEL else _mean_ratio
        mean = np.average([of(total) for total in totals.values()], axis=0, weights=weights)
        with np.errstate(over="ignore"):
            return np.asarray(np.exp(mean) if self.metric == "perplexity" else mean)

    @property
    def value(self) -> float:
        return float(self.value_of({name: self.terms(name).sum(0) for name in self.counts}))

    def by_source(self) -> dict[str, float]:
        return {name: float(self.value_of({name: self.terms(name).sum(0)})) for name in self.counts}

    def by_example(self, source: str) -> NDArray[np.float64]:
        counts = self.counts[source][self.counted_in.get(source, slice(None))]
        if self.metric in CORPUS_LEVEL:
            return from_statistics(self.metric, counts, sentence=True)
        if self.metric == "macro_f1":
            return np.asarray(counts[:, 0] == counts[:, 1], np.float64)
        return self.value_of({source: counts})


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
        kept = {name: np.array(rows, np.float64) for name, rows in counts.items()}
        counted_in = {n: [rows[0] for rows in rows_scored_together(self.examples[n], metric)] for n in kept}
        for name, rows in kept.items():
            rows[np.arange(len(rows)) != counted_in[name]] = 0
        return Scores(
            "custom" if metric.is_custom else metric.label,
            kept,
            {name: np.array([e.group for e in found], np.uint64) for name, found in self.examples.items()},
            self.weights,
            counted_in,
        )

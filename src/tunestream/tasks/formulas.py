"""Metrics that are no mean over examples, as totals that a bootstrap can draw."""

import numpy as np
from numpy.typing import ArrayLike

from tunestream.train.scores import Array, Formula


class Share(Formula):
    """Such as F1, from twice the hits and the sum of the said and the true. Of nothing, it is 0."""

    def of_totals(self, totals: Array) -> Array:
        return np.nan_to_num(super().of_totals(totals))

    def by_example(self, counts: Array) -> Array:
        """An example in which nothing was to be found, and nothing was said, is right."""
        return np.nan_to_num(super().of_totals(counts), nan=1)


class Explained(Formula):
    """R². A row is a prediction and its label."""

    def terms(self, counts: Array) -> Array:
        centred = counts[:, 1] - counts[:, 1].mean()
        return np.column_stack(
            [(counts[:, 0] - counts[:, 1]) ** 2, centred, centred**2, np.ones(len(counts))]
        )

    def of_totals(self, totals: Array) -> Array:
        error, first, second, count = np.moveaxis(totals, -1, 0)
        return 1 - _ratio(error, second - _ratio(first**2, count), 1)

    def by_example(self, counts: Array) -> Array:
        return 1 - _ratio(self.terms(counts)[:, 0], counts[:, 1].var(), 1)


class Spearman(Formula):
    """A row is a prediction and its label. A resample keeps the ranks of the whole set."""

    def terms(self, counts: Array) -> Array:
        x, y = _ranks(counts).T
        return np.column_stack([x, y, x * x, y * y, x * y, np.ones(len(x))])

    def of_totals(self, totals: Array) -> Array:
        x, y, xx, yy, xy, n = np.moveaxis(totals, -1, 0)
        return _ratio(n * xy - x * y, np.sqrt(np.maximum(0, (n * xx - x * x) * (n * yy - y * y))))

    def by_example(self, counts: Array) -> Array:
        return np.asarray(1 - 6 * np.diff(_ranks(counts))[:, 0] ** 2)


class AreaUnderCurve(Formula):
    """A row is a score, and 1 or 0. Each side's noise is that of its placements (DeLong et al., 1988)."""

    def terms(self, counts: Array) -> Array:
        placed, yes = self.by_example(counts), counts[:, 1]
        whole = _ratio(placed @ yes, yes.sum(), 0.5)
        return np.column_stack(
            [(placed - whole) * yes, (placed - whole) * (1 - yes), whole + 0 * yes, yes, 1 - yes]
        )

    def of_totals(self, totals: Array) -> Array:
        of_yes, of_no, whole, yes, no = np.moveaxis(totals, -1, 0)
        return _ratio(of_yes, yes) + _ratio(of_no, no) + _ratio(whole, yes + no)

    def by_example(self, counts: Array) -> Array:
        """The share of the other side's examples that it is rightly ordered against."""
        placed = np.full(len(counts), 0.5)
        for own, scores in ((counts[:, 1] == 1, counts[:, 0]), (counts[:, 1] == 0, -counts[:, 0])):
            others = np.sort(scores[~own])
            below = sum(others.searchsorted(scores[own], side) for side in ("left", "right")) / 2
            placed[own] = _ratio(below, len(others), 0.5)
        return placed


def _ranks(counts: Array) -> Array:
    """From -0.5 to 0.5. A constant column has exactly 0."""
    from scipy.stats import rankdata

    return np.asarray((rankdata(counts, axis=0) - (len(counts) + 1) / 2) / len(counts))


def _ratio(numerator: ArrayLike, denominator: ArrayLike, otherwise: float = 0) -> Array:
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.where(np.less_equal(denominator, 0), otherwise, np.divide(numerator, denominator))

"""What partial curves say, as one score for each trial."""

import numpy as np
from numpy.typing import NDArray

from tunestream.search.dimensions import Array

Mask = NDArray[np.bool_]


def ranks(values: Array) -> Array:
    """From 0. Equal values share the mean of their ranks."""
    order = values.argsort()
    ordered, ranked = values[order], np.empty(len(values))
    ranked[order] = (ordered.searchsorted(ordered) + ordered.searchsorted(ordered, "right") - 1) / 2
    return ranked


def normal_scores(values: Array) -> Array:
    """Ranks spread like a standard normal, by Tukey's approximation of its quantiles."""
    share = (ranks(values) + 0.5) / len(values)
    return np.asarray(4.91 * (share**0.14 - (1 - share) ** 0.14))


def rank_correlation(first: Array, second: Array) -> float:
    a, b = (ranks(values) - (len(values) - 1) / 2 for values in (first, second))
    return float(a @ b) / max(float(np.sqrt((a @ a) * (b @ b))), 1e-12)


def scores(values: Array, dead: Mask) -> Array:
    """How good each trial looks, whatever rung it has reached. Lower is better, and NaN is unknown.

    Values on different rungs can't be compared, and those on a high rung come from good trials alone.
    So the lowest rung hands out scores, and the trials on each higher rung swap theirs into their new order.
    """
    scored = np.full(len(values), np.nan)
    for column in values.T:
        here = ~np.isnan(column)
        if not here.any():
            continue
        both = here & ~np.isnan(scored)
        if both.sum() < min(2, here.sum()):
            here |= dead
            scored[here] = normal_scores(np.where(np.isnan(column), np.inf, column)[here])
            continue
        # Trials that tied lower down hold equal scores, which must be able to part here.
        order = ranks(column[both])
        nudge = 1e-9 * (order - (len(order) - 1) / 2)
        scored[both] = np.interp(order, np.arange(len(order)), np.sort(scored[both])) + nudge
        if (skipped := here & ~both).any():
            scored[skipped] = np.interp(column[skipped], np.sort(column[both]), np.sort(scored[both]))
    scored[dead] = np.fmax.reduce(scored, initial=1.5)
    return scored


def twins(values: Array, rung: int, went_on: Mask) -> Mask:
    """The trials that repeat, to the last digit, the value of one that went on from this rung.

    They differ only in what has no effect, so training them teaches nothing new.
    That is not so for a coarse metric such as accuracy, whose ties give themselves away by parting later.
    """
    ahead = np.sort(values[went_on, rung])
    if not len(ahead):
        return np.zeros(len(values), bool)
    column = values[:, rung]
    tied: Mask = (ahead.take(ahead.searchsorted(column), mode="clip") == column) & ~went_on
    return tied if tied.any() and _ties_hold(values) else np.zeros(len(values), bool)


def _ties_hold(values: Array) -> bool:
    held = parted = 0
    for rung in range(values.shape[1] - 1):
        pairs = values[~np.isnan(values[:, rung + 1]), rung : rung + 2]
        same = np.diff(pairs[np.lexsort(pairs.T[::-1])], axis=0) == 0
        held, parted = held + same.all(1).sum(), parted + (same[:, 0] & ~same[:, 1]).sum()
    return parted <= held

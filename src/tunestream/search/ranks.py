"""One rank-based score for each trial, from learning curves of unequal lengths."""

import numpy as np
from numpy.typing import NDArray

from tunestream.search.dimensions import Array

Mask = NDArray[np.bool_]


def ranks(values: Array) -> Array:
    """From 0. Equal values share the mean of their ranks."""
    from scipy.stats import rankdata  # Slow to import, so not until a study ranks trials.

    return np.asarray(rankdata(values) - 1, float)


def normal_scores(values: Array) -> Array:
    """Ranks spread like a standard normal, by Tukey's approximation of its quantiles.

    The exact quantiles (`scipy.stats.norm.ppf`) would change which trials a seeded study picks.
    """
    share = (ranks(values) + 0.5) / len(values)
    return np.asarray(4.91 * (share**0.14 - (1 - share) ** 0.14))


def rank_correlation(first: Array, second: Array) -> float:
    """Spearman's, or 0 where either side is constant."""
    from scipy.stats import spearmanr

    if (first == first[0]).all() or (second == second[0]).all():
        return 0.0
    # With few trials it can equal a threshold exactly, and rounding error must not decide the comparison.
    return round(float(spearmanr(first, second).statistic), 12)


def scores(values: Array, failed: Mask) -> Array:
    """How good each trial looks, whatever rung it has reached. Lower is better, and NaN is unknown.

    Values on different rungs can't be compared, and those on a high rung come from good trials alone.
    So ranks on the lowest rung give the scores, and each higher rung reassigns them among its own trials.
    """
    scored = np.full(len(values), np.nan)
    for column in values.T:
        here = ~np.isnan(column)
        if not here.any():
            continue
        both = here & ~np.isnan(scored)
        if both.sum() < min(2, here.sum()):
            here |= failed
            scored[here] = normal_scores(np.where(np.isnan(column), np.inf, column)[here])
            continue
        # Trials that tied on a lower rung hold equal scores. The nudge lets this rung break the tie.
        order = ranks(column[both])
        nudge = 1e-9 * (order - (len(order) - 1) / 2)
        scored[both] = np.interp(order, np.arange(len(order)), np.sort(scored[both])) + nudge
        if (skipped := here & ~both).any():
            scored[skipped] = np.interp(column[skipped], np.sort(column[both]), np.sort(scored[both]))
    scored[failed] = np.fmax.reduce(scored, initial=1.5)
    return scored


def duplicates(values: Array, rung: int, promoted: Mask) -> Mask:
    """The trials whose value exactly equals that of a trial already promoted from this rung.

    They differ only in what has no effect, so training them teaches nothing new.
    None counts as one if tied trials mostly differ later, as with a coarse metric such as accuracy.
    """
    ahead = np.sort(values[promoted, rung])
    if not len(ahead):
        return np.zeros(len(values), bool)
    column = values[:, rung]
    tied: Mask = (ahead.take(ahead.searchsorted(column), mode="clip") == column) & ~promoted
    return tied if tied.any() and _ties_persist(values) else np.zeros(len(values), bool)


def _ties_persist(values: Array) -> bool:
    held = parted = 0
    for rung in range(values.shape[1] - 1):
        pairs = values[~np.isnan(values[:, rung + 1]), rung : rung + 2]
        same = np.diff(pairs[np.lexsort(pairs.T[::-1])], axis=0) == 0
        held, parted = held + same.all(1).sum(), parted + (same[:, 0] & ~same[:, 1]).sum()
    return parted <= held

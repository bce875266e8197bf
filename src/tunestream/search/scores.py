"""A metric's values as the model sees them: lower is better, and the spread is about 1."""

import numpy as np

from tunestream.search.dimensions import Array

_SPREAD_ADDED = 0.3
"""The variance that a rung adds to the scores of the trials that reach it."""
_ENOUGH_TO_RANK = 24
"""From this many scores on, their ranks tell good regions apart better than their sizes do."""


def scores_of(values: Array, *, everywhere: bool) -> Array:
    """A column for each rung. The trials that reach a higher one keep the mean that they had below."""
    scores = np.full(values.shape, np.nan)
    for rung, column in enumerate(values.T):
        if len(rows := np.flatnonzero(~np.isnan(column))):
            found = compressed(column[rows], everywhere=everywhere)
            found = (found - found.mean()) / max(found.std(), 1e-9)
            below = scores[rows, rung - 1]
            if rung and len(below := below[~np.isnan(below)]):
                found = below.mean() + found * np.sqrt(below.var() + _SPREAD_ADDED)
            scores[rows, rung] = found
    return scores


def compressed(values: Array, *, everywhere: bool, typical: float = 0.0) -> Array:
    """The distance behind the best, on a scale that keeps very bad or failed trials from hiding the rest.

    It is linear up to a knee, then logarithmic, then flat. Among short trials only the good ones matter.
    To locate an optimum, or to say what mattered, the model needs the shape of the surface `everywhere`.
    """
    if not everywhere and len(values) >= _ENOUGH_TO_RANK:
        ranks = sum(np.searchsorted(np.sort(values), values, side) for side in ("left", "right")) / 2
        return np.asarray(np.log(np.minimum((ranks + 0.5) / (len(values) + 1), 0.4) + 0.05))
    knee, cap = (5, 50) if everywhere else (0.5, 1.3)
    finite = np.sort(values[np.isfinite(values)])
    best = finite[0] if len(finite) else 0.0
    behind = finite[finite > best] - best
    median, worst = (max(typical, behind[len(behind) // 2]), behind[-1]) if len(behind) else (1.0, 0.0)
    return np.asarray(
        np.log1p(np.minimum(values - best, min(worst + median, cap * median)) / (knee * median))
    )


def most_informative(scores: Array, limit: int) -> np.ndarray:
    """The rows to fit, with about `limit` scores: those that got furthest, and a spread of the rest."""
    counts = (~np.isnan(scores)).sum(1)
    if counts.sum() <= limit:
        return np.flatnonzero(counts)
    highest = ((~np.isnan(scores)) * np.arange(scores.shape[1])).max(1)
    order = np.lexsort((scores[np.arange(len(scores)), highest], -highest, counts == 0))[: (counts > 0).sum()]
    head = order[np.cumsum(counts[order]) <= 0.7 * limit]
    rest = order[len(head) :]
    every = int(np.ceil(counts[rest].sum() / (limit - counts[head].sum())))
    return np.concatenate([head, rest[::every]])

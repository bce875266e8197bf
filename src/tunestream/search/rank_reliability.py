"""How well the ranks on an early rung predict those on later rungs."""

from dataclasses import dataclass

import numpy as np

from tunestream.search.dimensions import Array
from tunestream.search.ranks import Mask, rank_correlation

DESIGN_SIZE = 16
"""The number of initial trials. They are spread evenly over the space, so they are an unbiased sample."""


def pilot_rung_agrees(values: Array, failed: Mask) -> bool:
    """Whether the pilot rung and the first rung rank the initial trials alike. Those pause on both."""
    pairs = np.where(failed[:DESIGN_SIZE, None], np.inf, values[:DESIGN_SIZE, :2])
    pairs = pairs[~np.isnan(pairs).any(1)]
    return len(pairs) >= DESIGN_SIZE - 2 and rank_correlation(*pairs.T) > 0.7


@dataclass(frozen=True)
class RankCheck:
    """How the trials that looked poor on an early rung fared later, against those that looked good."""

    checked: int = 0
    """How many of each kind, at least, have a later value."""
    inversion_rate: float = 0.0
    """The share of pairs in which the poor one won: 0 where early ranks hold, 0.5 where they are chance."""
    gap: float = 1.0
    """How much of their early distance behind the good ones is left."""

    @property
    def misleads(self) -> bool:
        return (self.checked >= 3 and self.inversion_rate >= 0.4) or (
            self.checked == 2 and self.inversion_rate > 0.6
        )


def good_and_poor(early: Array) -> tuple[Mask, Mask]:
    """The best third and the worse half. The initial trials set the cut-offs, as later ones are biased."""
    known = np.sort(early[~np.isnan(early)][:DESIGN_SIZE])
    if len(known) < 4:
        return np.zeros(len(early), bool), np.zeros(len(early), bool)
    return early <= known[len(known) // 3], early > known[(len(known) - 1) // 2]


def check_ranks(early: Array, late: Array) -> RankCheck:
    good, poor = (half & ~np.isnan(late) for half in good_and_poor(early))
    if not poor.any() or not good.any():
        return RankCheck()
    inversion_rate = 1 - np.sort(late[good]).searchsorted(late[poor], "right").mean() / good.sum()
    before, after = (_median(values[poor]) - _median(values[good]) for values in (early, late))
    return RankCheck(int(min(poor.sum(), good.sum())), float(inversion_rate), after / before)


def lowest_reliable_rung(values: Array, rung: int) -> int:
    """From `rung` up, the first whose order no later rung has overturned."""
    filled = np.flatnonzero([np.count_nonzero(column == column) >= 4 for column in values.T])
    while True:
        checks = (check_ranks(values[:, rung], values[:, later]) for later in filled if later > rung)
        if not any(found.misleads for found in checks):
            return rung
        rung += 1


def curves_may_cross(values: Array, early: int, rung: int) -> bool:
    """Whether there are signs, up to `rung`, that the trials which started slowly will end ahead."""
    for later in (rung, rung - 1):
        if later > early and (found := check_ranks(values[:, early], values[:, later])).checked:
            if found.inversion_rate > 0.3 or (found.gap < 0.25 and _have_stalled(values, early, later)):
                return True
            if later == rung:
                return False
    both = ~np.isnan(values[:, early] + values[:, rung])
    if both.sum() > 3 and rank_correlation(values[both, early], values[both, rung]) < -0.5:
        return True
    return _have_stalled(values, early, rung) or _have_stalled(values, early, rung - 1)


def _have_stalled(values: Array, early: int, rung: int) -> bool:
    """The early leaders have stopped improving, or overfit, so the others have time to catch up."""
    if rung < early + 2:
        return False
    curves = values[good_and_poor(values[:, early])[0]][:, [early, rung - 1, rung]]
    first, before, now = curves[~np.isnan(curves).any(1)].T
    return len(now) >= 2 and _median(before - now) < 0.1 * _median(first - before)


def _median(values: Array) -> float:
    ordered = np.sort(values)  # np.median spends most of its time on checks, at these sizes.
    return float(ordered[len(values) // 2] + ordered[(len(values) - 1) // 2]) / 2

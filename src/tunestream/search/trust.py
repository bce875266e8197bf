"""How far the order of trials on an early rung can be trusted."""

from dataclasses import dataclass

import numpy as np

from tunestream.search.dimensions import Array
from tunestream.search.ranks import Mask, rank_correlation

DESIGN_SIZE = 16
"""The first trials, which are spread evenly and so are a fair sample."""


def glance_holds(values: Array, dead: Mask) -> bool:
    """Whether the two lowest rungs agree on the first trials, which all pause on both."""
    pairs = np.where(dead[:DESIGN_SIZE, None], np.inf, values[:DESIGN_SIZE, :2])
    pairs = pairs[~np.isnan(pairs).any(1)]
    return len(pairs) >= DESIGN_SIZE - 2 and rank_correlation(*pairs.T) > 0.7


@dataclass(frozen=True)
class Audit:
    """How the trials that looked poor on an early rung fared later, against those that looked good."""

    checked: int = 0
    """How many of each kind, at least, have a later value."""
    upsets: float = 0.0
    """The share of pairs in which the poor one won: 0 where early ranks hold, 0.5 where they are chance."""
    gap: float = 1.0
    """How much of their early distance behind the good ones is left."""

    @property
    def misleads(self) -> bool:
        return (self.checked >= 3 and self.upsets >= 0.4) or (self.checked == 2 and self.upsets > 0.6)


def halves(early: Array) -> tuple[Mask, Mask]:
    """The good and the poor, by the standard of the first trials: later ones were chosen to look good."""
    known = np.sort(early[~np.isnan(early)][:DESIGN_SIZE])
    if len(known) < 4:
        return np.zeros(len(early), bool), np.zeros(len(early), bool)
    return early <= known[len(known) // 3], early > known[(len(known) - 1) // 2]


def audit(early: Array, late: Array) -> Audit:
    good, poor = (half & ~np.isnan(late) for half in halves(early))
    if not poor.any() or not good.any():
        return Audit()
    upsets = 1 - np.sort(late[good]).searchsorted(late[poor], "right").mean() / good.sum()
    before, after = (_median(values[poor]) - _median(values[good]) for values in (early, late))
    return Audit(int(min(poor.sum(), good.sum())), float(upsets), after / before)


def lowest_sound_rung(values: Array, rung: int) -> int:
    """From `rung` up, the first whose order no later rung has overturned."""
    filled = np.flatnonzero([np.count_nonzero(column == column) >= 4 for column in values.T])
    while True:
        audits = (audit(values[:, rung], values[:, later]) for later in filled if later > rung)
        if not any(found.misleads for found in audits):
            return rung
        rung += 1


def is_in_doubt(values: Array, early: int, rung: int) -> bool:
    """Whether there are signs, up to `rung`, that the trials which started slowly will end ahead."""
    for later in (rung, rung - 1):
        if later > early and (found := audit(values[:, early], values[:, later])).checked:
            if found.upsets > 0.3 or (found.gap < 0.25 and _have_stalled(values, early, later)):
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
    curves = values[halves(values[:, early])[0]][:, [early, rung - 1, rung]]
    first, before, now = curves[~np.isnan(curves).any(1)].T
    return len(now) >= 2 and _median(before - now) < 0.1 * _median(first - before)


def _median(values: Array) -> float:
    ordered = np.sort(values)  # np.median spends most of its time on checks, at these sizes.
    return float(ordered[len(values) // 2] + ordered[(len(values) - 1) // 2]) / 2

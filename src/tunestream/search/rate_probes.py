"""The sampler where only the learning rate is searched: it brackets the best rate, rung by rung."""

import math

import numpy as np

from tunestream.search.dimensions import Array, Range
from tunestream.search.history import Params
from tunestream.search.history_table import HistoryTable, Mask
from tunestream.search.sampler import Sampler

_FACTOR = 3
_NEAR = 1.5
"""Rates that differ by less than this factor are tried only where the budget has no other use."""
_LEVELLED_OFF = 0.15
"""A run has levelled off if it made less of its gain than this after the first rung."""


class RateSampler(Sampler):
    share = 0.3

    def sample(self, history: HistoryTable) -> Params | None:
        name, rates, ceiling = str(self.branch.rate), self._rates(history), self._levelled_off(history)
        dimension = self.space.dimensions[name]
        assert isinstance(dimension, Range)
        short, full = (self._around_the_best(history, rung) for rung in (history.first, history.top))
        wanted = [(rate, _NEAR) for rate in ([*short, *full] if ceiling == math.inf else [ceiling / _FACTOR])]
        can_train_on = history.fidelity.max_steps > history.rungs[-1]
        if not can_train_on and not (history.running | history.paused & ~self.ruled_out(history)).any():
            wanted += [(rate, 1) for rate in full]
        for rate, gap in wanted:
            rate = dimension.nearest(float(f"{rate:.2g}"))
            if (abs(np.log(rate / rates)) > math.log(gap)).all():
                return self.space.complete({name: rate})
        return None

    def ruled_out(self, history: HistoryTable) -> Mask:
        """A longer run favours a lower rate.

        So a rate that did no better than a lower one is out, and so are those above it, unless they lead.
        So is a probe below a full run that was too slow.
        """
        rates, values = self._rates(history), history.values
        final = np.nan_to_num(values[:, -1], nan=np.inf, posinf=np.inf)
        beats = (values[:, None] < values).any(2) | (values[:, None, -1] == values[:, -1])
        is_out = rates >= rates[((rates[:, None] < rates) & beats).any(0)].min(initial=np.inf)
        leads = (values < final.min(initial=np.inf)).any(1)
        if np.isfinite(final).any():
            leads[best := final.argmin()] = True
            below = rates[np.isfinite(final) & (final > final[best]) & (rates < rates[best])]
            is_out |= history.paused & (rates < below.max(initial=0))
        return np.asarray(is_out & ~leads | (rates >= self._levelled_off(history)))

    def _rates(self, history: HistoryTable) -> Array:
        return np.array([trial.params[str(self.branch.rate)] for trial in history.trials], float)

    def _around_the_best(self, history: HistoryTable, rung: int) -> list[float]:
        """Step from the best rate by a factor until it has a worse one on each side, then halve the gaps."""
        losses = np.where(
            history.breached[:, rung] | history.diverged.any(1), np.inf, history.values[:, rung]
        )
        known = {
            rate: loss for rate, loss in zip(self._rates(history), losses, strict=True) if not np.isnan(loss)
        }
        known = known or {self._rates(history)[0]: 0.0}
        if known[best := min(known, key=known.__getitem__)] == np.inf:
            return [min(known) / _FACTOR]
        above = min((rate for rate in known if rate > best), default=None)
        below = max((rate for rate in known if rate < best), default=None)
        sides = sorted(filter(None, (below, above)), key=known.__getitem__)[: 2 if rung == history.top else 1]
        steps = [best * _FACTOR] * (above is None) + [best / _FACTOR] * (below is None)
        return steps + [math.sqrt(best * side) for side in sides]

    def _levelled_off(self, history: HistoryTable) -> float:
        """The best full run's rate, if it levelled off and no lower rate has had one. Else infinity."""
        rates, final, untrained = self._rates(history), history.values[:, -1], self.branch.untrained
        if untrained is None or not np.isfinite(final).any():
            return math.inf
        rate, early, end = (
            rates[best := np.nanargmin(final)],
            history.values[best, history.first],
            final[best],
        )
        lowest = self.space.dimensions[str(self.branch.rate)].decode(np.zeros(1))
        has_lower = (
            history.attempted[rates < rate] > history.rungs[history.first]
        ).any() or rate <= lowest * _NEAR
        return float(rate) if early - end < _LEVELLED_OFF * (untrained - end) and not has_lower else math.inf

"""The sampler for a learning rate and a few switches: it changes one of them at a time, rung by rung."""

import math

import numpy as np

from tunestream.search.dimensions import Array, Range
from tunestream.search.history import Params
from tunestream.search.history_table import HistoryTable, Mask
from tunestream.search.longer_runs import leader_of
from tunestream.search.sampler import Sampler

_FACTOR = 3
_NEAR = 1.5
"""Rates that differ by less than this factor are tried only where the budget has no other use."""
_AMPLE = 5
"""The budget has none while more runs than this are left, and more than half of it."""
_LEVELLED_OFF = 0.15
"""A run has levelled off if it made less of its gain than this after the first rung."""
_SLOW_START = 0.75
"""A slow starter gains more in its third run than this share of what it gained in its second."""


class ProbeSampler(Sampler):
    """Trials that differ only in their rate lie on one line."""

    share = 0.3

    def sample(self, history: HistoryTable) -> Params | None:
        rates, ceiling = self._rates(history), self._levelled_off(history)
        early, final = (self._best(history, rung) for rung in (history.first, history.top))
        short, full = (
            self._around(history, *each) for each in ((early, history.first), (final, history.top))
        )
        rivals = [*short, *full] if ceiling == math.inf else [self._at(history, final, ceiling / _FACTOR)]
        wanted = [(params, _NEAR) for params in (*rivals, *self._switched(history.trials[final].params))]
        if history.fidelity.max_steps > history.rungs[-1]:
            has_room = history.budget.left > history.budget.total / 2 > _AMPLE * history.rungs[-1]
        else:
            has_room = not (history.running | history.paused & ~self.ruled_out(history)).any()
        for params, gap in [*wanted, *((params, 1.1) for params in full if has_room)]:
            distances = abs(np.log(params[str(self.branch.rate)] / rates[self._line(history, params)]))
            if (distances > math.log(gap)).all():
                return params
        return self.untried(history) if has_room else None

    def _switched(self, params: Params) -> list[Params]:
        """With each switch in turn moved from its default."""
        switches = {name: self.space.dimensions[name] for name in self._switches}
        return [
            params | {name: v}
            for name, each in switches.items()
            for v in each.values or ()
            if v != each.prior
        ]

    @property
    def _switches(self) -> list[str]:
        return [
            name for name, each in self.space.dimensions.items() if each.width and name != self.branch.rate
        ]

    def _line(self, history: HistoryTable, params: Params) -> Mask:
        switches = self._switches
        return np.array(
            [all(t.params[name] == params[name] for name in switches) for t in history.trials], bool
        )

    def ruled_out(self, history: HistoryTable) -> Mask:
        """A longer run favours a lower rate.

        So a rate that did no better than a lower one of its line is out, and so are those above it, unless
        they lead. So is a probe below a full run that was too slow.
        """
        rates, values = self._rates(history), history.values
        if not len(history):
            return np.zeros(0, bool)
        same = np.array([self._line(history, trial.params) for trial in history.trials])
        final = np.nan_to_num(values[:, -1], nan=np.inf, posinf=np.inf)
        beats = (values[:, None] < values).any(2) | (values[:, None, -1] == values[:, -1])
        is_beaten = (same & (rates[:, None] < rates) & beats).any(0)
        is_out = (same & is_beaten[:, None] & (rates[:, None] <= rates)).any(0)
        leads = (values < final.min()).any(1)
        if np.isfinite(final).any():
            leads[best := final.argmin()] = True
            below = rates[same[best] & np.isfinite(final) & (final > final[best]) & (rates < rates[best])]
            is_out |= same[best] & history.paused & (rates < below.max(initial=0))
            return np.asarray(is_out & ~leads | same[best] & (rates >= self._levelled_off(history)))
        return np.asarray(is_out & ~leads)

    def to_finish(self, history: HistoryTable) -> list[Params]:
        """Also the next higher rate of a slow starter, of whose rate the probes could tell nothing.

        That takes a budget in which both can have three runs, or the newcomer could not catch up.
        """
        wanted, steps = super().to_finish(history), history.rungs[-1]
        if not (leader := leader_of(history.trials)) or history.budget.total < 2 * 3 * steps:
            return wanted
        first, second, third = (dict(leader.curve).get(runs * steps, math.nan) for runs in (1, 2, 3))
        if second - third > _SLOW_START * (first - second) > 0:
            wanted.append(
                self._at(
                    history, history.trials.index(leader), leader.params[str(self.branch.rate)] * _FACTOR
                )
            )
        return wanted

    def _rates(self, history: HistoryTable) -> Array:
        return np.array([trial.params[str(self.branch.rate)] for trial in history.trials], float)

    def _losses(self, history: HistoryTable, rung: int) -> Array:
        return np.where(history.breached[:, rung] | history.diverged.any(1), np.inf, history.values[:, rung])

    def _best(self, history: HistoryTable, rung: int) -> int:
        return int(np.nan_to_num(self._losses(history, rung), nan=np.inf, posinf=np.inf).argmin())

    def _at(self, history: HistoryTable, row: int, rate: float) -> Params:
        """That trial's configuration at another rate."""
        params, dimension = history.trials[row].params, self.space.dimensions[name := str(self.branch.rate)]
        return (
            params | {name: dimension.nearest(float(f"{rate:.2g}"))}
            if isinstance(dimension, Range)
            else params
        )

    def _around(self, history: HistoryTable, row: int, rung: int) -> list[Params]:
        """Step from the best rate by a factor until it has a worse one on each side, then halve the gaps."""
        rates, losses = self._rates(history), self._losses(history, rung)
        scored = self._line(history, history.trials[row].params) & ~np.isnan(losses)
        known = dict(zip(rates[scored], losses[scored], strict=True)) or {rates[row]: 0.0}
        if known[best := min(known, key=known.__getitem__)] == np.inf:
            return [self._at(history, row, min(known) / _FACTOR)]
        above = min((rate for rate in known if rate > best), default=None)
        below = max((rate for rate in known if rate < best), default=None)
        sides = sorted(filter(None, (below, above)), key=known.__getitem__)[: 2 if rung == history.top else 1]
        steps = [best * _FACTOR] * (above is None) + [best / _FACTOR] * (below is None)
        return [self._at(history, row, rate) for rate in steps + [math.sqrt(best * side) for side in sides]]

    def _levelled_off(self, history: HistoryTable) -> float:
        """The best full run's rate, if it levelled off and no lower rate has had one. Else infinity."""
        rates, final, untrained = self._rates(history), history.values[:, -1], self.branch.untrained
        if untrained is None or not np.isfinite(final).any():
            return math.inf
        rate = rates[best := int(np.nanargmin(final))]
        early, end = history.values[best, history.first], final[best]
        lower = self._line(history, history.trials[best].params) & (rates < rate)
        lowest = self._at(history, best, rate / _FACTOR)[str(self.branch.rate)]
        has_lower = (history.attempted[lower] > history.rungs[history.first]).any() or rate <= lowest * _NEAR
        return float(rate) if early - end < _LEVELLED_OFF * (untrained - end) and not has_lower else math.inf

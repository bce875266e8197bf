"""Find the learning rate with a few short runs, where nothing else is searched."""

import math
from collections.abc import Iterable, Sequence

from tunestream.search.dimensions import Range
from tunestream.search.history import Segment, StepBudget, TrialHistory
from tunestream.search.space import Space

_FACTOR = 3
_NEAREST = 1.5
"""Rates closer than this factor differ by little more than noise."""
_LENGTH = 0.15
"""Of a full run."""
_SHARE = 0.35
"""Of what the budget holds beyond the default's run. Probes that keep gaining may take half."""
_LEVELLED = 0.15
"""A run that makes less of its gain than this after the length of a probe has levelled off."""


class RateProbes:
    """The default runs first. Probes then step from its rate by a factor until the best is bracketed.

    A short run favours a rate that is too high. So a lower one also gets a full run: at once if the best
    run has levelled off, and otherwise if the budget has room for it.
    """

    def __init__(self, space: Space, name: str, steps: int, untrained: float | None) -> None:
        self._space, self._name, self._steps, self._untrained = space, name, steps, untrained
        self.length = max(1, round(_LENGTH * steps))

    def decide(self, trials: Sequence[TrialHistory], budget: StepBudget) -> Segment | None:
        steps, probe, pause = self._steps, self.length, budget.charged_pause
        spare = budget.total - steps - 2 * pause
        if not trials:
            stop = probe if probe + pause <= _SHARE * spare else steps
            return Segment(0, self._space.complete({}), 0, stop)
        if any(trial.running_to for trial in trials):
            return None
        if (default := trials[0]).state == "paused":
            start = default.step if default.resumable else 0
            return Segment(0, default.params, start, steps) if steps - start <= budget.left or pause else None
        if probe not in dict(default.curve):
            return None
        best = min((t for t in trials if t.state == "finished"), key=lambda trial: trial.key)
        lower = self._lower_run(best, trials)
        if lower and self._has_levelled_off(best) and (room := int(budget.left - pause)) >= steps / 2:
            return Segment(lower.trial, lower.params, lower.start, min(steps, lower.start + room))
        spent = sum(
            trial.step + pause * len(trial.curve) for trial in trials if trial.params != default.params
        )
        if segment := self._next_probe(trials, spent + probe + pause, spare):
            return segment if probe + pause <= budget.left else None
        cost = steps - lower.start + pause if lower else math.inf
        return lower if spent + cost <= _SHARE * spare and cost <= budget.left else None

    def unsettled(self, trials: Sequence[TrialHistory]) -> list[TrialHistory]:
        """The paused trials whose rate no finished one is near."""
        finished = [trial for trial in trials if trial.state == "finished"]
        return [t for t in trials if t.state == "paused" and self._is_apart(self._rate(t), finished)]

    def _rate(self, trial: TrialHistory) -> float:
        return float(trial.params[self._name])

    def _is_apart(self, rate: float, trials: Iterable[TrialHistory]) -> bool:
        return all(abs(math.log(rate / self._rate(trial))) > math.log(_NEAREST) for trial in trials)

    def _new(self, rates: Iterable[float], trials: Sequence[TrialHistory], stop: int) -> Segment | None:
        """A trial at the first of these rates that lies apart from all others, within the range."""
        dimension = self._space.dimensions[self._name]
        assert isinstance(dimension, Range)
        for rate in (dimension.nearest(float(f"{rate:.2g}")) for rate in rates):
            if self._is_apart(rate, trials):
                return Segment(len(trials), self._space.complete({self._name: rate}), 0, stop)
        return None

    def _next_probe(self, trials: Sequence[TrialHistory], cost: float, spare: float) -> Segment | None:
        """`cost` is that of all the trials but the default, with this one."""
        probed = (t for t in trials if self.length in dict(t.curve) or t.state in ("diverged", "failed"))
        values = {self._rate(trial): trial.key_at(self.length) for trial in probed}
        prior = self._rate(trials[0])
        best = min(values, key=lambda rate: (values[rate], abs(math.log(rate / prior))))
        above = min((rate for rate in values if rate > best), default=None)
        below = max((rate for rate in values if rate < best), default=None)
        keeps_gaining = best != prior and None in (above, below)
        if cost > (0.5 if keeps_gaining else _SHARE) * spare:
            return None
        wanted = [best * _FACTOR] * (above is None) + [best / _FACTOR] * (below is None)
        if sides := [side for side in (above, below) if side]:  # Once bracketed, halve the better gap.
            wanted.append(math.sqrt(best * min(sides, key=values.__getitem__)))
        return self._new(wanted, trials, self.length)

    def _lower_run(self, best: TrialHistory, trials: Sequence[TrialHistory]) -> Segment | None:
        """A full run at the next rate below the best one's, unless a lower rate has had one."""
        below = [trial for trial in trials if self._rate(trial) * _NEAREST < self._rate(best)]
        if any(trial.step > self.length for trial in below):
            return None
        if paused := [trial for trial in below if trial.state == "paused" and trial.resumable]:
            trial = max(paused, key=self._rate)
            return Segment(trial.number, trial.params, trial.step, self._steps)
        return self._new([self._rate(best) / _FACTOR], trials, self._steps)

    def _has_levelled_off(self, trial: TrialHistory) -> bool:
        early, end = dict(trial.curve).get(self.length), trial.curve[-1][1]
        if early is None or self._untrained is None:
            return False
        if trial.breaches:  # It has gone as far as the guard allows, unless it has come back within it.
            return trial.step in trial.breaches
        return end >= self._untrained or early - end < _LEVELLED * (self._untrained - end)

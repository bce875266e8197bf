"""Find the learning rate with a few short runs, where nothing else is searched."""

import math
from collections.abc import Sequence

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


class RateProbes:
    """The default runs first. Probes then step from its rate by a factor until the best is bracketed."""

    def __init__(self, space: Space, name: str, steps: int) -> None:
        self._space, self._name, self._steps = space, name, steps
        self._probe = max(1, round(_LENGTH * steps))

    def decide(self, trials: Sequence[TrialHistory], budget: StepBudget) -> Segment | None:
        steps, probe, pause = self._steps, self._probe, budget.charged_pause
        spare = budget.total - steps - 2 * pause
        if not trials:
            stop = probe if probe + pause <= _SHARE * spare else steps
            return Segment(0, self._space.complete({}), 0, stop)
        if (default := trials[0]).state == "paused" and default.running_to is None:
            start = default.step if default.resumable else 0
            return Segment(0, default.params, start, steps) if steps - start <= budget.left or pause else None
        probed = (t for t in trials if probe in dict(t.curve) or t.state in ("diverged", "failed"))
        values = {trial.params[self._name]: dict(trial.curve).get(probe, math.inf) for trial in probed}
        prior = default.params[self._name]
        if probe not in dict(default.curve) or any(trial.running_to == probe for trial in trials):
            return None
        best = min(values, key=lambda rate: (values[rate], abs(math.log(rate / prior))))
        keeps_gaining = best != prior and best in (min(values), max(values))
        cost = len(values) * (probe + pause)
        if cost > (0.5 if keeps_gaining else _SHARE) * spare or probe + pause > budget.left:
            return None
        rate = self._next_rate(values, best, trials)
        return (
            None if rate is None else Segment(len(trials), self._space.complete({self._name: rate}), 0, probe)
        )

    def unsettled(self, trials: Sequence[TrialHistory]) -> list[TrialHistory]:
        """The paused trials whose rate no finished one is near."""
        finished = [
            trial for trial in trials if trial.state == "finished" or (trial.running_to or 0) > self._probe
        ]
        return [t for t in trials if t.state == "paused" and self._is_apart(t.params[self._name], finished)]

    def _is_apart(self, rate: float, trials: Sequence[TrialHistory]) -> bool:
        return all(abs(math.log(rate / trial.params[self._name])) > math.log(_NEAREST) for trial in trials)

    def _next_rate(
        self, values: dict[float, float], best: float, trials: Sequence[TrialHistory]
    ) -> float | None:
        dimension = self._space.dimensions[self._name]
        assert isinstance(dimension, Range)
        above = min((rate for rate in values if rate > best), default=None)
        below = max((rate for rate in values if rate < best), default=None)
        wanted = [best * _FACTOR] * (above is None) + [best / _FACTOR] * (below is None)
        # Once bracketed, halve the gap on the better side.
        if sides := [side for side in (above, below) if side]:
            wanted.append(math.sqrt(best * min(sides, key=values.__getitem__)))
        rates = (dimension.nearest(float(f"{rate:.2g}")) for rate in wanted)
        return next((rate for rate in rates if self._is_apart(rate, trials)), None)

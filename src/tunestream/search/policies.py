"""The policies by name."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tunestream.search.history import Allowance, Params, Segment, TrialHistory
from tunestream.search.space import Space


class Policy:
    """Random configurations, the better third of which go on at each pause."""

    def __init__(self, space: Space, steps: int, seed: int, first: Sequence[Params]) -> None:
        self.space, self.steps, self.seed = space, steps, seed
        default = space.default()
        self.first = [space.check(params) for params in ([] if default is None else [default]) + list(first)]

    def decide(self, trials: Sequence[TrialHistory], allowance: Allowance) -> Segment | None:
        pause = allowance.pause_cost * allowance.pauses_are_charged
        spare, mark = allowance.left - pause, max(1, self.steps // 5)
        paused = [trials[number] for number in reversed(least_promising(trials))]
        winners = sum(t.state == "finished" or t.running_to == self.steps for t in trials)
        full = spare < self.steps + mark + pause
        params = self._propose(trials)
        if paused and (full or params is None or 4 * winners < len(trials) - 3):
            trial = paused[0]
            start = trial.step if trial.resumable else 0
            if self.steps - start <= spare:
                return Segment(trial.number, trial.params, start, self.steps)
        whole = full or (not trials and self.space.default() is not None)
        if params is None or (trials and spare < self.steps):
            return None
        return Segment(len(trials), params, 0, self.steps if whole else mark)

    def _propose(self, trials: Sequence[TrialHistory]) -> Params | None:
        if len(trials) < len(self.first):
            given = self.first[len(trials)]
            centre = self.space.centre
            return self.space.build(
                lambda name, d: given.get(
                    name, (self.space.default() or {}).get(name, d.decode(centre[self.space.columns[name]]))
                )
            )
        rng = np.random.default_rng([self.seed, len(trials)])
        for point in self.space.spread(rng.random((200, self.space.width))):
            params = self.space.decode(point)
            if all(params != trial.params for trial in trials):
                return params
        return None


def make_policy(
    policy: Any,
    space: Space,
    *,
    steps: int,
    seed: int,
    first: Sequence[Params] = (),
    earlier: Sequence[TrialHistory] = (),
) -> Policy:
    return Policy(space, steps, seed, first)


def least_promising(trials: Sequence[TrialHistory]) -> list[int]:
    """The paused trials, least likely to be resumed first."""
    paused = [
        trial for trial in trials if trial.state == "paused" and trial.curve and trial.running_to is None
    ]
    return [trial.number for trial in sorted(paused, key=lambda trial: (trial.step, -trial.curve[-1][1]))]

"""Where trials pause, and how the budget is shared among those rungs."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from tunestream.search.history import StepBudget, TrialHistory

# The dearest pause that each ladder is for, and its rungs, both as shares of a run.
# Each keeps the pauses of a 10x study to about a fifth of its training, as far as that can be done.
_LADDERS = (
    (0.002, (0.02, 0.04, 0.1, 0.22, 0.47)),
    (0.01, (0.04, 0.1, 0.22, 0.47)),
    (0.022, (0.08, 0.22, 0.47)),
    (0.3, (0.15, 0.4)),
    (math.inf, (0.25,)),
)


@dataclass(frozen=True)
class Rungs:
    marks: tuple[int, ...]
    """The step of each rung. The last is the end of the run."""
    screen: int = 0
    """The rung on which new trials are compared. One below it is a glance, used if it proves true."""

    def cut_for(self, runs: float) -> "Rungs":
        """A few runs buy more as further short looks than as a late comparison of the two best."""
        *pauses, steps = self.marks
        kept = max(len(pauses) - (runs < 4.5) - (runs < 2.5), self.screen + 1)
        return Rungs((*pauses[:kept], steps), self.screen)


@lru_cache(maxsize=64)
def _ladder(steps: int, index: int) -> Rungs:
    if index == len(_LADDERS):
        return Rungs((steps,))
    marks = [max(1, round(share * steps)) for share in _LADDERS[index][1]]
    return Rungs(tuple(sorted({*marks, steps})), screen=int(index == 0 and marks[0] < marks[1]))


def ladder_for(steps: int, allowance: StepBudget, trials: Sequence[TrialHistory] = ()) -> Rungs:
    def at(pause_cost: float) -> Rungs:
        if allowance.pauses_are_charged and pause_cost > steps:
            # Stopping early would save less than half of a trial's time.
            return _ladder(steps, len(_LADDERS))
        return _ladder(steps, bisect_left([limit for limit, _ in _LADDERS], pause_cost / steps))

    # A measured cost wavers. A change of ladder makes trials hard to compare, so keep a near one.
    if allowance.pauses_are_charged and len(trials) > 1:
        stops = (trial.curve[0][0] if trial.curve else trial.running_to for trial in reversed(trials))
        stop = next(filter(None, stops), None)  # One that diverged at once never paused.
        for ladder in (at(allowance.pause_cost * factor) for factor in (1, 0.5, 2)):
            if stop == ladder.marks[0]:
                return ladder
    return at(allowance.pause_cost)


@dataclass(frozen=True)
class Stage:
    """The part of a study that brings trials to one rung: first paused ones, then new ones."""

    rung: int
    reserve: float
    """The steps that it leaves for later stages."""
    for_new: float
    promotions: int


@lru_cache(maxsize=8)
def plan_stages(ladder: Rungs, total: float, pause: float, finalists: int, width: int) -> tuple[Stage, ...]:
    """Planned backwards from the last stage, in whole segments, so that the remainder goes to screening."""
    marks, shares = ladder.marks, _shares(ladder, total, pause, width)
    stages, reserve = [], 0.0
    for rung in range(len(marks) - 1, ladder.screen, -1):
        last = rung == len(marks) - 1
        share = max(total - reserve, 0) * shares[rung] / sum(shares[: rung + 1])
        promotion = marks[rung] - marks[rung - 1] + pause
        whole = marks[rung] + pause * (rung + 1)
        for_new = whole * int(share * (0.55 if rung == ladder.screen + 1 and not last else 0.4) / whole)
        promotions = max(finalists if last else 2, round((share - for_new) / promotion))
        stages.append(Stage(rung, reserve, for_new, promotions))
        reserve += promotions * promotion + for_new
    return (Stage(ladder.screen, reserve, max(total - reserve, 0), 0), *reversed(stages))


def _shares(ladder: Rungs, total: float, pause: float, width: int) -> list[float]:
    """Of the budget, by rung."""
    marks = ladder.marks
    runs = max(total / (marks[-1] + pause), 1)
    # A small budget goes mostly to short looks. A large one would learn little from yet more of them.
    tilt = max(0.25 - 0.15 * math.log(runs / 10), -0.1)
    weights = [(mark + pause) ** -tilt * (rung >= ladder.screen) for rung, mark in enumerate(marks)]
    shares = [weight / sum(weights) for weight in weights]
    # Few parameters are soon mapped, and what that saves goes to full runs.
    enough = max(3.0 ** min(width, 20), 32, 3 * runs)
    for rung in range(ladder.screen, len(marks) - 1):
        cost = marks[rung] - (marks[rung - 1] if rung > ladder.screen else 0) + pause
        shares[rung] = min(shares[rung], enough * cost / (runs * (marks[-1] + pause)))
        enough *= 0.6
    return [*shares[:-1], 1 - sum(shares[:-1])]

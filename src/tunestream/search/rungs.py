"""Where trials pause, and how the budget is shared among those rungs."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from tunestream.search.history import StepBudget, TrialHistory

# (The highest cost of a pause, the milestones to use up to that cost), both as shares of a run.
# Each keeps the pauses of a 10x study to about a fifth of its training, as far as that can be done.
_SCHEDULES = (
    (0.002, (0.02, 0.04, 0.1, 0.22, 0.47)),
    (0.01, (0.04, 0.1, 0.22, 0.47)),
    (0.022, (0.08, 0.22, 0.47)),
    (0.3, (0.15, 0.4)),
    (math.inf, (0.25,)),
)


@dataclass(frozen=True)
class Rungs:
    milestones: tuple[int, ...]
    """The step of each rung. The last is the end of the run."""
    first: int = 0
    """The rung on which new trials are compared. A rung below it is a pilot, used only if the two agree."""

    def trimmed_for(self, runs: float) -> "Rungs":
        """Without the highest rungs if the budget is only a few `runs`: more short trials then gain more."""
        *pauses, steps = self.milestones
        kept = max(len(pauses) - (runs < 4.5) - (runs < 2.5), self.first + 1)
        return Rungs((*pauses[:kept], steps), self.first)


@lru_cache(maxsize=64)
def _rungs(steps: int, index: int) -> Rungs:
    if index == len(_SCHEDULES):
        return Rungs((steps,))
    milestones = [max(1, round(share * steps)) for share in _SCHEDULES[index][1]]
    return Rungs(tuple(sorted({*milestones, steps})), first=int(index == 0 and milestones[0] < milestones[1]))


def rungs_for(steps: int, budget: StepBudget, trials: Sequence[TrialHistory] = ()) -> Rungs:
    def at(pause_cost: float) -> Rungs:
        if budget.pauses_are_charged and pause_cost > steps:
            # Stopping early would save less than half of a trial's time.
            return _rungs(steps, len(_SCHEDULES))
        return _rungs(steps, bisect_left([limit for limit, _ in _SCHEDULES], pause_cost / steps))

    # A measured cost is noisy, and new rungs make trials hard to compare. So keep the rungs in use
    # while they suit a cost within a factor of two.
    if budget.pauses_are_charged and len(trials) > 1:
        stops = (trial.curve[0][0] if trial.curve else trial.running_to for trial in reversed(trials))
        stop = next(filter(None, stops), None)  # One that diverged at once never paused.
        for rungs in (at(budget.pause_cost * factor) for factor in (1, 0.5, 2)):
            if stop == rungs.milestones[0]:
                return rungs
    return at(budget.pause_cost)


@dataclass(frozen=True)
class Stage:
    """The part of a study that brings trials to one rung: first paused ones, then new ones."""

    rung: int
    reserve: float
    """The steps that it leaves for later stages."""
    for_new: float
    promotions: int


@lru_cache(maxsize=8)
def plan_stages(rungs: Rungs, total: float, pause: float, finalists: int, width: int) -> tuple[Stage, ...]:
    """Planned backwards from the last stage, in whole segments. The first stage gets the remainder."""
    milestones, shares = rungs.milestones, _shares(rungs, total, pause, width)
    stages, reserve = [], 0.0
    for rung in range(len(milestones) - 1, rungs.first, -1):
        last = rung == len(milestones) - 1
        share = max(total - reserve, 0) * shares[rung] / sum(shares[: rung + 1])
        promotion = milestones[rung] - milestones[rung - 1] + pause
        whole = milestones[rung] + pause * (rung + 1)
        for_new = whole * int(share * (0.55 if rung == rungs.first + 1 and not last else 0.4) / whole)
        promotions = max(finalists if last else 2, round((share - for_new) / promotion))
        stages.append(Stage(rung, reserve, for_new, promotions))
        reserve += promotions * promotion + for_new
    return (Stage(rungs.first, reserve, max(total - reserve, 0), 0), *reversed(stages))


def _shares(rungs: Rungs, total: float, pause: float, width: int) -> list[float]:
    """Each rung's share of the budget."""
    milestones = rungs.milestones
    runs = max(total / (milestones[-1] + pause), 1)
    # A small budget goes mostly to short trials. A large one would learn little from yet more of them.
    tilt = max(0.25 - 0.15 * math.log(runs / 10), -0.1)
    weights = [
        (milestone + pause) ** -tilt * (rung >= rungs.first) for rung, milestone in enumerate(milestones)
    ]
    shares = [weight / sum(weights) for weight in weights]
    # A small space needs few short trials, and what that saves goes to full runs.
    enough = max(3.0 ** min(width, 20), 32, 3 * runs)
    for rung in range(rungs.first, len(milestones) - 1):
        cost = milestones[rung] - (milestones[rung - 1] if rung > rungs.first else 0) + pause
        shares[rung] = min(shares[rung], enough * cost / (runs * (milestones[-1] + pause)))
        enough *= 0.6
    return [*shares[:-1], 1 - sum(shares[:-1])]

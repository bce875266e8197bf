"""Where trials pause, and how many of them each of those rungs gets."""

from collections.abc import Sequence
from itertools import accumulate, islice
from math import isclose

from tunestream.search.history import StepBudget, TrialHistory

_FIRST = 0.04
"""Of a full run."""
_FIRST_FOR_GOOD = 0.15
"""Before that, scores favour high learning rates and short warm-ups. A paused trial can wait that out."""


def milestones(steps: int) -> tuple[int, ...]:
    """The step of each rung, evenly spaced on a log scale. A single step says too little to rank by."""
    return _from(max(2 if steps >= 10 else 1, round(_FIRST * steps)), steps)


def _from(first: int, steps: int) -> tuple[int, ...]:
    return tuple(sorted({first, round((first * steps) ** 0.5), steps}))


def free_milestones(steps: int) -> tuple[int, ...]:
    """For a run that is scored at every step anyway, and is ended for good on a rung."""
    return _from(max(1, round(_FIRST_FOR_GOOD * steps)), steps)


def telling_milestones(steps: int, trials: Sequence[TrialHistory]) -> tuple[int, ...]:
    """Without those where the first trials all score alike, as when a script evaluates before it trains."""
    rungs = free_milestones(steps)
    while len(rungs) > 1:
        values = list(
            islice((value for trial in trials for step, value in trial.curve if step == rungs[0]), 8)
        )
        # Not equality: another batch size rounds the same model's loss differently.
        is_breached = any(rungs[0] in trial.breaches for trial in trials)
        if len(values) < 2 or is_breached or not isclose(min(values), max(values), rel_tol=1e-3):
            break
        rungs = rungs[1:]
    return rungs


def lowest_rung(rungs: Sequence[int], budget: StepBudget) -> int:
    """When evaluation is expensive, trials pause less often."""
    if budget.charged_pause > rungs[-1]:  # Stopping early would save less than half of a trial's time.
        return len(rungs) - 1
    if budget.restarts:  # Only a start costs, and a later rung would not spare it.
        return 0
    # A budget in runs doesn't pay for evaluations, so they must stay a small part of the time.
    return int(
        len(rungs) > 2 and budget.pause_cost > rungs[0] * (1.5 if budget.pauses_are_charged else 1 / 3)
    )


def quotas(
    costs: Sequence[float], shares: Sequence[float], reached: Sequence[int], left: float, finalists: int
) -> list[int]:
    """How many trials should reach each rung, so that the rungs' total costs come closest to `shares`.

    `costs` are those of bringing one trial up from the rung below. `reached` counts the trials that are
    there already, so a budget that was raised goes first to the rungs that have had too little.
    """
    found: list[int] = []
    for rung in reversed(range(len(costs))):
        spent = [costs[below] * reached[below] for below in range(rung + 1)]
        wanted = _water_level(spent, shares[: rung + 1], max(left, 0)) * shares[rung] / costs[rung]
        found.append(
            max(reached[rung], round(wanted) if rung else int(wanted + 1e-6), 0 if found else finalists)
        )
        left -= (found[-1] - reached[rung]) * costs[rung]
    return found[::-1]


def _water_level(spent: Sequence[float], shares: Sequence[float], left: float) -> float:
    """The total at which raising every rung to its share of it takes just `left`."""
    emptiest_first = sorted(zip(spent, shares, strict=True), key=lambda rung: rung[0] / rung[1])
    sums = (accumulate(column) for column in zip(*emptiest_first, strict=True))
    return float(min((left + amount) / share for amount, share in zip(*sums, strict=True)))

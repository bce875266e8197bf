"""The rungs above one full run: which trial trains on."""

import math
from collections.abc import Sequence, Set

import numpy as np

from tunestream.search.fidelity import Fidelity
from tunestream.search.history import Segment, StepBudget, TrialHistory


def leader_of(trials: Sequence[TrialHistory]) -> TrialHistory | None:
    return min((trial for trial in trials if trial.state == "finished"), key=lambda t: t.key, default=None)


def train_on(
    trials: Sequence[TrialHistory],
    ruled_out: Set[int],
    fidelity: Fidelity,
    budget: StepBudget,
    rival: TrialHistory | None,
) -> Segment | None:
    """The trial that would end best with all that is left goes on to its next multiple of a full run.

    Once the leader has stopped, `rival` comes before all others.
    """
    steps, longest = fidelity.steps, fidelity.max_steps
    if (leader := leader_of(trials)) is None:
        return None
    finished = (trial for trial in trials if trial.state == "finished")
    claimed = sum((longest - t.running_to) * fidelity.cost(t.params) for t in finished if t.running_to)
    to_beat, copied = (
        step_reaching(leader, leader.key[1]),
        [trial.params for trial in trials if trial.is_fork],
    )

    def reach(trial: TrialHistory) -> int:
        room = (budget.left - claimed) / fidelity.cost(trial.params) - budget.charged_pause
        return min(longest, trial.step + math.floor(room + 1e-6))

    free = [
        trial
        for trial in trials
        if trial.state == "finished" or (trial.state == "paused" and fidelity.keeps_best and trial.curve)
        if trial.resumable and not trial.stopped and trial.running_to is None and trial.step < reach(trial)
        if trial.key[0] <= leader.key[0] and (trial.is_fork or trial.params not in copied)
    ]
    able = [
        trial
        for trial in free
        if trial.number not in ruled_out or trial.step > steps
        if trial is leader or len(trial.curve) < 2 or _at_best(trial, reach(trial)) <= leader.key[1]
        # A slower start is often a lower rate, which may end better if it can train as long as the leader.
        if max(1, step_reaching(leader, trial.key[1]) / trial.step) * reach(trial) >= to_beat
    ]
    if rival and rival in free and rival.state == "finished" and (leader.stopped or leader.step >= longest):
        able = [rival]
    if not able:
        return None
    trial = min(able, key=lambda t: (t.key[0], _projected(t, leader, reach(t), steps), t is not leader))
    rung = min((trial.step // steps + 1) * steps, longest)
    stop = min(rung, reach(trial))
    is_worth_scoring = stop == rung or stop - trial.step >= max(steps / 10, budget.pause_cost / 2)
    return Segment(trial.number, trial.params, trial.step, stop) if is_worth_scoring else None


def _at_best(trial: TrialHistory, reach: int) -> float:
    """Its loss at step `reach`, if its curve does not flatten against the logarithm of the step."""
    (before, then), (step, loss) = trial.curve[-2:]
    return loss - (then - loss) * math.log(reach / step) / math.log(step / max(before, 1) + 1e-9)


def _projected(trial: TrialHistory, leader: TrialHistory, reach: int, steps: int) -> float:
    """Its loss at step `reach`, if its curve has the shape of the leader's."""
    logs, losses = np.log([step for step, _ in leader.curve]), [loss for _, loss in leader.curve]
    # Curves flatten, so the leader's goes on at half of its last slope.
    slope = (losses[-1] - losses[-2]) / (logs[-1] - logs[-2]) / 2 if len(losses) > 1 else 0

    def leaders(step: float) -> float:
        at = math.log(max(step, 1))
        return float(np.interp(at, logs, losses) + slope * max(0, at - logs[-1]))

    step, loss = trial.curve[-1]
    if step < steps:  # In the recorded runs, an early lead in steps shrinks to about its square root.
        speed = step_reaching(leader, loss) / step
        return -math.inf if speed == math.inf else leaders(min(speed, speed**0.5) * reach)
    before, then = trial.curve[-2:][0]
    leaders_gain = leaders(before) - leaders(step)
    return loss - ((then - loss) / leaders_gain if leaders_gain > 0 else 1) * (leaders(step) - leaders(reach))


def step_reaching(trial: TrialHistory, loss: float) -> float:
    """When its curve, straight against the logarithm of the step, first came down to `loss`."""
    steps, losses = np.array(
        [point for point in trial.curve if (point[0] in trial.breaches) == trial.key[0]]
    ).T
    if loss < losses.min():
        return math.inf
    if not (after := int((losses <= loss).argmax())):
        if len(losses) < 2 or losses[1] >= losses[0]:
            return float(steps[0]) if loss == losses[0] else 0.0
        after = 1  # Before its first score, the line is extended.
    share = (losses[after - 1] - loss) / (losses[after - 1] - losses[after])
    return round(float(steps[after - 1] * (steps[after] / steps[after - 1]) ** share), 6)

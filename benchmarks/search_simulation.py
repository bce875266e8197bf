"""The scheduler alone, with a function in place of training: no store and no workers."""

import math

from tunestream.search.history import StepBudget, mark_running


def simulate(scheduler, loss, total, pause=0.0, charged=False):
    """The trials of a study of `total` steps. A trial that can't resume pays `pause` only for a start."""
    fidelity, trials, left = scheduler.fidelity, [], total
    while segment := scheduler.next(trials, StepBudget(total, left, pause, charged)):
        mark_running(trials, segment)
        for trial in () if fidelity.resumable else trials:
            trial.resumable = trial.number == segment.trial
        left -= segment.stop - segment.start + pause * charged * (fidelity.resumable or not segment.start)
        trial, value = trials[segment.trial], loss(segment.params, segment.stop)
        if isinstance(value, tuple):
            value, trial.others[segment.stop] = value[0], value[1:]
        if fidelity.keeps_best and trial.curve:
            is_longer = segment.stop > fidelity.steps and not segment.stop % fidelity.steps
            trial.stopped, value = is_longer and value >= trial.key[1], min(value, trial.key[1])
        trial.running_to, trial.state = None, "finished" if segment.stop >= fidelity.steps else "paused"
        if math.isfinite(value):
            trial.curve.append((segment.stop, value))
        else:
            trial.state = "diverged"
    assert left > -1e-6, "the budget was exceeded"
    return trials

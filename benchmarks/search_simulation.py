"""The scheduler alone, with a function in place of training: no store and no workers."""

import math

from tunestream.search.history import StepBudget, mark_running


def simulate(scheduler, loss, total, pause=0.0, charged=False, slots=1, ends=None):
    """The trials of a study of `total` steps. A trial that can't resume pays `pause` only for a start.

    `slots` segments run side by side, and `ends` gets the time at which each ends, in steps.
    """
    fidelity, trials, left, running, ends = scheduler.fidelity, [], total, [], [] if ends is None else ends
    while True:
        while len(running) < slots and (
            segment := scheduler.next(trials, StepBudget(total, left, pause, charged, slots))
        ):
            mark_running(trials, segment)
            for trial in () if fidelity.resumable else trials:
                trial.resumable = trial.number == segment.trial
            left -= segment.stop - segment.start + pause * charged * (fidelity.resumable or not segment.start)
            running.append(((ends[-1] if ends else 0) + segment.stop - segment.start, segment))
        if not running:
            break
        running.sort(key=lambda each: each[0])
        ends.append(running[0][0])
        segment = running.pop(0)[1]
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

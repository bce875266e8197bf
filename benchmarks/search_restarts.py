"""Methods for regret.py whose trials can't resume. A budget counts whole calls, each with its start-up."""

from functools import partial

import numpy as np

from tunestream.search.history import StepBudget, TrialHistory
from tunestream.search.policies import make_policy
from tunestream.search.space import Space


def policy(task, budget, seed, share):
    """The policy alone, as a sweep's time budget drives it. A start costs that `share` of a run's steps."""
    auto, trials = make_policy("auto", Space.parse(task.space), steps=task.steps, seed=seed), []
    start = share * task.steps
    left = total = budget * (task.steps + start)
    while segment := auto.decide(trials, StepBudget(total, left, start, True, restarts=True)):
        if segment.trial == len(trials):
            trials.append(TrialHistory(segment.trial, segment.params))
        for trial in trials:
            trial.resumable = trial.number == segment.trial
        trial, value = trials[segment.trial], task.value(segment.params, segment.stop)
        left -= segment.stop - segment.start + start * (not segment.start)
        trial.curve += [(segment.stop, value)] if np.isfinite(value) else []
        trial.state = ("paused", "finished")[segment.stop == task.steps] if np.isfinite(value) else "diverged"
    assert left > -1e-6
    return min((trial.curve[-1][1] for trial in trials if trial.state == "finished"), default=np.inf)


def methods(regret) -> dict:
    return {
        "restarts-5": partial(policy, share=0.05),
        "restarts-20": partial(policy, share=0.2),
        "optuna-whole": lambda *study: regret.with_optuna(*study, lambda pruners: pruners.NopPruner()),
    }

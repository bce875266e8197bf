"""The processor time of a decision, as a study of seven parameters grows from 200 trials to 2,000.

usage: search_decisions.py
"""

import math
import time

import numpy as np

from tunestream.search.history import StepBudget, TrialHistory
from tunestream.search.policies import make_policy
from tunestream.search.space import Space

SPACE = Space.parse({name: {"low": 0.0, "high": 1.0} for name in "abcdefg"})


def time_decisions(steps: int, runs: int) -> np.ndarray:
    """A row for each decision of a whole study: the trials so far, and its milliseconds."""
    policy, trials, spent, rows = make_policy("auto", SPACE, steps=steps, seed=0), [], 0, []
    while True:
        began = time.process_time()
        segment = policy.decide(trials, StepBudget(runs * steps, runs * steps - spent))
        rows.append((len(trials), 1000 * (time.process_time() - began)))
        if segment is None:
            return np.array(rows)
        if segment.trial == len(trials):
            trials.append(TrialHistory(segment.trial, segment.params))
        trial, spent = trials[segment.trial], spent + segment.stop - segment.start
        value = sum(math.sin(5 * x + index) for index, x in enumerate(trial.params.values()))
        trial.curve.append((segment.stop, value + 1 / segment.stop))
        trial.state = "finished" if segment.stop == steps else "paused"


def main() -> None:
    for steps, runs in ((50, 50), (50, 400), (1, 2100)):
        trials, milliseconds = time_decisions(steps, runs).T
        line = f"steps={steps}, {runs}x: {trials[-1]:.0f} trials, mean {milliseconds.mean():.2f} ms"
        line += f", slowest {milliseconds.max():.1f} ms"
        if trials[-1] >= 2000:
            small, large = (milliseconds[abs(trials - size) <= 50].mean() for size in (200, 2000))
            line += f"; {small:.2f} ms at 200 trials, {large:.2f} ms at 2,000: {large / small:.2f} times"
        print(line)


if __name__ == "__main__":
    main()

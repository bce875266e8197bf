"""The processor time of a decision, as a study of seven parameters grows from 200 trials to 2,000.

usage: search_decisions.py
"""

import math
import time

import numpy as np
from search_simulation import simulate

from tunestream.search.fidelity import Fidelity
from tunestream.search.policies import make_scheduler
from tunestream.search.sampler import Branch
from tunestream.search.space import Space

SPACE = Space.parse({name: {"low": 0.0, "high": 1.0} for name in "abcdefg"})


def time_decisions(steps: int, runs: int) -> np.ndarray:
    """A row for each decision of a whole study: the trials so far, and its milliseconds."""
    scheduler, rows = make_scheduler("auto", [Branch(SPACE)], Fidelity.of(steps), 0), []
    decide = scheduler.next

    def timed(trials, budget):
        began, segment = time.process_time(), decide(trials, budget)
        rows.append((len(trials), 1000 * (time.process_time() - began)))
        return segment

    def loss(params, step):
        return sum(math.sin(5 * x + index) for index, x in enumerate(params.values())) + 1 / step

    scheduler.next = timed
    simulate(scheduler, loss, runs * steps)
    return np.array(rows)


def main() -> None:
    for steps, runs in ((50, 50), (50, 200), (1, 2100)):
        trials, milliseconds = time_decisions(steps, runs).T
        line = f"steps={steps}, {runs}x: {trials[-1]:.0f} trials, mean {milliseconds.mean():.2f} ms"
        line += f", slowest {milliseconds.max():.1f} ms"
        if trials[-1] >= 2000:
            small, large = (milliseconds[abs(trials - size) <= 50].mean() for size in (200, 2000))
            line += f"; {small:.2f} ms at 200 trials, {large:.2f} ms at 2,000: {large / small:.2f} times"
        print(line)


if __name__ == "__main__":
    main()

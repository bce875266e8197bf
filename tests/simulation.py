"""Drives the scheduler on a simulated clock, with a function for training, and checks its promises."""

import heapq
import math
from collections import Counter
from dataclasses import dataclass, field

from tunestream.search.fidelity import Fidelity
from tunestream.search.history import StepBudget, mark_running
from tunestream.search.policies import make_scheduler
from tunestream.search.sampler import Branch
from tunestream.search.space import Space


@dataclass
class Simulation:
    """`value(params, step)` is the metric. NaN means diverged."""

    entries: dict
    value: object
    steps: int = 50
    seed: int = 0
    policy: object = "auto"
    workers: int = 1
    pause_cost: float = 0.0
    charged: bool = False
    first: tuple = ()
    earlier: tuple = ()
    trials: list = field(default_factory=list)
    segments: list = field(default_factory=list)
    spent: float = 0.0
    busy: float = 1.0
    """The workers' share of time at work, up to the start of the last segment."""

    def __post_init__(self):
        self.space = Space.parse(self.entries)

    def new_scheduler(self):
        branch = Branch(self.space, first=self.first)
        return make_scheduler(self.policy, [branch], Fidelity.of(self.steps), self.seed, self.earlier)

    def run(self, runs, forgetful=False, after_segment=None):
        """`forgetful` makes the scheduler anew for each decision, as a killed and resumed study does."""
        total, scheduler, running, now, worked = runs * self.steps, self.new_scheduler(), [], 0.0, 0.0
        while True:
            while len(running) < self.workers:
                budget = StepBudget(total, total - self.spent, self.pause_cost, self.charged, self.workers)
                segment = (self.new_scheduler() if forgetful else scheduler).next(self.trials, budget)
                if segment is None:
                    break
                self._start(segment)
                heapq.heappush(running, (now + self._duration(segment), segment.trial, segment.stop))
                self.busy = worked / (now * self.workers) if now else 1.0
            if not running:
                assert self.spent <= total + 1e-3
                assert max(Counter(segment.trial for segment in self.segments).values(), default=0) <= 8
                return self
            worked += len(running) * (running[0][0] - now)
            now, number, stop = heapq.heappop(running)
            self._end(self.trials[number], stop)
            if after_segment:
                after_segment(self)

    def _duration(self, segment):
        # Trials differ in speed by up to a fifth either way.
        return (segment.stop - segment.start + self.pause_cost) * (0.8 + 0.4 * (segment.trial * 0.618 % 1))

    def _start(self, segment):
        assert all(t.state == "paused" and not t.running_to for t in self.trials[segment.trial :][:1])
        mark_running(self.trials, segment)
        trial = self.trials[segment.trial]
        assert segment.start == (trial.step if trial.resumable else 0)
        assert trial.step < segment.stop <= self.steps
        assert {type(segment.trial), type(segment.start), type(segment.stop)} == {int}
        self.spent += segment.stop - segment.start + self.pause_cost * self.charged
        self.segments.append(segment)

    def _end(self, trial, stop):
        value = self.value(trial.params, stop)
        trial.running_to, trial.resumable = None, True
        if math.isfinite(value):
            trial.curve.append((stop, value))
            trial.state = "finished" if stop == self.steps else "paused"
        else:
            trial.state = "diverged"

    @property
    def best(self):
        return min((t for t in self.trials if t.state == "finished"), key=lambda trial: trial.curve[-1][1])

    @property
    def best_value(self):
        return self.best.curve[-1][1]

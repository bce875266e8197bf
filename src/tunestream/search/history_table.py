"""The history as arrays, with a row for each trial and a column for each rung."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import compress, count
from operator import attrgetter, ne
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunestream.search.dimensions import Array
from tunestream.search.fidelity import Fidelity
from tunestream.search.history import StepBudget, TrialHistory
from tunestream.search.pareto import scalarised
from tunestream.search.space import Space

Mask = NDArray[np.bool_]
MAX_DESIGN_SIZE = 16
_FIELDS = attrgetter("state", "running_to", "resumable", "curve", "breaches", "params")
_AMPLE_RUNS = 15


def point_key(point: Array) -> bytes:
    return (point.round(9) + 0.0).tobytes()  # Adding zero turns -0.0 into 0.0.


class HistoryTable:
    """Only the rows that changed are read again, so a decision in a large study costs little more."""

    def __init__(self, space: Space, fidelity: Fidelity, *, pauses: bool = True) -> None:
        """Without `pauses`, every trial is a full run."""
        self.space, self.fidelity, self._pauses = space, fidelity, pauses
        self.rungs, self.top = fidelity.rungs, len(fidelity.rungs) - 1
        self.tried: set[bytes] = set()
        self._snapshots: list[tuple[Any, ...]] = []
        self._ends = np.cumsum([space.width, len(self.rungs), len(self.rungs), 3, 2])
        self._rows = np.empty((0, self._ends[-1]))
        """Each trial's point, its losses, its breaches, three step counts and two states."""

    @classmethod
    def of_trials(cls, space: Space, trials: Sequence[TrialHistory]) -> "HistoryTable":
        """For trials that paused anywhere: the steps where most of them did serve as rungs."""
        stops, counts = np.unique([step for trial in trials for step, _ in trial.curve], return_counts=True)
        last = int(stops.max(initial=1))
        rungs = {*map(int, stops[np.argsort(-counts, kind="stable")[:3]]), last} - {0}
        return cls(space, Fidelity(tuple(sorted(rungs)), last)).update(trials, StepBudget(0, 0))

    def __len__(self) -> int:
        return len(self._snapshots)

    def update(self, trials: Sequence[TrialHistory], budget: StepBudget) -> "HistoryTable":
        self.trials, self.budget = trials, budget
        self._read_changes(trials)
        self.points, losses, breached, steps, states = np.hsplit(self._rows, self._ends[:-1])
        self.breached: Mask = breached > 0
        self.values: Array = np.where(_counted_breaches(losses, self.breached), np.inf, losses)
        """NaN where a trial has no score. Infinite where it failed on the way there, or broke a limit."""
        self.step, self.start, self.attempted = steps.T.astype(int)
        """`start` is that of its next segment. `attempted` includes a running segment, or one that failed."""
        self.paused, self.running = states.T > 0
        self.has_several_objectives = any(trial.others for trial in trials)
        if self.has_several_objectives:
            self.values = scalarised(self._with_others(self.values), self.attempted >= self.rungs[-1])
        self.first = self._first_rung()
        starts = budget.total / (self.rungs[self.first] + budget.charged_pause)
        least = 10 if self.fidelity.resumable and self.first < self.top else 3
        enough = 4 * self.space.width + 1
        self.design_size = int(min(max(1.3 * starts**0.5, least), enough, MAX_DESIGN_SIZE))
        self.covers_the_space = len(trials) >= enough
        runs = budget.total / (self.rungs[-1] + budget.charged_pause)
        self.has_few_starts = not self.fidelity.resumable and runs < _AMPLE_RUNS

        early, final = self.values[:, self.first], self.values[:, -1]
        design = sorted(filter(math.isfinite, early[: self.design_size])) or [math.inf]
        third = design[(len(design) - 1) // 3]
        self.laggards: Mask = early > third
        """They began behind the best third of the initial design, which no model has chosen."""
        self.diverged: Mask = np.isinf(self.values) | (self.values > np.maximum(early, design[-1])[:, None])
        """By rung. A finite score counts if it is worse than its trial and the whole design began."""
        leaders = final[(early <= third) & ~np.isnan(final) & ~self.diverged[:, -1]]
        self.misleads = bool(len(leaders) and (final[self.laggards] < leaders.min()).any())
        """Whether a laggard has ended better than all the early leaders that have ended soundly."""
        if self.misleads:  # The model then reads final scores alone, where a poor one is no cliff.
            self.diverged = np.isinf(self.values)
        return self

    def _with_others(self, losses: Array) -> Array:
        """Adds an axis of objectives. On a rung that it passed, a trial has the others of its next pause."""
        count = max(len(own) for trial in self.trials for own in trial.others.values())
        others = np.full((*losses.shape, count), np.nan)
        for row, trial in enumerate(self.trials):
            steps = sorted(trial.others)
            for rung, step in enumerate(self.rungs if steps else ()):
                others[row, rung] = trial.others[steps[min(bisect_left(steps, step), len(steps) - 1)]]
        return np.concatenate([losses[..., None], others], axis=2)

    def _first_rung(self) -> int:
        """The lowest rung that is worth its evaluation."""
        budget, rungs = self.budget, self.rungs
        if not self._pauses or budget.charged_pause > rungs[-1]:  # A pause would cost more than it saves.
            return self.top
        if not self.fidelity.resumable:  # A script may evaluate before it trains.
            return next((rung for rung in range(self.top) if not self._is_tied(rung)), self.top)
        # A budget in runs doesn't pay for evaluations, so they must stay a small part of the time.
        return int(
            len(rungs) > 2 and budget.pause_cost > rungs[0] * (1.5 if budget.pauses_are_charged else 1 / 3)
        )

    def _is_tied(self, rung: int) -> bool:
        values = self.values[~np.isnan(self.values[:, rung]), rung][:8]
        # Not equality: another batch size rounds the same model's loss differently.
        return (
            len(values) > 1 and values.min() < np.inf and math.isclose(min(values), max(values), rel_tol=1e-3)
        )

    def _read_changes(self, trials: Sequence[TrialHistory]) -> None:
        changed = list(compress(count(), map(ne, map(_FIELDS, trials), self._snapshots)))
        if len(trials) < len(self) or any(trials[row].params != self._snapshots[row][-1] for row in changed):
            self._snapshots, self.tried, changed = [], set(), []  # Another study's history.
        new = range(len(self), len(trials))
        self._rows = np.vstack([self._rows[: len(self)], np.empty((len(new), self._ends[-1]))])
        self._snapshots += [()] * len(new)
        for row in [*changed, *new]:
            point = self.space.encode(trials[row].params)
            self.tried.add(point_key(point))
            self._rows[row] = [*point, *self._read(trials[row])]
            self._snapshots[row] = tuple(list(f) if isinstance(f, list) else f for f in _FIELDS(trials[row]))

    def _read(self, trial: TrialHistory) -> list[float]:
        curve = [(at, loss) for at, loss in trial.curve if at and math.isfinite(loss) and not trial.is_fork]
        losses, breached = np.array([_score_at(curve, trial.breaches, at) for at in self.rungs]).T
        attempted = trial.running_to or trial.step
        if trial.state in ("diverged", "failed"):
            rung = min(bisect_right(self.rungs, trial.step), self.top)
            losses[rung], attempted = math.inf, self.rungs[rung]
        elif trial.state == "finished" and curve and trial.step < self.rungs[-1]:  # It stopped early.
            (breached[-1], losses[-1]), attempted = trial.key, self.rungs[-1]
        steps = trial.step, trial.step * trial.resumable, 0 if trial.is_fork else attempted
        states = (trial.state == "paused" and bool(trial.running_to) is runs for runs in (False, True))
        return [*losses, *breached, *steps, *states]


def _counted_breaches(losses: Array, breached: Mask) -> Mask:
    """A latency stays, but an accuracy grows.

    So early breaches count once a paused trial has kept to the limits, and until one recovers from a breach.
    """
    if not breached.any():
        return breached
    kept = np.isfinite(losses) & ~breached
    recovered = (np.logical_or.accumulate(breached, axis=1) & kept).any()
    is_top = np.arange(losses.shape[1]) == losses.shape[1] - 1
    return np.asarray(breached & (is_top | (kept[:, :-1].any() and not recovered)))


def _score_at(curve: list[tuple[int, float]], breaches: frozenset[int], step: int) -> tuple[float, bool]:
    """The loss, and whether it breaks a limit."""
    after = bisect_left(curve, (step, -math.inf))
    if after < len(curve) and curve[after][0] == step:
        return curve[after][1], step in breaches
    if not 0 < after < len(curve):
        return math.nan, False
    (early, low), (late, high) = curve[after - 1], curve[after]
    # Learning curves are nearly straight against the logarithm of the step.
    return low + (high - low) * math.log(step / early) / math.log(late / early), late in breaches

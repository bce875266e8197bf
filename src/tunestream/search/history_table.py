"""The history as arrays, with a row for each trial and a column for each rung."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import compress, count
from operator import attrgetter, ne
from typing import Any

import numpy as np

from tunestream.search.dimensions import Array
from tunestream.search.history import TrialHistory
from tunestream.search.space import Space

_FIELDS = attrgetter("state", "running_to", "resumable", "curve", "breaches", "params")


def point_key(point: Array) -> bytes:
    return (point.round(9) + 0.0).tobytes()  # Adding zero turns -0.0 into 0.0.


class HistoryTable:
    """Only the rows that changed are read again, so a decision in a large study costs little more."""

    def __init__(self, space: Space, milestones: Sequence[int]) -> None:
        self._space, self.milestones = space, tuple(milestones)
        self._snapshots: list[tuple[Any, ...]] = []
        self._columns: dict[str, Any] = {
            "points": np.empty((0, space.width)),
            "values": np.empty((0, len(milestones))),
            **{name: np.empty(0, int) for name in ("step", "scheduled", "attempted", "start")},
            **{name: np.empty(0, bool) for name in ("paused", "running", "failed")},
        }
        self.tried: set[bytes] = set()
        self._set_views(0)

    def _set_views(self, size: int) -> None:
        columns = self._columns
        self.points: Array = columns["points"][:size]
        self.values: Array = columns["values"][:size]
        """NaN where the trial has no value on that rung, and infinite where it failed on the way there."""
        self.step = columns["step"][:size]
        self.scheduled = columns["scheduled"][:size]
        """Its step once its running segment, if any, has ended."""
        self.start = columns["start"][:size]
        """Where its next segment would start."""
        self.attempted = columns["attempted"][:size]
        """As `scheduled`, but for a failed trial the rung that it failed to reach."""
        self.paused = columns["paused"][:size]
        self.running = columns["running"][:size]
        self.failed = columns["failed"][:size]
        """Diverged or failed."""

    def __len__(self) -> int:
        return len(self._snapshots)

    def update(self, trials: Sequence[TrialHistory]) -> "HistoryTable":
        changed = list(compress(count(), map(ne, map(_FIELDS, trials), self._snapshots)))
        if len(trials) < len(self) or any(trials[row].params != self._snapshots[row][-1] for row in changed):
            self._snapshots, self.tried, changed = [], set(), []  # Another study's history.
        if len(trials) > len(self._columns["step"]):
            for name, column in self._columns.items():
                self._columns[name] = np.resize(column, (2 * len(trials), *column.shape[1:]))
        if len(trials) != len(self.step):
            self._set_views(len(trials))
        for row in range(len(self), len(trials)):
            self.points[row] = self._space.encode(trials[row].params)
            self.tried.add(point_key(self.points[row]))
            self._snapshots.append(())
            changed.append(row)
        for row in changed:
            self._read(row, trials[row])
        return self

    def _read(self, row: int, trial: TrialHistory) -> None:
        self._snapshots[row] = (
            trial.state,
            trial.running_to,
            trial.resumable,
            list(trial.curve),
            trial.breaches,
            trial.params,
        )
        curve = [
            (step, math.inf if step in trial.breaches else loss)  # To break a limit is as bad as to fail.
            for step, loss in trial.curve
            if step > 0 and math.isfinite(loss)
        ]
        self.values[row] = [_value_at(curve, milestone) for milestone in self.milestones]
        self.step[row] = trial.step
        self.scheduled[row] = trial.running_to or trial.step
        self.start[row] = trial.step if trial.resumable else 0
        self.running[row] = trial.running_to is not None
        self.paused[row] = trial.state == "paused" and trial.running_to is None
        self.failed[row] = trial.state in ("diverged", "failed")
        self.attempted[row] = self.scheduled[row]
        if self.failed[row]:
            rung = min(bisect_right(self.milestones, trial.step), len(self.milestones) - 1)
            self.values[row, rung], self.attempted[row] = math.inf, self.milestones[rung]


def _value_at(curve: list[tuple[int, float]], milestone: int) -> float:
    after = bisect_left(curve, (milestone, -math.inf))
    if after < len(curve) and curve[after][0] == milestone:
        return curve[after][1]
    if not 0 < after < len(curve):
        return math.nan
    (early, low), (late, high) = curve[after - 1], curve[after]
    if math.inf in (low, high):
        return math.inf
    # Learning curves are nearly straight against the logarithm of the step.
    return low + (high - low) * math.log(milestone / early) / math.log(late / early)

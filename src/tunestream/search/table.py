"""The history as arrays, with a row for each trial and a column for each rung."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from itertools import compress, count
from operator import attrgetter, ne
from typing import Any

import numpy as np

from tunestream.search.dimensions import Array
from tunestream.search.history import TrialHistory
from tunestream.search.space import Space

_FACTS = attrgetter("state", "running_to", "resumable", "curve", "params")


def point_key(point: Array) -> bytes:
    return (point.round(9) + 0.0).tobytes()  # Adding zero turns -0.0 into 0.0.


class Table:
    """Only the rows that changed are read again, so a decision in a large study costs little more."""

    def __init__(self, space: Space, marks: Sequence[int]) -> None:
        self._space, self.marks = space, tuple(marks)
        self._facts: list[tuple[Any, ...]] = []
        self._updates = 0
        self._columns: dict[str, Any] = {
            "points": np.empty((0, space.width)),
            "values": np.empty((0, len(marks))),
            **{name: np.empty(0, int) for name in ("step", "reach", "start", "version")},
            **{name: np.empty(0, bool) for name in ("paused", "running", "dead")},
        }
        self.tried: set[bytes] = set()
        self._show(0)

    def _show(self, size: int) -> None:
        columns = self._columns
        self.points: Array = columns["points"][:size]
        self.values: Array = columns["values"][:size]
        """NaN where the trial has no value on that rung."""
        self.step = columns["step"][:size]
        self.reach = columns["reach"][:size]
        """Its step once its running segment, if any, has ended."""
        self.start = columns["start"][:size]
        """Where its next segment would start."""
        self.version = columns["version"][:size]
        self.paused = columns["paused"][:size]
        self.running = columns["running"][:size]
        self.dead = columns["dead"][:size]
        """Diverged or failed."""

    def __len__(self) -> int:
        return len(self._facts)

    def update(self, trials: Sequence[TrialHistory]) -> "Table":
        self._updates += 1
        changed = list(compress(count(), map(ne, map(_FACTS, trials), self._facts)))
        if len(trials) < len(self) or any(trials[row].params != self._facts[row][-1] for row in changed):
            self._facts, self.tried, changed = [], set(), []  # Another study's history.
        if len(trials) > len(self._columns["step"]):
            for name, column in self._columns.items():
                self._columns[name] = np.resize(column, (2 * len(trials), *column.shape[1:]))
        if len(trials) != len(self.step):
            self._show(len(trials))
        for row in range(len(self), len(trials)):
            self.points[row] = self._space.encode(trials[row].params)
            self.tried.add(point_key(self.points[row]))
            self._facts.append(())
            changed.append(row)
        for row in changed:
            self._read(row, trials[row])
        return self

    def _read(self, row: int, trial: TrialHistory) -> None:
        self._facts[row] = (trial.state, trial.running_to, trial.resumable, list(trial.curve), trial.params)
        curve = [point for point in trial.curve if point[0] > 0 and math.isfinite(point[1])]
        self.values[row] = [_value_at(curve, mark) for mark in self.marks]
        self.step[row] = trial.step
        self.reach[row] = trial.running_to or trial.step
        self.start[row] = trial.step if trial.resumable else 0
        self.version[row] = self._updates
        self.running[row] = trial.running_to is not None
        self.paused[row] = trial.state == "paused" and trial.running_to is None
        self.dead[row] = trial.state in ("diverged", "failed")


def _value_at(curve: list[tuple[int, float]], mark: int) -> float:
    after = bisect_left(curve, (mark, -math.inf))
    if after < len(curve) and curve[after][0] == mark:
        return curve[after][1]
    if not 0 < after < len(curve):
        return math.nan
    # Learning curves are nearly straight against the logarithm of the step.
    (early, low), (late, high) = curve[after - 1], curve[after]
    return low + (high - low) * math.log(mark / early) / math.log(late / early)

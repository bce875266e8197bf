"""The policies that use no model: random search, a grid and asynchronous successive halving."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from tunestream.search.dimensions import Dimension, Range
from tunestream.search.history import Params, Segment, StepBudget, TrialHistory
from tunestream.search.mixture import Mixture
from tunestream.search.policy import Policy, SearchState
from tunestream.search.proposals import random_untried
from tunestream.search.rungs import Rungs
from tunestream.search.table import point_key


class WholeRuns(Policy):
    """Every trial is one segment."""

    @abstractmethod
    def propose(self, turn: SearchState) -> Params | None: ...

    def ladder(self, allowance: StepBudget, trials: Sequence[TrialHistory]) -> Rungs:
        return Rungs((self.steps,))

    def choose(self, turn: SearchState, given: Params | None) -> Segment | None:
        if turn.left + 1e-6 < self.steps + turn.pause:
            return None
        params = self.propose(turn) if given is None else given
        return None if params is None else turn.start(params, self.steps)


class Random(WholeRuns):
    def propose(self, turn: SearchState) -> Params | None:
        return random_untried(self.space, turn.table, self.seed)


class Grid(WholeRuns):
    """Every choice, and 3 values of each range; then 5, 9 and so on, so a larger budget refines the grid."""

    @cached_property
    def _walk(self) -> tuple[dict[bytes, Params], Iterator[Params]]:
        return {}, self._configurations()

    def _configurations(self) -> Iterator[Params]:
        dimensions = self.space.dimensions
        for doublings in range(1, 18):
            values = {name: _grid_values(dimension, 2**doublings) for name, dimension in dimensions.items()}
            yield from self.space.product(values)
            if all(values[name] is dimension.values for name, dimension in dimensions.items()):
                return

    def propose(self, turn: SearchState) -> Params | None:
        walked, rest = self._walk
        for key, params in walked.items():
            if key not in turn.table.tried:
                return params
        for params in rest:
            key = point_key(self.space.encode(params))
            if walked.setdefault(key, params) is params and key not in turn.table.tried:
                return params
        return None


def _grid_values(dimension: Dimension, parts: int) -> Sequence[Any]:
    if isinstance(dimension, Mixture):
        tallies = map(Counter, combinations_with_replacement(dimension.sources, parts))
        return [dimension.check(tally) for tally in tallies]
    if isinstance(dimension, Range) and (dimension.values is None or len(dimension.values) > parts + 1):
        return list(dict.fromkeys(map(dimension.decode, np.linspace(0, 1, parts + 1)[:, None])))
    return dimension.values or ()


class Asha(Policy):
    """A trial goes on once it is among the best of its rung, which keep each rung's cost about equal."""

    def ladder(self, allowance: StepBudget, trials: Sequence[TrialHistory]) -> Rungs:
        ladder = super().ladder(allowance, trials)
        return Rungs(ladder.marks[ladder.screen :])

    def choose(self, turn: SearchState, given: Params | None) -> Segment | None:
        table, marks = turn.table, turn.ladder.marks
        if given is not None:
            return turn.start(given, marks[0])
        for rung in reversed(range(len(marks) - 1)):
            column = table.values[:, rung]
            best = np.argsort(column, kind="stable")[
                : (~np.isnan(column)).sum() * marks[rung] // marks[rung + 1]
            ]
            if len(due := best[turn.can_reach(marks[rung + 1], turn.left)[best]]):
                return turn.resume(due[0])
        params = random_untried(self.space, table, self.seed)
        return None if params is None else turn.start(params, marks[0])

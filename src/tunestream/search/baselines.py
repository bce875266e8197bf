"""The policies that use no model: random search, a grid and asynchronous successive halving."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from tunestream.search.dimensions import Dimension, Range
from tunestream.search.history import Params, Segment, StepBudget
from tunestream.search.history_table import point_key
from tunestream.search.mixture import Mixture
from tunestream.search.policy import Policy, SearchState
from tunestream.search.proposals import random_untried


class WholeRuns(Policy):
    """Every trial is one segment."""

    @abstractmethod
    def propose(self, state: SearchState) -> Params | None: ...

    def lowest_rung(self, budget: StepBudget) -> int:
        return len(self._table.milestones) - 1

    def choose(self, state: SearchState, given: Params | None) -> Segment | None:
        if state.left + 1e-6 < self.steps + state.pause:
            return None
        params = self.propose(state) if given is None else given
        return None if params is None else state.start(params, self.steps)


class Random(WholeRuns):
    def propose(self, state: SearchState) -> Params | None:
        return random_untried(self.space, state.table, self.seed)


class Grid(WholeRuns):
    """Every choice, and 3 values of each range; then 5, 9 and so on, so a larger budget refines the grid."""

    @cached_property
    def _enumeration(self) -> tuple[dict[bytes, Params], Iterator[Params]]:
        return {}, self._configurations()

    def _configurations(self) -> Iterator[Params]:
        dimensions = self.space.dimensions
        for doublings in range(1, 18):
            values = {name: _grid_values(dimension, 2**doublings) for name, dimension in dimensions.items()}
            yield from self.space.product(values)
            if all(values[name] is dimension.values for name, dimension in dimensions.items()):
                return

    def propose(self, state: SearchState) -> Params | None:
        listed, rest = self._enumeration
        for key, params in listed.items():
            if key not in state.table.tried:
                return params
        for params in rest:
            key = point_key(self.space.encode(params))
            if listed.setdefault(key, params) is params and key not in state.table.tried:
                return params
        return None


def _grid_values(dimension: Dimension, parts: int) -> Sequence[Any]:
    if isinstance(dimension, Mixture):
        counts = map(Counter, combinations_with_replacement(dimension.sources, parts))
        return [dimension.check(count) for count in counts]
    if isinstance(dimension, Range) and (dimension.values is None or len(dimension.values) > parts + 1):
        return list(dict.fromkeys(map(dimension.decode, np.linspace(0, 1, parts + 1)[:, None])))
    return dimension.values or ()


class Asha(Policy):
    """Promotes the best trials of each rung, as many as keep the rungs' total costs about equal."""

    def choose(self, state: SearchState, given: Params | None) -> Segment | None:
        table, milestones = state.table, state.milestones
        if given is not None:
            return state.start(given, milestones[state.first])
        for rung in reversed(range(state.first, len(milestones) - 1)):
            column = table.values[:, rung]
            best = np.argsort(column, kind="stable")[
                : (~np.isnan(column)).sum() * milestones[rung] // milestones[rung + 1]
            ]
            if len(due := best[state.can_reach(milestones[rung + 1], state.left)[best]]):
                return state.resume(due[0])
        params = random_untried(self.space, table, self.seed)
        return None if params is None else state.start(params, milestones[state.first])

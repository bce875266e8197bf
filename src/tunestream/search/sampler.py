"""A sampler proposes the next configuration. These are the ones that use no model."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations_with_replacement, tee
from typing import Any

import numpy as np

from tunestream.errors import InputError
from tunestream.search.dimensions import Array, Dimension, Range
from tunestream.search.gaussian_process import PriorMean
from tunestream.search.history import Params, TrialHistory
from tunestream.search.history_table import HistoryTable, Mask, point_key
from tunestream.search.mixture import Mixture
from tunestream.search.space import Space


@dataclass(frozen=True)
class Branch:
    """A part of the space with its own ranges and default, such as a base model. Most studies have one."""

    space: Space
    fixed: Params = field(default_factory=dict)
    """The values that tell its trials from those of other branches."""
    first: Sequence[Params] = ()
    """Configurations to queue, whole or in part."""
    rate: str | None = None
    """The learning rate's name, where all else that is searched is a switch with few values."""
    untrained: float | None = None
    """The loss before training, where known."""
    finished: Sequence[Params] = ()
    """Configurations of `first` that get a full run, whatever they score before."""
    is_asked_for: bool = False
    """Whether `first` is tried even if the branch is behind."""
    is_eligible: bool = True
    """False where none of its trials can keep to the requirements."""

    def own(self, trials: Sequence[TrialHistory]) -> list[TrialHistory]:
        """Those of another study's trials that lie in this branch."""
        return [replace(t, params=p) for t in trials if (p := self.fitted(t.params)) is not None]

    def fitted(self, params: Params) -> Params | None:
        """A configuration of the whole space as one of this branch. None if it lies outside."""
        searched = {n: params[n] for n, d in self.space.dimensions.items() if n in params and d.width}
        with suppress(InputError):
            if self.fixed.items() <= params.items():
                return self.space.complete(self.space.check(searched))
        return None


def generator(seed: int, *purpose: int) -> np.random.Generator:
    return np.random.default_rng([seed % 2**64, len(purpose), *purpose])


class Sampler(ABC):
    """A proposal follows from the seed and the history alone, so a resumed study gets the same one."""

    share = 2 / 3
    """Where trials can train past a full run, new ones get this share of the budget first."""

    def __init__(self, branch: Branch, seed: int, earlier: Sequence[TrialHistory] = ()) -> None:
        """`earlier` has another study's trials."""
        self.branch, self.space, self.seed, self.earlier = branch, branch.space, seed, earlier
        self.has_default = self.space.default() is not None
        wanted = [*([{}] if self.has_default else []), *branch.first]
        for name, dimension in self.space.dimensions.items():
            if isinstance(dimension, Mixture):
                wanted += [{name: shares} for shares in dimension.always_tried]
        whole = (self.space.complete(self.space.check(params)) for params in wanted)
        self.queue = {point_key(self.space.encode(params)): params for params in whole}

    def propose(self, history: HistoryTable) -> Params | None:
        """None once there is nothing left to try."""
        queued = self.queued(history)
        return self.sample(history) if queued is None and self.space.width else queued

    def queued(self, history: HistoryTable) -> Params | None:
        """The default, then the user's own configurations, then the mixtures that are always tried."""
        return next((params for key, params in self.queue.items() if key not in history.tried), None)

    @abstractmethod
    def sample(self, history: HistoryTable) -> Params | None: ...

    def prior_mean(self, history: HistoryTable) -> PriorMean | None:
        """The scores that it expects before any is known."""
        return None

    def ruled_out(self, history: HistoryTable) -> Mask:
        """The trials that it knows are not worth training further."""
        return np.zeros(len(history), bool)

    def to_finish(self, history: HistoryTable) -> list[Params]:
        """The configurations that get a full run, whatever they score before."""
        return [self.space.complete(params) for params in self.branch.finished]

    def untried(self, history: HistoryTable, points: Iterable[Array] = ()) -> Params | None:
        """The first of `points` that no trial has had, or else a random configuration."""

        def candidates() -> Iterator[Array]:
            yield from points
            rng = generator(self.seed, 0, len(history))
            for count in (4, 256):
                yield from self.space.spread(rng.random((count, self.space.width)))
            yield from map(self.space.encode, self.space.product() if self.space.is_finite else ())

        decoded = (
            self.space.decode(point) for point in candidates() if point_key(point) not in history.tried
        )
        # Decoding rounds, perhaps to a configuration that was tried.
        return next((p for p in decoded if point_key(self.space.encode(p)) not in history.tried), None)


class RandomSampler(Sampler):
    def sample(self, history: HistoryTable) -> Params | None:
        return self.untried(history)


class GridSampler(Sampler):
    """Every choice, and 3 values of each range; then 5, 9 and so on, so a larger budget refines the grid."""

    @cached_property
    def _grid(self) -> Iterator[tuple[bytes, Params]]:
        """A copy of it starts from the beginning, and repeats no work."""
        return tee(((point_key(self.space.encode(p)), p) for p in self._configurations()), 1)[0]

    def _configurations(self) -> Iterator[Params]:
        dimensions = self.space.dimensions
        for doublings in range(1, 18):
            values = {name: _grid_values(dimension, 2**doublings) for name, dimension in dimensions.items()}
            yield from self.space.product(values)
            if all(values[name] is dimension.values for name, dimension in dimensions.items()):
                return

    def sample(self, history: HistoryTable) -> Params | None:
        return next((params for key, params in copy(self._grid) if key not in history.tried), None)


def _grid_values(dimension: Dimension, parts: int) -> Sequence[Any]:
    if isinstance(dimension, Mixture):
        counts = map(Counter, combinations_with_replacement(dimension.sources, parts))
        return [dimension.check(count) for count in counts]
    if isinstance(dimension, Range) and (dimension.values is None or len(dimension.values) > parts + 1):
        return list(dict.fromkeys(map(dimension.decode, np.linspace(0, 1, parts + 1)[:, None])))
    return dimension.values or ()

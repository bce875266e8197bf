"""New configurations: a space-filling initial design, then Bayesian optimisation."""

import math
from collections.abc import Iterable, Sequence, Set
from functools import cached_property

import numpy as np

from tunestream.search.dimensions import NO_PRIOR, Array, Range
from tunestream.search.forecast import Forecast
from tunestream.search.gaussian_process import Posterior, PriorMean
from tunestream.search.history import Params, TrialHistory, progress_key
from tunestream.search.history_table import HistoryTable, point_key
from tunestream.search.mixture import Mixture
from tunestream.search.space import Space

DESIGN_SIZE = 16


def generator(seed: int, *purpose: int) -> np.random.Generator:
    return np.random.default_rng([seed % 2**64, len(purpose), *purpose])


def first_untried(space: Space, table: HistoryTable, points: Iterable[Array]) -> Params | None:
    for point in points:
        if point_key(point) not in table.tried:
            params = space.decode(point)
            if point_key(space.encode(params)) not in table.tried:  # Decoding rounds.
                return params
    return None


def random_untried(space: Space, table: HistoryTable, seed: int) -> Params | None:
    """None once the space is exhausted."""
    rng = generator(seed, 0, len(table))
    for count in (4, 256):
        if (
            params := first_untried(space, table, space.spread(rng.random((count, space.width))))
        ) is not None:
            return params
    return first_untried(space, table, map(space.encode, space.product())) if space.is_finite else None


def _leaders(forecast: Forecast) -> tuple[Array, float]:
    """The points of the three trials that should end best, and the first one's expected score."""
    known = forecast.of_trials(forecast.rows).mean
    return forecast.points[forecast.rows[np.argsort(known, kind="stable")[:3]]], known.min()


def _expected_improvement(final: Posterior, best: float, optimism: float) -> Array:
    std = optimism * final.std
    z = (best - final.mean) / std
    below = np.array([math.erfc(-value / math.sqrt(2)) / 2 for value in z.tolist()])
    return np.asarray(std * (z * below + np.exp(-z * z / 2) / math.sqrt(2 * math.pi)))


class Proposer:
    """Its methods give None once the space is exhausted."""

    def __init__(self, space: Space, seed: int, earlier: Sequence[TrialHistory], given: Set[bytes]) -> None:
        """`given` has the keys of the default and of the other configurations that were asked for."""
        self._space, self._seed, self._given = space, seed, given
        self._has_prior, self._is_share, self._is_range = np.zeros((3, space.width), bool)
        for name, dimension in space.dimensions.items():
            self._has_prior[space.columns[name]] = dimension.prior is not NO_PRIOR
            self._is_share[space.columns[name]] = isinstance(dimension, Mixture)
            self._is_range[space.columns[name]] = isinstance(dimension, Range)
        self._earlier: Forecast | None = None
        self._earlier_best: list[Array] = []
        if space.width and any(trial.curve for trial in earlier):
            self._earlier = Forecast.of_history(space, earlier)
            sound = (trial for trial in earlier if trial.curve and trial.state in ("paused", "finished"))
            self._earlier_best = [space.encode(trial.params) for trial in sorted(sound, key=progress_key)[:3]]

    def centre(self, table: HistoryTable) -> Array | None:
        """The priors, or a given configuration that does better. None without priors, or once they failed."""
        if not self._has_prior.any() or (
            table.failed[:1].any() and (table.points[0] == self._space.centre).all()
        ):
            return None
        rows = [
            row
            for row, point in enumerate(table.points[: len(self._given)])
            if point_key(point) in self._given
        ]
        for column in table.values[rows].T[::-1]:
            if len(rows) > 1 and not np.isnan(column).any():
                return np.asarray(table.points[rows[column.argmin()]])
        return self._space.centre

    def prior_mean(self, table: HistoryTable) -> PriorMean | None:
        if earlier := self._earlier:
            return lambda points: earlier.model.posterior(points).mean
        if (centre := self.centre(table)) is None:
            return None
        typical = ((self._uniform(64, generator(self._seed, 3)) - centre) ** 2 @ self._has_prior).mean() or 1
        return lambda points: (points - centre) ** 2 @ self._has_prior / typical

    def middle_is_best(self, points: Array) -> Array:
        """A prior mean where there is no other: people set a range around the values that they expect."""
        return np.asarray(12 * (points - 0.5) ** 2 @ self._is_range / max(1, self._is_range.sum()))

    def from_design(self, table: HistoryTable, margin: float = 0) -> Params | None:
        """It leaves out a `margin` at both ends of each range that has no prior."""
        rng, points = generator(self._seed, 1), self._design
        if margin:
            points = self._space.snap(
                points + margin * (self._is_range & ~self._has_prior) * (1 - 2 * points)
            )
        points = self._toward(self.centre(table), points, rng)
        if self._earlier:  # It chooses two in three, not all: it may have had another task.
            for row in (row for row in range(DESIGN_SIZE) if row % 3):
                pool = self._uniform(16, rng)
                points[row] = pool[self._earlier.model.posterior(pool).mean.argmin()]
        return self._first_untried(table, [*self._earlier_best, *points])

    @cached_property
    def _design(self) -> Array:
        """A nested Latin hypercube, so that it covers each range evenly wherever it is cut off."""
        rng, space = generator(self._seed, 2), self._space
        strata = np.array([int(f"{index:04b}"[::-1], 2) for index in range(DESIGN_SIZE)])
        # In every column, the first 2, 4, 8 and 16 points each fall into as many equal parts of the range.
        blocks = [[0], [1], [2, 3], range(4, 8), range(8, 16)]
        columns = [
            strata[np.concatenate([rng.permutation(block) for block in blocks])] ^ rng.integers(DESIGN_SIZE)
            for _ in range(space.width)
        ]
        shape = (space.width, DESIGN_SIZE)
        uniform = (np.reshape(columns, shape) + rng.random(shape)).T / DESIGN_SIZE
        return space.spread(uniform)

    def to_explore(self, table: HistoryTable, forecast: Forecast, *, near_leaders: bool) -> Params | None:
        """For a short trial: the most hopeful of a few candidates, away from those already tried."""
        rng = generator(self._seed, 4, len(table))
        candidates = self._toward(self.centre(table), self._uniform(8, rng), rng)
        if near_leaders and len(forecast.rows):
            leaders = table.points[forecast.best_first()[:5]]
            candidates = np.concatenate([candidates, self._neighbours(leaders, 32, 0.45, rng)])
        final, optimism = forecast.model.posterior(candidates), 2.5 if near_leaders else 1.0
        bound = final.mean - optimism * final.std + 2 * forecast.crowding(candidates, table.points)
        return self._first_untried(table, candidates[np.argsort(bound, kind="stable")])

    def to_screen(self, table: HistoryTable, forecast: Forecast) -> Params | None:
        """For a trial that is ended early if it is bad, so that a bold guess costs little."""
        rng = generator(self._seed, 6, len(table))
        if not len(forecast.rows):
            return self.from_design(table)
        leaders, best = _leaders(forecast)
        neighbours = self._neighbours(leaders, 256, 0.35, rng)
        candidates = np.concatenate([self._uniform(64, rng), neighbours])
        worth = _expected_improvement(forecast.model.posterior(candidates), best, 4)
        worth *= np.exp(-3 * forecast.crowding(candidates, table.points[table.running]))
        return self._first_untried(table, candidates[np.argsort(-worth, kind="stable")])

    def to_improve(self, table: HistoryTable, forecast: Forecast) -> Params | None:
        """For a full run: the highest expected improvement, by a random search that narrows."""
        rng = generator(self._seed, 5, len(table))
        if not len(forecast.rows):
            return self.from_design(table)
        leaders, best = _leaders(forecast)
        running = table.points[table.running]
        candidates, worth = np.empty((0, self._space.width)), np.empty(0)
        new = np.concatenate([self._uniform(128, rng), self._neighbours(leaders, 64, 0.15, rng)])
        for reach in (0.1, 0.03, 0.01, 0.003, 0):
            # With few runs, the full uncertainty would send most of them to the corners.
            improvement = _expected_improvement(forecast.model.posterior(new), best, 0.7)
            candidates = np.concatenate([candidates, new])
            worth = np.concatenate([worth, improvement * np.exp(-3 * forecast.crowding(new, running))])
            order = np.argsort(-worth, kind="stable")
            if reach:
                new = self._neighbours(np.concatenate([candidates[order[:4]], leaders[:1]]), 64, reach, rng)
        return self._first_untried(table, candidates[order])

    def _first_untried(self, table: HistoryTable, points: Iterable[Array]) -> Params | None:
        params = first_untried(self._space, table, points)
        return random_untried(self._space, table, self._seed) if params is None else params

    def _uniform(self, count: int, rng: np.random.Generator) -> Array:
        return self._space.spread(rng.random((count, self._space.width)))

    def _toward(self, centre: Array | None, points: Array, rng: np.random.Generator) -> Array:
        """Four in five are pulled part of the way, and leave out the sources that the centre does."""
        if centre is None:
            return points.copy()
        widths = [dimension.width for dimension in self._space.dimensions.values()]
        pull = rng.uniform(0.15, 0.75, (len(points), len(widths))).repeat(widths, axis=1)
        pull[:, self._is_share & (centre == 0)] = 1
        pull[4::5] = 0
        return self._space.snap(points + pull * self._has_prior * (centre - points))

    def _neighbours(self, leaders: Array, count: int, reach: float, rng: np.random.Generator) -> Array:
        """`reach` is a typical move, as a share of a parameter's range."""
        scale = (
            reach * rng.uniform(0.2, 1.6, (count, 1)) * (rng.random((count, len(self._space.names))) < 0.6)
        )
        return self._space.move(leaders[rng.integers(len(leaders), size=count)], scale, rng)

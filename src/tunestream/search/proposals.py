"""New configurations: a space-filling initial design, then Bayesian optimisation."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np

from tunestream.search.dimensions import NO_PRIOR, Array
from tunestream.search.gaussian_process import GaussianProcess, Posterior, PriorMean, rows_to_fit
from tunestream.search.history import Params, TrialHistory
from tunestream.search.history_table import HistoryTable, point_key
from tunestream.search.mixture import Mixture
from tunestream.search.rank_reliability import DESIGN_SIZE, lowest_reliable_rung
from tunestream.search.ranks import scores
from tunestream.search.space import Space

_POOL_SIZE = 16
"""While exploring, each proposal is the best of this many random candidates, which keeps them diverse."""
_WIDENING = 1.6
"""Half are drawn from ranges this much wider and then clipped, since the optimum is often on a bound."""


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


def score_trials(space: Space, trials: Sequence[TrialHistory]) -> tuple[Array, Array]:
    """The points and scores of any history. The steps where most trials paused serve as its rungs."""
    stops, counts = np.unique([step for trial in trials for step, _ in trial.curve], return_counts=True)
    milestones = {*stops[np.argsort(-counts, kind="stable")[:8]], stops.max(initial=1)}
    table = HistoryTable(space, sorted(int(milestone) for milestone in milestones)).update(trials)
    filled = (~np.isnan(table.values)).sum(0)
    base = lowest_reliable_rung(table.values, int((filled >= 0.8 * filled.max()).argmax()))
    return table.points, scores(table.values[:, base:], table.failed)


@dataclass(frozen=True)
class _Fit:
    """A fitted model and its candidates, which several proposals in a row reuse."""

    key: tuple[object, ...]
    """The inputs of the fit, as a cache key."""
    known: int
    """How many trials it was fitted on."""
    model: GaussianProcess
    candidates: Array
    posterior: Posterior
    pending: Array
    leader: Array


class Proposer:
    def __init__(self, space: Space, seed: int, earlier: Sequence[TrialHistory]) -> None:
        self._space, self._seed = space, seed
        self._last_fit: _Fit | None = None
        self._has_prior = np.zeros(space.width, bool)
        for name, dimension in space.dimensions.items():
            self._has_prior[space.columns[name]] = dimension.prior is not NO_PRIOR
        self._earlier: GaussianProcess | None = None
        self._earlier_best = np.empty((0, space.width))
        points, scored = score_trials(space, earlier)
        rows = rows_to_fit(scored, generator(seed, 1))
        if len(rows) and space.width:
            self._earlier = GaussianProcess(space, points[rows], scored[rows])
            self._earlier_best = points[
                [row for row in rows[:3] if earlier[row].state in ("paused", "finished")]
            ]

    def propose(self, table: HistoryTable, base: int, design_size: int, exploring: bool) -> Params | None:
        """`base` is the lowest rung to score. None once the space is exhausted."""
        ranked: Iterable[Array] = self._design
        if (params := first_untried(self._space, table, self._earlier_best)) is not None:
            return params
        if len(table) >= design_size and self._space.width and (fit := self._fit(table, base, exploring)):
            ranked = fit.candidates[self._order(fit, table, exploring)]
            if not exploring:
                ranked = chain(self._ablations(table, fit.leader), ranked)
        params = first_untried(self._space, table, ranked)
        return random_untried(self._space, table, self._seed) if params is None else params

    @cached_property
    def _design(self) -> Array:
        """A Latin hypercube: each parameter's range is covered evenly."""
        rng = generator(self._seed, 2)
        if self._earlier:
            pools = self._draw(rng.random((DESIGN_SIZE * _POOL_SIZE, self._space.width)), rng)
            best = self._earlier.mean(pools).reshape(DESIGN_SIZE, _POOL_SIZE).argmin(1)
            best[2::3] = 0  # The earlier study may have had another task.
            return np.asarray(pools[np.arange(DESIGN_SIZE) * _POOL_SIZE + best])
        shape = (DESIGN_SIZE, self._space.width)
        return self._draw((rng.random(shape).argsort(0) + rng.random(shape)) / DESIGN_SIZE, rng)

    def _draw(self, uniform: Array, rng: np.random.Generator) -> Array:
        """Random points. Four in five are pulled toward the priors."""
        points, centre = self._space.spread(uniform), self._space.centre
        if not self._has_prior.any():
            return points
        widths = [dimension.width for dimension in self._space.dimensions.values()]
        pull = rng.uniform(0.15, 0.75, (len(points), len(widths))).repeat(widths, axis=1) * self._has_prior
        pull[4::5] = 0
        return self._space.snap(points + pull * (centre - points))

    def _widened_uniform(self, count: int, rng: np.random.Generator) -> Array:
        """Random numbers for `_draw`. In several dimensions, uniform ones would rarely be near a corner."""
        uniform = rng.random((count, self._space.width))
        widths = np.array([dimension.width for dimension in self._space.dimensions.values()])
        widened = (rng.random((count, 1)) < 0.5) & (widths == 1).repeat(widths)
        return np.where(widened, np.clip(0.5 + _WIDENING * (uniform - 0.5), 0, 1), uniform)

    @cached_property
    def _prior_mean(self) -> PriorMean | None:
        if self._earlier:
            return self._earlier.mean
        if not self._has_prior.any():
            return None

        def distance(points: Array) -> Array:
            return np.asarray((points - self._space.centre) ** 2 @ self._has_prior)

        typical = distance(
            self._space.spread(generator(self._seed, 3).random((64, self._space.width)))
        ).mean()
        return lambda points: distance(points) / (typical or 1)

    def _fit(self, table: HistoryTable, base: int, exploring: bool) -> _Fit | None:
        # Refit only every `size` trials, counted from the start, so that a resumed study gets the same fit.
        size = min(max(len(table) // 10, 1), 8 if exploring else 4)
        size = max(size, (len(table) - 1000) // 40)  # In a huge study a few more trials change little.
        known = len(table) - len(table) % size
        key = (table, known, size, base, exploring, table.version[:known].max())
        if self._last_fit and self._last_fit.key == key:
            return self._last_fit
        rng, values = generator(self._seed, 4, known), table.values[:known, base:]
        scored = scores(values, table.failed[:known])
        rows = rows_to_fit(scored, rng)
        if len(rows) < 3:
            return None
        # Shrink the worse-than-median scores: their large differences would dominate the fit.
        targets = np.where(scored[rows] > 0, 0.3 * scored[rows], scored[rows])
        highest_rungs = ((~np.isnan(values[rows])) * np.arange(values.shape[1])).max(1)
        model = GaussianProcess(
            self._space, table.points[rows], targets, 0.6**highest_rungs, self._prior_mean
        )
        candidates = self._draw(self._widened_uniform(size * _POOL_SIZE if exploring else 40, rng), rng)
        if not exploring:
            candidates = np.concatenate([candidates, self._neighbours(table.points[rows[:5]], rng)])
        pending = table.points[:known][np.isnan(scored) & table.running[:known]]
        posterior, leader = model.posterior(candidates), table.points[rows[0]].copy()
        self._last_fit = _Fit(key, known, model, candidates, posterior, pending, leader)
        return self._last_fit

    def _ablations(self, table: HistoryTable, leader: Array) -> Iterator[Array]:
        """The leader without each source in turn. With all else equal, even a small effect shows."""
        for name, dimension in self._space.dimensions.items():
            if isinstance(dimension, Mixture) and dimension.width <= max(4, len(table) // 4):
                columns = self._space.columns[name]
                for shares in dimension.without_each(self._space.centre[columns]):
                    if abs(table.points[:, columns] - shares).max(1).min() > 1e-3:
                        point = leader.copy()
                        point[columns] = shares
                        yield point

    def _neighbours(self, leaders: Array, rng: np.random.Generator, count: int = 140) -> Array:
        moves = rng.random((count, len(self._space.names))) < 0.6
        scale = rng.choice([0.02, 0.08, 0.2, 0.35], (count, 1), p=[0.1, 0.3, 0.3, 0.3]) * moves
        return self._space.move(leaders[rng.integers(len(leaders), size=count)], scale, rng)

    def _order(self, fit: _Fit, table: HistoryTable, exploring: bool) -> np.ndarray:
        """The candidates, sorted by their lower confidence bound."""
        known, posterior = fit.known, fit.posterior
        if exploring:
            first = (len(table) - known) * _POOL_SIZE
            pool = slice(first, first + _POOL_SIZE)
            return first + np.argsort(
                posterior.mean[pool] - 0.3 * np.sqrt(posterior.variance[pool]), kind="stable"
            )
        pending = np.concatenate([fit.pending[-32:], table.points[known:]])
        return np.argsort(
            posterior.mean - 2 * np.sqrt(fit.model.variance_given(posterior, pending)), kind="stable"
        )

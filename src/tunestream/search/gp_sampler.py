"""The default sampler: a space-filling initial design, then Bayesian optimisation."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tunestream.search.dimensions import NO_PRIOR, Array, Range
from tunestream.search.forecast import Forecast
from tunestream.search.gaussian_process import PriorMean
from tunestream.search.history import Params, TrialHistory, progress_key
from tunestream.search.history_table import MAX_DESIGN_SIZE, HistoryTable, point_key
from tunestream.search.mixture import Mixture
from tunestream.search.sampler import Branch, Sampler, generator

_MARGIN = 0.175
"""A trial that can't resume is dear, so the design leaves out this much at the ends of a range."""
_NOISY = 0.4
"""From this share of the scores' variance on, a leader is too much luck to be worth searching around."""


class GaussianProcessSampler(Sampler):
    def __init__(self, branch: Branch, seed: int, earlier: Sequence[TrialHistory] = ()) -> None:
        super().__init__(branch, seed, earlier)
        space = self.space
        self._has_prior, self._is_share, self._is_range = np.zeros((3, space.width), bool)
        for name, dimension in space.dimensions.items():
            self._has_prior[space.columns[name]] = dimension.prior is not NO_PRIOR
            self._is_share[space.columns[name]] = isinstance(dimension, Mixture)
            self._is_range[space.columns[name]] = isinstance(dimension, Range)
        scored = [trial for trial in earlier if trial.curve and trial.state in ("paused", "finished")]
        self._earlier_best = [space.encode(trial.params) for trial in sorted(scored, key=progress_key)[:3]]
        table = HistoryTable.of_trials(space, earlier) if scored and space.width else None
        self._earlier = Forecast(table, everywhere=True).model if table else None

    def sample(self, history: HistoryTable) -> Params | None:
        if len(history) < history.design_size and not history.misleads:
            return self.untried(history, [*self._earlier_best, *self._initial_design(history)])
        forecast = Forecast(history, self.prior_mean(history))
        rng = generator(self.seed, 4, len(history))
        if not len(forecast.rows):
            return self.untried(history)
        if history.misleads or history.first == history.top:
            return self.untried(history, self._to_improve(history, forecast, rng))
        if history.has_few_starts:  # A bad trial is ended early, so a bold guess costs little.
            leaders = history.points[forecast.best_first()[:3]]
            points = np.concatenate([self._uniform(64, rng), self._neighbours(leaders, 256, 0.35, rng)])
            worth = _expected_improvement(history, forecast, points, 4)
            return self.untried(history, points[np.argsort(-worth, kind="stable")])
        return self.untried(history, self._to_explore(history, forecast, rng))

    def prior_mean(self, history: HistoryTable) -> PriorMean | None:
        if earlier := self._earlier:
            return lambda points: earlier.posterior(points).mean
        if (centre := self._centre(history)) is not None:
            spread = self._uniform(64, generator(self.seed, 3))
            typical = ((spread - centre) ** 2 @ self._has_prior).mean() or 1
            return lambda points: (points - centre) ** 2 @ self._has_prior / typical
        if history.fidelity.resumable:
            return None
        # People set a range around the values that they expect.
        return lambda points: 12 * (points - 0.5) ** 2 @ self._is_range / max(1, self._is_range.sum())

    def _initial_design(self, history: HistoryTable) -> Array:
        rng, points = generator(self.seed, 1), self._latin_hypercube
        if not history.fidelity.resumable and history.top:
            points = self.space.snap(
                points + _MARGIN * (self._is_range & ~self._has_prior) * (1 - 2 * points)
            )
        points = self._toward(self._centre(history), points, rng)
        if self._earlier:  # It chooses two in three, not all: it may have had another task.
            for row in (row for row in range(MAX_DESIGN_SIZE) if row % 3):
                pool = self._uniform(16, rng)
                points[row] = pool[self._earlier.posterior(pool).mean.argmin()]
        # A parameter that no trial has varied yet, as in a space that was widened, is varied first.
        is_constant = (history.points == history.points[:1]).all(0) & (len(history) > 2)
        repeats = (points[:, None] == history.points[:1])[..., is_constant].sum((1, 2))
        return points[np.argsort(repeats, kind="stable")]

    @cached_property
    def _latin_hypercube(self) -> Array:
        """Nested, so that it covers each range evenly wherever it is cut off."""
        rng, size = generator(self.seed, 2), MAX_DESIGN_SIZE
        strata = np.array([int(f"{index:04b}"[::-1], 2) for index in range(size)])
        # In every column, the first 2, 4, 8 and 16 points each fall into as many equal parts of the range.
        blocks = [[0], [1], [2, 3], range(4, 8), range(8, 16)]
        columns = [
            strata[np.concatenate([rng.permutation(block) for block in blocks])] ^ rng.integers(size)
            for _ in range(self.space.width)
        ]
        return self.space.spread((np.array(columns) + rng.random((self.space.width, size))).T / size)

    def _to_explore(self, history: HistoryTable, forecast: Forecast, rng: np.random.Generator) -> Array:
        """For a short trial: a few candidates by their lower confidence bound, the safe ones first."""
        # The leaders are known once a trial has been finished, or the space has been covered.
        has_finalist = (history.attempted[self.has_default :] >= history.rungs[-1]).any()
        has_leaders = has_finalist or history.covers_the_space or not history.fidelity.resumable
        is_local = has_leaders and forecast.model.kernel.noise < _NOISY
        points = self._toward(self._centre(history), self._uniform(8 if is_local else 12, rng), rng)
        if is_local:
            leaders = history.points[forecast.best_first()[:5]]
            points = np.concatenate([points, self._neighbours(leaders, 32, 0.45, rng)])
        final = forecast.model.posterior(points)
        bound = final.mean - final.std
        if is_local:  # Neighbours would otherwise pile up on the leader.
            bound += 2 * forecast.crowding(points, history.points) - 1.5 * final.std
        return points[np.lexsort((bound, forecast.risk(points) > 0.5))]

    def _to_improve(self, history: HistoryTable, forecast: Forecast, rng: np.random.Generator) -> Array:
        """For a full run: candidates by their expected improvement, from a random search that narrows."""
        leaders = history.points[forecast.best_first()[:3]]
        points, worth = np.empty((0, self.space.width)), np.empty(0)
        new = np.concatenate([self._uniform(128, rng), self._neighbours(leaders, 64, 0.15, rng)])
        for reach in (0.1, 0.03, 0.01, 0.003, 0):
            # With few runs, the full uncertainty would send most of them to the corners.
            worth = np.concatenate([worth, _expected_improvement(history, forecast, new, 0.7)])
            points, order = np.concatenate([points, new]), np.argsort(-worth, kind="stable")
            if reach:
                new = self._neighbours(np.concatenate([points[order[:4]], leaders[:1]]), 64, reach, rng)
        return points[order]

    def _centre(self, history: HistoryTable) -> Array | None:
        """The priors, or a queued configuration that does better. None without priors, or if they failed."""
        failed = any(trial.state in ("diverged", "failed") for trial in history.trials[:1])
        if not self._has_prior.any() or (failed and (history.points[0] == self.space.centre).all()):
            return None
        rows = [row for row, p in enumerate(history.points[: len(self.queue)]) if point_key(p) in self.queue]
        for column in history.values[rows].T[::-1]:
            if len(rows) > 1 and not np.isnan(column).any():
                return np.asarray(history.points[rows[column.argmin()]])
        return self.space.centre

    def _uniform(self, count: int, rng: np.random.Generator) -> Array:
        return self.space.spread(rng.random((count, self.space.width)))

    def _toward(self, centre: Array | None, points: Array, rng: np.random.Generator) -> Array:
        """Four in five are pulled part of the way, and leave out the sources that the centre does."""
        if centre is None:
            return points.copy()
        widths = [dimension.width for dimension in self.space.dimensions.values()]
        pull = rng.uniform(0.15, 0.75, (len(points), len(widths))).repeat(widths, axis=1)
        pull[:, self._is_share & (centre == 0)] = 1
        pull[4::5] = 0
        return self.space.snap(points + pull * self._has_prior * (centre - points))

    def _neighbours(self, leaders: Array, count: int, reach: float, rng: np.random.Generator) -> Array:
        """`reach` is a typical move, as a share of a parameter's range."""
        scale = reach * rng.uniform(0.2, 1.6, (count, 1)) * (rng.random((count, len(self.space.names))) < 0.6)
        return self.space.move(leaders[rng.integers(len(leaders), size=count)], scale, rng)


def _expected_improvement(history: HistoryTable, forecast: Forecast, points: Array, optimism: float) -> Array:
    """Less near a running trial, and where trials diverge."""
    final = forecast.model.posterior(points)
    std = optimism * final.std
    z = (forecast.best_score - final.mean) / std
    below = np.array([math.erfc(-value / math.sqrt(2)) / 2 for value in z.tolist()])
    gain = std * (z * below + np.exp(-z * z / 2) / math.sqrt(2 * math.pi))
    crowding = forecast.crowding(points, history.points[history.running])
    return np.asarray(gain * np.exp(-3 * crowding) * (1 - forecast.risk(points)))

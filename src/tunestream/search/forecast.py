"""What the scores so far say about how any configuration, new or paused, would end."""

from functools import cached_property, lru_cache

import numpy as np

from tunestream.search.dimensions import Array
from tunestream.search.gaussian_process import GaussianProcess, Kernel, Posterior, PriorMean
from tunestream.search.history_table import HistoryTable, Mask
from tunestream.search.scores import most_informative, scores_of
from tunestream.search.space import Space

_RADIUS = 0.21
"""As a share of each parameter's range, where scores are noisy."""
_MAX_SCORES = 96
"""The model's cost grows with the cube of the number of scores that it reads."""
_MAX_NEIGHBOURS = 200


class Forecast:
    def __init__(
        self, history: HistoryTable, prior_mean: PriorMean | None = None, *, everywhere: bool = False
    ) -> None:
        """It dwells on good trials, unless it must hold `everywhere`."""
        self._history, self.points = history, history.points
        first = history.first if everywhere or not history.misleads else history.top
        values, steps = history.values[:, first:].copy(), np.array(history.rungs[first:])
        self._kernel = _kernel(history, everywhere)
        if not everywhere and len(steps) > 1:
            # Late divergence is a cliff, which would bend a smooth model. It reads only the safe side.
            values[self.risk(self.points, first + 1) > 0.5] = np.nan
        self.scores = scores_of(values, everywhere=everywhere or len(steps) == 1)
        self.rows = most_informative(self.scores, _MAX_SCORES)
        """The trials that the model reads."""
        self.model = GaussianProcess(
            history.space,
            self._kernel,
            self.points[self.rows],
            self.scores[self.rows],
            np.log(steps / steps[0]),
            prior_mean,
        )
        self.radius = _RADIUS * float(np.clip(np.sqrt(self.model.kernel.noise / 0.3), 0.4, 1))
        """Configurations this near each other are repeats. The less noise, the nearer they may lie."""

    def final_scores(self, rows: np.ndarray) -> Posterior:
        own = np.full(len(self.points), -1)
        own[self.rows] = np.arange(len(self.rows))
        return self.model.posterior(self.points[rows], own[rows])

    @cached_property
    def _known(self) -> Array:
        return self.final_scores(self.rows).mean

    @property
    def best_score(self) -> float:
        return float(self._known.min())

    def best_first(self) -> np.ndarray:
        return self.rows[np.argsort(self._known, kind="stable")]

    def crowding(self, points: Array, others: Array) -> Array:
        """About how many of `others` each point would repeat."""
        return np.asarray(np.exp(-_squared(points, others) / (points.shape[1] * self.radius**2)).sum(1))

    def risk(self, points: Array, lowest: int = 0) -> Array:
        """The chance of diverging, if the edge lies anywhere between the nearest trials that did and didn't.

        It reads the rungs from `lowest` up. On one where all diverged, the trial that lies furthest from
        them stands in for one that didn't.
        """
        history, risk = self._history, np.zeros(len(points))

        def distances(these: Array, to: Mask) -> Array:
            pair = these, history.points[to][-_MAX_NEIGHBOURS:]
            squared = _squared(*(history.space.features(each) * self._kernel.scales for each in pair))
            return np.asarray(np.sqrt(squared.min(1)) + 1e-9)

        for rung in (rung for rung in range(lowest, history.top + 1) if history.diverged[:, rung].any()):
            diverged = history.diverged[:, rung]
            away, sound = distances(points, diverged), ~diverged & ~np.isnan(history.values[:, rung])
            way = (
                away + distances(points, sound) if sound.any() else distances(history.points, diverged).max()
            )
            risk = np.maximum(risk, 1 - away / way)
        return risk


def _squared(points: Array, others: Array) -> Array:
    return np.asarray(np.maximum((points**2).sum(1)[:, None] + (others**2).sum(1) - 2 * points @ others.T, 0))


def _kernel(history: HistoryTable, everywhere: bool) -> Kernel:
    """Fitted on the rung with the most scores, and again only once their number has grown by some part."""
    known = ~np.isnan(history.values)
    rung = known.sum(0).argmax()
    rows, everywhere = np.flatnonzero(known[:, rung]), everywhere or rung == history.top
    rows = rows[: len(rows) - len(rows) % 2 ** max(0, len(rows).bit_length() - (4 if everywhere else 3))]
    return _fitted(
        history.space, history.points[rows].tobytes(), history.values[rows, rung].tobytes(), everywhere
    )


@lru_cache(maxsize=2)
def _fitted(space: Space, points: bytes, values: bytes, everywhere: bool) -> Kernel:
    scores = scores_of(np.frombuffer(values)[:, None], everywhere=everywhere)
    rows = most_informative(scores, _MAX_SCORES)
    features = space.features(np.frombuffer(points).reshape(len(scores), space.width)[rows])
    return Kernel.fit(features, scores[rows, 0])

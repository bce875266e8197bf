"""What the scores so far say about how any configuration, new or paused, would end."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from tunestream.search.dimensions import Array
from tunestream.search.gaussian_process import GaussianProcess, Kernel, Posterior, PriorMean
from tunestream.search.history import TrialHistory
from tunestream.search.history_table import HistoryTable
from tunestream.search.scores import most_telling, scores_of
from tunestream.search.space import Space

_RADIUS = 0.21
"""As a share of each parameter's range, where scores are noisy."""
_MOST_SCORES = 96
"""That the model is given. Its cost grows with the cube of their number."""


class Forecast:
    def __init__(
        self,
        space: Space,
        table: HistoryTable,
        first: int,
        prior_mean: PriorMean | None = None,
        *,
        everywhere: bool = False,
    ) -> None:
        """It reads the rungs from `first` up. It dwells on good trials, unless it must hold `everywhere`."""
        steps = np.array(table.milestones[first:])
        self.points = table.points
        self.scores = scores_of(table.values[:, first:], everywhere=everywhere or len(steps) == 1)
        self.rows = most_telling(self.scores, _MOST_SCORES)
        """The trials that the model knows."""
        self.model = GaussianProcess(
            space,
            _kernel(space, table, everywhere),
            table.points[self.rows],
            self.scores[self.rows],
            np.log(steps / steps[0]),
            prior_mean,
        )
        self.radius = _RADIUS * float(np.clip(np.sqrt(self.model.kernel.noise / 0.3), 0.4, 1))
        """Configurations this near each other are repeats. The less noise, the nearer they may lie."""

    @classmethod
    def of_history(cls, space: Space, trials: Sequence[TrialHistory]) -> "Forecast":
        """For trials that paused anywhere: the steps where most of them did serve as rungs."""
        stops, counts = np.unique([step for trial in trials for step, _ in trial.curve], return_counts=True)
        milestones = {*stops[np.argsort(-counts, kind="stable")[:3]], stops.max(initial=1)} - {0}
        return cls(
            space, HistoryTable(space, sorted(map(int, milestones))).update(trials), 0, everywhere=True
        )

    def of_trials(self, rows: np.ndarray) -> Posterior:
        own = np.full(len(self.points), -1)
        own[self.rows] = np.arange(len(self.rows))
        return self.model.posterior(self.points[rows], own[rows])

    def crowding(self, points: Array, others: Array) -> Array:
        """About how many of `others` each point would repeat."""
        squared = (points**2).sum(1)[:, None] + (others**2).sum(1) - 2 * points @ others.T
        return np.asarray(np.exp(-squared / (points.shape[1] * self.radius**2)).sum(1))

    def best_first(self) -> np.ndarray:
        return self.rows[np.argsort(self.of_trials(self.rows).mean, kind="stable")]


def _kernel(space: Space, table: HistoryTable, everywhere: bool) -> Kernel:
    """Fitted on the rung with the most scores, and again only once their number has grown by some part."""
    known = ~np.isnan(table.values)
    rung = known.sum(0).argmax()
    rows, everywhere = np.flatnonzero(known[:, rung]), everywhere or rung == len(table.milestones) - 1
    rows = rows[: len(rows) - len(rows) % 2 ** max(0, len(rows).bit_length() - (4 if everywhere else 3))]
    return _fitted(space, table.points[rows].tobytes(), table.values[rows, rung].tobytes(), everywhere)


@lru_cache(maxsize=2)
def _fitted(space: Space, points: bytes, values: bytes, everywhere: bool) -> Kernel:
    scores = scores_of(np.frombuffer(values)[:, None], everywhere=everywhere)
    rows = most_telling(scores, _MOST_SCORES)
    features = space.features(np.frombuffer(points).reshape(len(scores), space.width)[rows])
    return Kernel.fit(features, scores[rows, 0])

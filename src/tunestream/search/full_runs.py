"""Posterior draws of a full run's score, as a function of the configuration."""

import numpy as np

from tunestream.search.dimensions import Array
from tunestream.search.sampler import generator
from tunestream.search.space import Space

_DRAWS, _BURN_IN, _MOVES_PER_DRAW = 48, 16, 3
_LEAST_NOISE = 0.05
"""Of the scores' range. Finalists huddle where the score is flat, which says little of the space around."""


class FullRunModel:
    """A rung's scores are those of the rung below, with each parameter's effect rescaled, plus new effects.

    A function is a weighted sum of random cosines. The scales are sampled with the weights, so short runs
    suggest the shape of an effect, and only the trials that went on give its size.
    """

    def __init__(self, space: Space, points: Array, scores: Array) -> None:
        """`scores` has a row for each point and a column for each rung, with NaN where there is none."""
        self._space, rng = space, generator(0)
        sizes = [d.features(points[:, space.columns[n]]).shape[1] for n, d in space.dimensions.items()]
        owners, count = np.repeat(np.eye(len(sizes)), sizes, axis=0), max(256, 16 * sum(sizes))
        # Half of the cosines run along one feature, and the others across two, where effects are smaller.
        pairs = np.stack([np.arange(count) % len(owners), rng.integers(len(owners), size=count)])
        pairs[1, : count // 2] = pairs[0, : count // 2]
        self._frequencies, self._phases = np.zeros((len(owners), count)), rng.uniform(0, 2 * np.pi, count)
        self._frequencies[pairs, np.arange(count)] = 3 * rng.standard_t(4, pairs.shape)
        self._owners = owners[pairs].mean(0)
        self._prior = np.where(pairs[0] == pairs[1], 1, 0.2) / (self._owners @ self._owners.sum(0))
        self._weights, everywhere = np.zeros((count, _DRAWS)), space.spread(rng.random((256, space.width)))
        for column in scores.T:
            if (rows := ~np.isnan(column)).sum() > 2 and (extent := np.ptp(column[rows])):
                effects = self._weights.mean(1)[:, None] * self._owners
                effects /= (self._basis(everywhere) @ effects).std(0) + _LEAST_NOISE
                self._weights = self._sample(self._basis(points[rows]), column[rows] / extent, effects, rng)
                self._weights /= self(everywhere).std(0)

    def __call__(self, points: Array) -> Array:
        """A row for each point, and a column for each draw. Over the space, a draw's spread is 1."""
        return self._basis(points) @ self._weights

    def _basis(self, points: Array) -> Array:
        return np.asarray(np.cos(self._space.features(points) @ self._frequencies + self._phases))

    def _sample(self, basis: Array, scores: Array, effects: Array, rng: np.random.Generator) -> Array:
        """By Metropolis moves of `logs`: the variances of each parameter, new effects, the whole, noise."""
        basis, scores, draws = basis - basis.mean(0), scores - scores.mean(), []
        means, stds = np.array([*[(0, 2)] * effects.shape[1], (-1.5, 1), (-1.5, 1.5), (-5, 2)]).T

        def given(logs: Array) -> tuple[float, Array, Array, float, Array]:
            carried = np.hstack([0.3 * self._weights / _DRAWS**0.5, effects * np.exp(logs[:-3] / 2)])
            carried *= np.exp(logs[-2] / 2)
            new = 4 * self._prior * np.exp(self._owners @ logs[:-3] + logs[-3] + logs[-2])
            noise, seen = np.exp(logs[-1]) + _LEAST_NOISE**2, basis @ carried
            covariance = seen @ seen.T + (basis * new) @ basis.T + noise * np.eye(len(scores))
            misfit = np.linalg.slogdet(covariance)[1] + scores @ np.linalg.solve(covariance, scores)
            return (misfit - np.log(noise)) / 2, carried, new, noise, covariance

        state = given(logs := means)
        for _ in range(_BURN_IN + _DRAWS):
            for _ in range(_MOVES_PER_DRAW):
                moved = np.where(rng.random(len(logs)) < 2 / len(logs), rng.normal(means, stds), logs)
                if (proposed := given(moved))[0] - state[0] < rng.exponential():
                    logs, state = moved, proposed
            # A draw from the prior, corrected by what it misses (Matheron's rule).
            _, carried, new, noise, covariance = state
            weights = carried @ rng.normal(size=carried.shape[1]) + rng.normal(0, new**0.5)
            pull = basis.T @ np.linalg.solve(covariance, scores - rng.normal(basis @ weights, noise**0.5))
            draws.append(weights + carried @ (carried.T @ pull) + new * pull)
        return np.transpose(draws[_BURN_IN:])

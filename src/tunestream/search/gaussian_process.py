"""The model of the scores: one Gaussian process over configurations and rungs."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tunestream.search.dimensions import Array
from tunestream.search.space import Space

PriorMean = Callable[[Array], Array]
"""The expected scores of points, from priors or an earlier study. Its weight is learned from the data."""

# The prior mean's weight is itself Gaussian, with this mean and variance.
_WEIGHT_MEAN, _WEIGHT_VARIANCE = 0.4, 0.15
# How much the signal's variance and the noise's grow with each unit of a rung's age.
_SHARED_DRIFT, _OWN_DRIFT = 0.2, 0.35
_LASTING = 0.7
"""The share of the noise that stays with a trial from rung to rung, as that of its seed does."""


@dataclass(frozen=True)
class Kernel:
    """A Matérn 5/2 kernel with a length scale for each feature, a linear trend, and noise."""

    scales: Array
    signal: float
    noise: float
    trend: float

    @classmethod
    def fit(cls, features: Array, scores: Array) -> "Kernel":
        """A few Rprop steps on the log posterior."""
        width = features.shape[1]
        prior_logs = np.log([*[1 / (0.3 * max(width, 2) ** 0.5)] * width, 1, 0.3, 0.3])
        prior_std = np.array([*[0.8] * width, 1, 3, 1])
        logs, step_size, previous = prior_logs.copy(), np.full(width + 3, 0.4), np.zeros(width + 3)
        trend = features @ features.T
        for _ in range(14 if len(scores) >= 4 else 0):
            scaled, variances = features * np.exp(logs[:width]), np.exp(logs[width:])
            signal, noise, slope = variances
            matern, decay = _matern(scaled, scaled)
            root = _inverse_root(signal * matern + slope * trend + 1, noise)
            alpha = root.T @ (root @ scores)
            outer = np.outer(alpha, alpha) - root.T @ root
            weighted = outer * decay
            lengths = ((weighted @ scaled) * scaled).sum(0) - weighted.sum(1) @ scaled**2
            sizes = variances / 2 * [np.vdot(outer, matern), outer.trace(), np.vdot(outer, trend)]
            gradient = np.concatenate([5 / 3 * signal * lengths, sizes]) - (logs - prior_logs) / prior_std**2
            gradient = np.sign(gradient.round(6))  # Rounding error must not decide a direction.
            step_size *= np.where(gradient * previous < 0, 0.5, 1.2)
            logs, previous = logs + step_size * gradient, gradient
        return cls(np.exp(logs[:width]), *np.exp(logs[width:]))

    def __call__(self, a: Array, b: Array) -> Array:
        return np.asarray(self.signal * _matern(a * self.scales, b * self.scales)[0] + self.trend * a @ b.T)


@dataclass(frozen=True)
class Posterior:
    """Of scores at the end of the run."""

    mean: Array
    std: Array


class GaussianProcess:
    """From rung to rung, scores drift as a random walk: in part alike for similar configurations."""

    def __init__(
        self,
        space: Space,
        kernel: Kernel,
        points: Array,
        scores: Array,
        ages: Array,
        prior_mean: PriorMean | None = None,
    ) -> None:
        """`scores` has a row for each point and a column for each rung, with NaN where there is none.

        A rung's age is the logarithm of its step over the first rung's.
        """
        self._space, self.kernel, self._prior_mean = space, kernel, prior_mean
        self._features = space.features(points)
        self._final_age: Array = ages[-1]
        self._rows, rungs = np.nonzero(~np.isnan(scores))
        self._ages, self._expected = ages[rungs], self._expect(points)[self._rows]
        # With several rungs, each has a zero of its own, which doesn't matter to the order of the trials.
        self._level, self._lasting = (1.0, 1.0) if len(ages) == 1 else (0.0, _LASTING)
        age = np.minimum.outer(self._ages, self._ages)
        covariance = kernel(self._features, self._features)[self._rows][:, self._rows]
        covariance *= 1 + _SHARED_DRIFT * age
        covariance += _WEIGHT_VARIANCE * np.outer(self._expected, self._expected)
        covariance += np.equal.outer(self._rows, self._rows) * self._own(age) + np.equal.outer(rungs, rungs)
        self._root = _inverse_root(covariance, kernel.noise * (1 - self._lasting))
        self._whitened = self._root @ (scores[self._rows, rungs] - _WEIGHT_MEAN * self._expected)

    def posterior(self, points: Array, rows: np.ndarray | None = None) -> Posterior:
        """Where the points are trials, `rows` says which of the model's own each one is, or -1 for none."""
        features, expected, kernel = self._space.features(points), self._expect(points), self.kernel
        shared = kernel(features, self._features)[:, self._rows] * (1 + _SHARED_DRIFT * self._ages)
        to_data = shared + _WEIGHT_VARIANCE * np.outer(expected, self._expected) + self._level
        variance = (kernel.signal + kernel.trend * (features**2).sum(1)) * (
            1 + _SHARED_DRIFT * self._final_age
        )
        variance += _WEIGHT_VARIANCE * expected**2 + self._level
        if rows is not None:
            to_data += np.equal.outer(rows, self._rows) * self._own(self._ages)
            variance += self._own(self._final_age)
        whitened = to_data @ self._root.T
        return Posterior(
            whitened @ self._whitened + _WEIGHT_MEAN * expected,
            np.sqrt(np.maximum(variance - (whitened**2).sum(1), 1e-12)),
        )

    def _expect(self, points: Array) -> Array:
        return self._prior_mean(points) if self._prior_mean else np.zeros(len(points))

    def _own(self, age: Array) -> Array:
        return self.kernel.noise * (self._lasting + _OWN_DRIFT * age)


def _matern(a: Array, b: Array) -> tuple[Array, Array]:
    """The kernel, and the factor of it that its gradient needs."""
    squared = np.maximum(5 * ((a * a).sum(1)[:, None] + (b * b).sum(1)) - 10 * a @ b.T, 0)
    distance = np.sqrt(squared)
    decay = np.exp(-distance)
    first = (1 + distance) * decay
    return first + squared / 3 * decay, first


def _inverse_root(covariance: Array, noise: float) -> Array:
    """The inverse of the Cholesky factor."""
    covariance.flat[:: len(covariance) + 1] += noise + 1e-7
    return np.linalg.inv(np.linalg.cholesky(covariance))

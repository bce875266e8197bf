"""A Gaussian process from configurations to scores, small enough to fit in a few milliseconds."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tunestream.search.dimensions import Array
from tunestream.search.space import Space

PriorMean = Callable[[Array], Array]
"""A guess at the scores of points, from priors or an earlier study. The model learns its worth."""

MOST_TRIALS = 70
_FITTING_STEPS = 6
_BELIEF, _DOUBT = 0.4, 0.15  # The mean and variance of the hunch's weight, before any evidence.


@dataclass(frozen=True)
class _Inputs:
    features: Array
    hunch: Array


@dataclass(frozen=True)
class Posterior:
    mean: Array
    variance: Array
    _inputs: _Inputs
    _to_data: Array
    _weights: Array


class Model:
    """A Matérn 3/2 kernel with a length for each feature, plus a linear trend and the hunch."""

    def __init__(
        self,
        space: Space,
        points: Array,
        scores: Array,
        noise: Array | None = None,
        hunch: PriorMean | None = None,
    ) -> None:
        """`noise` is each score's variance relative to the others'."""
        self._space, self._hunch = space, hunch
        self._data = self._inputs(points)
        offset = self._data.hunch.mean()
        self._offset = -_BELIEF * offset
        targets = (scores - scores.mean()) / (scores.std() or 1) - _BELIEF * (self._data.hunch - offset)
        self._fit(targets, np.ones(len(points)) if noise is None else noise)

    def _inputs(self, points: Array) -> _Inputs:
        return _Inputs(
            self._space.features(points), self._hunch(points) if self._hunch else np.zeros(len(points))
        )

    def _fit(self, targets: Array, noise: Array) -> None:
        """A few sign-of-gradient steps on the log posterior. Stopping early also prevents overfitting."""
        features = self._data.features
        width = features.shape[1]
        # The logarithms of: each feature's inverse length, and the variances of signal, noise and trend.
        expected = np.log([*[1 / (0.26 * np.sqrt(max(width, 2)))] * width, 1, 0.1, 0.3])
        spread = np.array([*[0.8] * width, 1, 1.5, 1])
        logs, stride, previous = expected.copy(), np.full(width + 3, 0.4), np.zeros(width + 3)
        trend, diagonal = features @ features.T, np.diag_indices(len(targets))
        fixed = 0.5 + _DOUBT * np.outer(self._data.hunch, self._data.hunch)
        for step in range(_FITTING_STEPS + 1):
            self._scales, (self._signal, self.noise, self._trend) = np.exp(logs[:width]), np.exp(logs[width:])
            scaled = features * self._scales
            matern, decay = _matern(scaled, scaled)
            kernel = self._signal * matern + self._trend * trend + fixed
            kernel[diagonal] += self.noise * noise + 1e-4
            self._inverse = np.linalg.inv(kernel)
            self._alpha = self._inverse @ targets
            if step == _FITTING_STEPS:
                return
            pull = np.outer(self._alpha, self._alpha) - self._inverse
            near = pull * decay
            lengths = 3 * self._signal * (((near @ scaled) * scaled).sum(0) - near.sum(1) @ scaled**2)
            variances = np.exp(logs[width:]) * [
                np.vdot(pull, matern),
                pull[diagonal] @ noise,
                np.vdot(pull, trend),
            ]
            gradient = np.concatenate([lengths, variances / 2]) - (logs - expected) / spread**2
            gradient = np.sign(gradient.round(9))  # Rounding error must not decide a direction.
            stride *= np.where(gradient * previous < 0, 0.5, 1.1)
            logs, previous = logs + stride * gradient, gradient

    def _kernel(self, a: _Inputs, b: _Inputs) -> Array:
        matern, _ = _matern(a.features * self._scales, b.features * self._scales)
        trend = self._trend * a.features @ b.features.T
        return np.asarray(self._signal * matern + trend + _DOUBT * np.outer(a.hunch, b.hunch) + 0.5)

    def mean(self, points: Array) -> Array:
        """In standard deviations of the scores."""
        inputs = self._inputs(points)
        return np.asarray(
            self._kernel(inputs, self._data) @ self._alpha + _BELIEF * inputs.hunch + self._offset
        )

    def forecast(self, points: Array) -> Posterior:
        inputs = self._inputs(points)
        to_data = self._kernel(inputs, self._data)
        weights = to_data @ self._inverse
        prior = self._signal + self._trend * (inputs.features**2).sum(1) + _DOUBT * inputs.hunch**2 + 0.5
        mean = to_data @ self._alpha + _BELIEF * inputs.hunch + self._offset
        return Posterior(mean, np.maximum(prior - (weights * to_data).sum(1), 1e-9), inputs, to_data, weights)

    def covariance(self, a: Posterior, b: Posterior) -> Array:
        return np.asarray(self._kernel(a._inputs, b._inputs) - a._weights @ b._to_data.T)

    def variance_given(self, forecast: Posterior, pending: Array) -> Array:
        """The variance that will remain once the pending points have their scores."""
        if not len(pending):
            return forecast.variance
        others = self.forecast(pending)
        among = self.covariance(others, others) + (0.3 * self.noise + 1e-4) * np.eye(len(pending))
        between = self.covariance(forecast, others)
        return np.asarray(
            np.maximum(forecast.variance - (between @ np.linalg.inv(among) * between).sum(1), 1e-9)
        )


def _matern(a: Array, b: Array) -> tuple[Array, Array]:
    """The kernel, and the factor of it that its gradient needs."""
    distance = np.sqrt(3 * np.maximum((a * a).sum(1)[:, None] + (b * b).sum(1) - 2 * a @ b.T, 0))
    decay = np.exp(-distance)
    return (1 + distance) * decay, decay


def most_telling(scores: Array, rng: np.random.Generator, most: int = MOST_TRIALS) -> np.ndarray:
    """The rows to fit, best first: all that have a score, or else the best ones and a sample of the rest."""
    rows = np.argsort(scores, kind="stable")[: (~np.isnan(scores)).sum()]
    if len(rows) <= most:
        return rows
    return np.concatenate([rows[: most // 2], rng.choice(rows[most // 2 :], most // 2, replace=False)])

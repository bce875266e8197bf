"""A Gaussian process from configurations to scores, small enough to fit in a few milliseconds."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tunestream.search.dimensions import Array
from tunestream.search.space import Space

PriorMean = Callable[[Array], Array]
"""The expected scores of points, from priors or an earlier study. Its weight is learned from the data."""

MAX_FIT_TRIALS = 70
_FITTING_STEPS = 6
# The prior mean's weight is itself Gaussian, with this mean and variance.
_WEIGHT_MEAN, _WEIGHT_VARIANCE = 0.4, 0.15


@dataclass(frozen=True)
class _Inputs:
    features: Array
    prior_mean: Array


@dataclass(frozen=True)
class Posterior:
    mean: Array
    variance: Array
    _inputs: _Inputs
    _to_data: Array
    _weights: Array


class GaussianProcess:
    """A Matérn 3/2 kernel with a length scale for each feature, plus a linear trend and the prior mean."""

    def __init__(
        self,
        space: Space,
        points: Array,
        scores: Array,
        noise: Array | None = None,
        prior_mean: PriorMean | None = None,
    ) -> None:
        """`noise` is each score's variance relative to the others'."""
        self._space, self._prior_mean = space, prior_mean
        self._data = self._inputs(points)
        offset = self._data.prior_mean.mean()
        self._offset = -_WEIGHT_MEAN * offset
        targets = (scores - scores.mean()) / (scores.std() or 1) - _WEIGHT_MEAN * (
            self._data.prior_mean - offset
        )
        self._fit(targets, np.ones(len(points)) if noise is None else noise)

    def _inputs(self, points: Array) -> _Inputs:
        return _Inputs(
            self._space.features(points),
            self._prior_mean(points) if self._prior_mean else np.zeros(len(points)),
        )

    def _fit(self, targets: Array, noise: Array) -> None:
        """A few Rprop steps on the log posterior. Stopping early also prevents overfitting."""
        features = self._data.features
        width = features.shape[1]
        # The logarithms of each inverse length scale, and of the variances of signal, noise and trend.
        prior_logs = np.log([*[1 / (0.26 * np.sqrt(max(width, 2)))] * width, 1, 0.1, 0.3])
        prior_std = np.array([*[0.8] * width, 1, 1.5, 1])
        logs, step_size, previous = prior_logs.copy(), np.full(width + 3, 0.4), np.zeros(width + 3)
        trend, diagonal = features @ features.T, np.diag_indices(len(targets))
        fixed = 0.5 + _WEIGHT_VARIANCE * np.outer(self._data.prior_mean, self._data.prior_mean)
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
            kernel_gradient = np.outer(self._alpha, self._alpha) - self._inverse
            weighted_decay = kernel_gradient * decay
            lengths = (
                3
                * self._signal
                * (((weighted_decay @ scaled) * scaled).sum(0) - weighted_decay.sum(1) @ scaled**2)
            )
            variances = np.exp(logs[width:]) * [
                np.vdot(kernel_gradient, matern),
                kernel_gradient[diagonal] @ noise,
                np.vdot(kernel_gradient, trend),
            ]
            gradient = np.concatenate([lengths, variances / 2]) - (logs - prior_logs) / prior_std**2
            gradient = np.sign(gradient.round(9))  # Rounding error must not decide a direction.
            step_size *= np.where(gradient * previous < 0, 0.5, 1.1)
            logs, previous = logs + step_size * gradient, gradient

    def _kernel(self, a: _Inputs, b: _Inputs) -> Array:
        matern, _ = _matern(a.features * self._scales, b.features * self._scales)
        trend = self._trend * a.features @ b.features.T
        return np.asarray(
            self._signal * matern + trend + _WEIGHT_VARIANCE * np.outer(a.prior_mean, b.prior_mean) + 0.5
        )

    def mean(self, points: Array) -> Array:
        """In standard deviations of the scores."""
        inputs = self._inputs(points)
        return np.asarray(
            self._kernel(inputs, self._data) @ self._alpha + _WEIGHT_MEAN * inputs.prior_mean + self._offset
        )

    def posterior(self, points: Array) -> Posterior:
        inputs = self._inputs(points)
        to_data = self._kernel(inputs, self._data)
        weights = to_data @ self._inverse
        prior = (
            self._signal
            + self._trend * (inputs.features**2).sum(1)
            + _WEIGHT_VARIANCE * inputs.prior_mean**2
            + 0.5
        )
        mean = to_data @ self._alpha + _WEIGHT_MEAN * inputs.prior_mean + self._offset
        return Posterior(mean, np.maximum(prior - (weights * to_data).sum(1), 1e-9), inputs, to_data, weights)

    def covariance(self, a: Posterior, b: Posterior) -> Array:
        return np.asarray(self._kernel(a._inputs, b._inputs) - a._weights @ b._to_data.T)

    def variance_given(self, posterior: Posterior, pending: Array) -> Array:
        """The variance that will remain once the pending points have their scores."""
        if not len(pending):
            return posterior.variance
        others = self.posterior(pending)
        among = self.covariance(others, others) + (0.3 * self.noise + 1e-4) * np.eye(len(pending))
        between = self.covariance(posterior, others)
        return np.asarray(
            np.maximum(posterior.variance - (between @ np.linalg.inv(among) * between).sum(1), 1e-9)
        )


def _matern(a: Array, b: Array) -> tuple[Array, Array]:
    """The kernel, and the factor of it that its gradient needs."""
    distance = np.sqrt(3 * np.maximum((a * a).sum(1)[:, None] + (b * b).sum(1) - 2 * a @ b.T, 0))
    decay = np.exp(-distance)
    return (1 + distance) * decay, decay


def rows_to_fit(scores: Array, rng: np.random.Generator, limit: int = MAX_FIT_TRIALS) -> np.ndarray:
    """The rows to fit, best first: all that have a score, or else the best ones and a sample of the rest."""
    rows = np.argsort(scores, kind="stable")[: (~np.isnan(scores)).sum()]
    if len(rows) <= limit:
        return rows
    return np.concatenate([rows[: limit // 2], rng.choice(rows[limit // 2 :], limit // 2, replace=False)])

"""Parameter importances and the effects of sources, estimated with the search's Gaussian process."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import mode
from typing import Literal, TypedDict

import numpy as np

from tunestream.search.dimensions import Array, Choice, Range, is_number
from tunestream.search.forecast import Forecast
from tunestream.search.gaussian_process import GaussianProcess
from tunestream.search.history import Params, TrialHistory
from tunestream.search.mixture import Mixture
from tunestream.search.sampler import generator
from tunestream.search.space import Space

_MIN_TRIALS = 5
_IMPORTANCE_POINTS = 512
_MOST_DRIFT = 0.5
"""Of the spread on the second rung, the share that may be new since the first."""


class SourceEffect(TypedDict):
    effect: float
    """The gain from an equal share of the source over none, in standard deviations of the trials' scores."""
    low: float
    high: float
    """The ends of the effect's 80% interval."""
    verdict: Literal["helped", "hurt", "unclear"]


def fit_model(space: Space, trials: Sequence[TrialHistory]) -> tuple[GaussianProcess, Array] | None:
    """The model and the points it was fitted to, best first. None if trials are too few or all tie."""
    if len(trials) < _MIN_TRIALS or not space.width:
        return None
    forecast = Forecast.of_trials(space, trials)
    if len(forecast.rows) < _MIN_TRIALS or np.nanmax(abs(forecast.scores)) < 1e-6:
        return None
    return forecast.model, forecast.points[forecast.best_first()]


def importances(space: Space, trials: Sequence[TrialHistory]) -> dict[str, float]:
    """Each searched parameter's share in the variation of the scores, largest first. Empty if unknown.

    It is Sobol's total effect: how far the model's prediction moves when that parameter alone is drawn anew.
    """
    if not (fitted := fit_model(space, _without_a_false_start(trials))):
        return {}
    uniform, others = generator(0).random((2, _IMPORTANCE_POINTS, space.width))
    scores, effects = fitted[0].posterior(space.spread(uniform)).mean, {}
    for name in (name for name, dimension in space.dimensions.items() if dimension.width):
        redrawn = uniform.copy()
        redrawn[:, space.columns[name]] = others[:, space.columns[name]]
        effects[name] = float(np.var(fitted[0].posterior(space.spread(redrawn)).mean - scores))
    total = sum(effects.values())
    return {name: effects[name] / total for name in sorted(effects, key=lambda n: -effects[n]) if total}


def _without_a_false_start(trials: Sequence[TrialHistory]) -> Sequence[TrialHistory]:
    """The scores of the first rung outnumber all others, so they count only if their differences last."""
    starts = Counter(trial.curve[0][0] for trial in trials if len(trial.curve) > 1)
    first = max(starts, key=starts.__getitem__, default=0)
    pairs = [(t.curve[0], t.curve[1]) for t in trials if len(t.curve) > 1 and t.curve[0][0] == first]
    second = mode(step for _, (step, _) in pairs) if pairs else 0
    early, late = np.reshape([(a, b) for (_, a), (step, b) in pairs if step == second], (-1, 2)).T
    if len(late) < 3:
        return trials
    # Differences that grow in proportion do last, if the trials that went on span those of the first rung.
    spread = max(np.var(early), np.var([t.curve[0][1] for t in trials if t.curve and t.curve[0][0] == first]))
    slope = max(1.0, float(np.cov(early, late, bias=True)[0, 1] / (spread or 1)))
    if np.std(late - slope * early) <= _MOST_DRIFT * np.std(late):
        return trials
    later = (replace(t, curve=[point for point in t.curve if point[0] > first]) for t in trials)
    return [trial for trial in later if trial.curve or trial.state != "paused"]


def mixture_effects(space: Space, trials: Sequence[TrialHistory]) -> dict[str, SourceEffect]:
    """By source, or with several mixtures by `name.source`. Empty where there are too few trials."""
    mixtures = {name: d for name, d in space.dimensions.items() if isinstance(d, Mixture)}
    if not mixtures or not (fitted := fit_model(space, _without_a_false_start(trials))):
        return {}
    model, points = fitted
    return {
        source if len(mixtures) == 1 else f"{name}.{source}": _effect(
            model, points[:4], space.columns[name], index
        )
        for name, mixture in mixtures.items()
        for index, source in enumerate(mixture.sources)
    }


def _effect(model: GaussianProcess, points: Array, columns: slice, source: int) -> SourceEffect:
    """Compare equal shares with and without the source, under the other parameters of the best trials."""
    count = columns.stop - columns.start
    pair = np.stack([points, points])
    pair[0, :, columns] = (np.arange(count) != source) / (count - 1)
    pair[1, :, columns] = 1 / count
    effect, std = model.contrast(np.concatenate(pair), np.repeat([1, -1], len(points)) / len(points))
    margin = 1.282 * std
    return SourceEffect(
        effect=effect,
        low=effect - margin,
        high=effect + margin,
        verdict="helped" if effect > margin else "hurt" if effect < -margin else "unclear",
    )


def at_edges(space: Space, params: Params) -> dict[str, Literal["low", "high"]]:
    """The numeric parameters at an end of their range, other than a lower bound of 0."""
    edges: dict[str, Literal["low", "high"]] = {}
    for name, value in params.items():
        dimension = space.dimensions[name]
        if isinstance(dimension, Range):
            low, high = dimension.low, dimension.nearest(dimension.high)
        elif isinstance(dimension, Choice) and dimension.ordered and all(map(is_number, dimension.choices)):
            low, high = dimension.choices[0], dimension.choices[-1]
        else:
            continue
        if dimension.values is not None and len(dimension.values) < 3:
            continue
        position, first, last = (dimension.encode(number)[0] for number in (value, low, high))
        if position <= first + 0.03 and low != 0:
            edges[name] = "low"
        elif position >= last - 0.03:
            edges[name] = "high"
    return edges

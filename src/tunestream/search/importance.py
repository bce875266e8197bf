"""Parameter importances and the effects of sources, estimated with the search's Gaussian process."""

import warnings
from collections.abc import Sequence
from typing import Literal, TypedDict

import numpy as np

from tunestream.search.dimensions import Array, Choice, Range, is_number
from tunestream.search.distributions import distributions_of, to_optuna
from tunestream.search.forecast import Forecast
from tunestream.search.gaussian_process import GaussianProcess
from tunestream.search.history import Params, TrialHistory
from tunestream.search.mixture import Mixture
from tunestream.search.sampler import generator
from tunestream.search.space import Space

__all__ = ["SourceEffect", "at_edges", "fit_model", "importances", "mixture_effects", "to_optuna"]

_MIN_TRIALS = 5
_IMPORTANCE_POINTS = 512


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
    """Each searched parameter's share in the differences between trials, largest first. Empty if unknown.

    Optuna's PED-ANOVA, on the model's predictions at random points. The trials themselves would mislead
    it: they cluster around the leaders in every parameter, whether that parameter matters or not.
    """
    searched = [name for name, dimension in space.dimensions.items() if dimension.width]
    if (
        len(searched) == 1
        and len(trials) >= _MIN_TRIALS
        and len({t.curve[-1][1] for t in trials if t.curve}) > 1
    ):
        return {searched[0]: 1.0}
    if not (fitted := fit_model(space, trials)):
        return {}
    points = space.spread(generator(0).random((_IMPORTANCE_POINTS, space.width)))
    found = _ped_anova(space, points, fitted[0].posterior(points).mean)
    totals = {
        name: sum(found.get(key, 0.0) for key in distributions_of(name, dimension))
        for name, dimension in space.dimensions.items()
        if dimension.width
    }
    total = sum(totals.values())
    return {name: totals[name] / total for name in sorted(totals, key=lambda n: -totals[n])} if total else {}


def _ped_anova(space: Space, points: Array, values: Array) -> dict[str, float]:
    import optuna  # Slow to import.

    from tunestream.search.optuna_sampler import quiet_optuna

    with quiet_optuna(), warnings.catch_warnings(action="ignore"):  # It warns of rarely met conditions.
        study = optuna.create_study(sampler=optuna.samplers.RandomSampler())
        for point, value in zip(points, values.tolist(), strict=True):
            params, distributions = to_optuna(space, space.decode(point))
            study.add_trial(optuna.create_trial(params=params, distributions=distributions, value=value))
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.25)
        return optuna.importance.get_param_importances(study, evaluator=evaluator, normalize=False)


def mixture_effects(space: Space, trials: Sequence[TrialHistory]) -> dict[str, SourceEffect]:
    """By source, or with several mixtures by `name.source`. Empty where there are too few trials."""
    mixtures = {name: d for name, d in space.dimensions.items() if isinstance(d, Mixture)}
    if not mixtures or not (fitted := fit_model(space, trials)):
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

"""Configurations in Optuna's terms. A mixture is one number for each source: `mixture.maths`."""

import json
from typing import Any

from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from tunestream.search.dimensions import Choice, Dimension, Range
from tunestream.search.history import Params
from tunestream.search.mixture import Mixture
from tunestream.search.space import Space


def to_optuna(space: Space, params: Params) -> tuple[dict[str, Any], dict[str, Any]]:
    """The `params` and `distributions` of `optuna.create_trial`."""
    values: dict[str, Any] = {}
    distributions: dict[str, Any] = {}
    for name, value in space.check(params).items():
        dimension = space.dimensions[name]
        distributions |= _distributions_of(name, dimension)
        if isinstance(dimension, Mixture):
            values |= {f"{name}.{source}": share for source, share in value.items()}
        elif isinstance(dimension, Choice):
            values[name] = distributions[name].choices[dimension.index(value)]
        else:
            values[name] = value
    return values, distributions


def suggest_params(space: Space, trial: Any) -> Params:
    """Ask an Optuna trial for each parameter that applies."""

    def suggest(name: str, distribution: Any) -> Any:
        if hasattr(distribution, "choices"):
            return distribution.choices.index(trial.suggest_categorical(name, distribution.choices))
        ask = trial.suggest_int if isinstance(distribution.low, int) else trial.suggest_float
        return ask(name, distribution.low, distribution.high, step=distribution.step, log=distribution.log)

    def pick(name: str, dimension: Dimension) -> Any:
        if not dimension.width:
            return dimension.prior
        drawn = [suggest(*item) for item in _distributions_of(name, dimension).items()]
        if isinstance(dimension, Mixture):
            return dimension.check(
                dict(zip(dimension.sources, drawn if any(drawn) else [1] * len(drawn), strict=True))
            )
        if isinstance(dimension, Choice):
            return dimension.choices[drawn[0]]
        assert isinstance(dimension, Range)
        return dimension.nearest(drawn[0])

    return space.build(pick)


def _distributions_of(name: str, dimension: Dimension) -> dict[str, Any]:
    if isinstance(dimension, Mixture):
        return {f"{name}.{source}": FloatDistribution(0, 1) for source in dimension.sources}
    if isinstance(dimension, Choice):
        return {name: CategoricalDistribution(_categories(dimension))}
    assert isinstance(dimension, Range)
    # Optuna warns of a high that is off the steps, and allows no step on a log scale.
    low, high, log = dimension.low, dimension.nearest(dimension.high), dimension.log
    step = None if log else dimension.step
    if dimension.integer:
        return {name: IntDistribution(int(low), int(high), log, int(step or 1))}
    return {name: FloatDistribution(low, high, log, step)}


def _categories(dimension: Choice) -> list[Any]:
    """Optuna finds a choice by `==`, so where 1, 1.0 or True stand side by side, all are spelled out."""
    scalars = [json.dumps(label) if isinstance(label, list | dict) else label for label in dimension.labels]
    return scalars if len(set(scalars)) == len(scalars) else list(map(repr, dimension.labels))

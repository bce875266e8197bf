"""What mattered in full runs: the parameters' importances, and the effects of sources."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from tunestream.search.dimensions import Array, Choice, Range, is_number
from tunestream.search.full_runs import FullRunModel
from tunestream.search.history import Params, TrialHistory
from tunestream.search.history_table import MAX_DESIGN_SIZE, HistoryTable
from tunestream.search.mixture import Mixture
from tunestream.search.sampler import generator
from tunestream.search.scores import compressed, most_informative
from tunestream.search.space import Space

_MIN_TRIALS, _MIN_FULL_RUNS, _MAX_SCORES, _IMPORTANCE_POINTS = 5, 3, 128, 256
_FAR = 0.2
"""Of the way from the best full run to the worst."""
_MOST_DOUBT = 0.1
"""The share of all importance that the model may expect to have given to the wrong parameters."""


def _fit(space: Space, trials: Sequence[TrialHistory], far: int = 1) -> tuple[FullRunModel, Array] | None:
    """The model and the best full runs' points. None if full runs are few, or under `far` are far behind."""
    if len(trials) < _MIN_TRIALS or sum(trial.state == "finished" for trial in trials) < _MIN_FULL_RUNS:
        return None
    history = HistoryTable.of_trials(space, trials)
    counts, finals = (~np.isnan(history.values)).sum(0), history.values[:, -1]
    # A rung that no trial ended on would count the same trials twice.
    scores = history.values[:, np.append(counts[:-1] > counts[1:], True)]
    # Finalists lie close together, so the first trials say how far behind is far.
    first = scores[np.isfinite(scores[:, 0]), 0]
    typical = np.median(first[:MAX_DESIGN_SIZE]) - first.min()
    for column, rows in zip(scores.T, ~np.isnan(scores.T), strict=True):
        column[rows] = compressed(column[rows], everywhere=True, typical=typical)
    rows = most_informative(scores, _MAX_SCORES)
    if (scores[rows, -1] > _FAR * np.nanmax(scores[rows, -1])).sum() < far:
        return None
    return FullRunModel(space, history.points[rows], scores[rows]), history.points[finals.argsort()[:3]]


def plausible_shares(space: Space, trials: Sequence[TrialHistory], far: int = 1) -> dict[str, Array]:
    """Draws of each parameter's Sobol total effect: how far the score moves when it alone is drawn anew."""
    if not (fitted := _fit(space, trials, far)):
        return {}
    uniform, others = generator(0, 1).random((2, _IMPORTANCE_POINTS, space.width))
    scores, effects = fitted[0](space.spread(uniform)), {}
    for name in (name for name, dimension in space.dimensions.items() if dimension.width):
        redrawn = uniform.copy()
        redrawn[:, space.columns[name]] = others[:, space.columns[name]]
        effects[name] = np.var(fitted[0](space.spread(redrawn)) - scores, axis=0)
    return {name: effect / sum(effects.values()) for name, effect in effects.items()}


def importances(space: Space, trials: Sequence[TrialHistory]) -> dict[str, float]:
    """Each searched parameter's share in the variation of full runs, largest first. Empty if in doubt."""
    shares = plausible_shares(space, trials, far=2)  # One poor run could be blamed on any parameter.
    if sum(abs(draws - draws.mean()).mean() for draws in shares.values()) / 2 > _MOST_DOUBT:
        return {}
    return {name: float(shares[name].mean()) for name in sorted(shares, key=lambda n: -shares[n].mean())}


def mixture_effects(space: Space, trials: Sequence[TrialHistory]) -> dict[str, dict[str, Any]]:
    """By source, or with several mixtures by `name.source`. Empty where there are too few trials."""
    mixtures = {name: d for name, d in space.dimensions.items() if isinstance(d, Mixture)}
    if not mixtures or len(trials) < _MIN_TRIALS:
        return {}
    fitted, unknown = _fit(space, trials), dict.fromkeys(("effect", "low", "high")) | {"verdict": "unclear"}
    return {
        source if len(mixtures) == 1 else f"{name}.{source}": (
            _effect(*fitted, space.columns[name], index) if fitted else unknown
        )
        for name, mixture in mixtures.items()
        for index, source in enumerate(mixture.sources)
    }


def _effect(model: FullRunModel, points: Array, columns: slice, source: int) -> dict[str, Any]:
    """The gain of equal shares over those without the source, at the best trials, and its 80% interval."""
    count, without, equal = columns.stop - columns.start, points.copy(), points.copy()
    without[:, columns], equal[:, columns] = (np.arange(count) != source) / (count - 1), 1 / count
    low, effect, high = np.quantile((model(without) - model(equal)).mean(0), [0.1, 0.5, 0.9]).tolist()
    verdict = "helped" if low > 0 else "hurt" if high < 0 else "unclear"
    return {"effect": effect, "low": low, "high": high, "verdict": verdict}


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

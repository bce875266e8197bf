"""Each base model's best score against its size and against its speed."""

import math
from collections.abc import Callable, Mapping, Sequence

from tunestream import wording
from tunestream.report.html.figure import (
    Figure,
    ScoreScale,
    Trace,
    axis,
    figure,
    literal,
    log_axis,
    tick_label,
)
from tunestream.store.models import short_names
from tunestream.store.records import ModelStanding
from tunestream.store.result import Result, models_of, ranking_of


def model_plots(result: Result) -> dict[str, Figure]:
    """By id."""
    scored = [model for model in models_of(result) if model.validation is not None]
    measures: dict[str, tuple[str, Callable[[ModelStanding], float | None]]] = {
        "model-size": ("parameters", lambda model: model.parameters),
        "model-speed": ("tokens trained a second", lambda model: model.tokens_per_second),
    }
    return {
        name: _plot(result, title, points)
        for name, (title, measure) in measures.items()
        if (points := [(x, model) for model in scored if (x := measure(model))])
    }


def _plot(result: Result, title: str, points: Sequence[tuple[float, ModelStanding]]) -> Figure:
    places, scores = [x for x, _ in points], [model.validation or 0.0 for _, model in points]
    names = short_names(models_of(result))
    traces = [
        _trace(kind, [(x, model) for x, model in points if _kind(result, model) == kind], names)
        for kind in ("finished", "best")
    ]
    low, high = min(places) / 2, max(places) * 2
    x_axis = axis(title, **log_axis(low, high), range=[math.log10(low), math.log10(high)])
    if "tickvals" in x_axis:
        x_axis["ticktext"] = [wording.amount(tick) for tick in x_axis["tickvals"]]
    scale = ScoreScale.around([], maximize=ranking_of(result).maximizes, keep=scores)
    return figure(traces, x_axis, scale.axis(wording.metric_name(result.metric)), showlegend=False)


def _kind(result: Result, model: ModelStanding) -> str:
    return "best" if result.best and model.trial == result.best.trial else "finished"


def _trace(kind: str, points: Sequence[tuple[float, ModelStanding]], names: Mapping[str, str]) -> Trace:
    look = {"symbol": "star", "size": 15} if kind == "best" else {"size": 10}
    return {
        "type": "scatter",
        "mode": "markers+text",
        "x": [x for x, _ in points],
        "y": [model.validation for _, model in points],
        "text": [tick_label(names[model.name]) for _, model in points],
        "textposition": "top center",
        "cliponaxis": False,
        "hovertext": [f"{literal(model.name)}: {wording.score(model.validation)}" for _, model in points],
        "hoverinfo": "text",
        "marker": {"color": f"--{kind}", **look},
    }

"""Each base model's best score against its size and against its speed."""

import math

from tunestream import wording
from tunestream.report.html.figure import Figure, ScoreScale, axis, figure, log_axis, scatter, tick_label
from tunestream.store.models import short_names
from tunestream.store.result import Result, models_of, ranking_of

_MEASURES = {
    "model-size": ("parameters", "parameters"),
    "model-speed": ("tokens_per_second", "tokens trained a second"),
}
_BEST, _OTHER = {"color": "--best", "symbol": "star", "size": 15}, {"color": "--finished", "size": 10}


def model_plots(result: Result) -> dict[str, Figure | None]:
    """By id."""
    return {name: _plot(result, *measure) for name, measure in _MEASURES.items()}


def _plot(result: Result, measure: str, title: str) -> Figure | None:
    models = models_of(result)
    points = [(x, m.validation, m) for m in models if m.validation is not None and (x := getattr(m, measure))]
    if not points:
        return None
    look = {"textposition": "top center", "cliponaxis": False, "hoverinfo": "text+y"}
    names, best = short_names(models), result.best and result.best.trial
    traces = [
        scatter(
            "markers+text",
            [(x, y)],
            text=[tick_label(names[m.name])],
            marker=_BEST if m.trial == best else _OTHER,
            **look,
        )
        for x, y, m in reversed(points)  # The best is drawn on top.
    ]
    low, high = min(x for x, *_ in points) / 2, max(x for x, *_ in points) * 2
    x_axis = axis(title, **log_axis(low, high, wording.amount), range=[math.log10(low), math.log10(high)])
    scale = ScoreScale.around([], maximize=ranking_of(result).maximizes, keep=[y for _, y, _ in points])
    return figure(traces, x_axis, scale.axis(wording.metric_name(result.metric)), showlegend=False)

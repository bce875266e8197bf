"""The plots that sum a study up: importance, the mixture, scores by source, and time."""

import math
from collections.abc import Mapping
from typing import Any

from tunestream import wording
from tunestream.report.html.figure import Figure, axis, figure, literal, tick_label
from tunestream.store.result import Result, conclusion_of, description_of, stored_params
from tunestream.verdict import tables


def _bars(series: Mapping[str, Mapping[str, tuple[float, str]]], colour: str | None = None) -> Figure:
    """Each series maps names to a length and its label. Without `colour`, a series is named after its own."""
    names = list(dict.fromkeys(name for bars in series.values() for name in bars))
    places = {name: index for index, name in enumerate(names)}
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": title,
            "marker": {"color": colour or f"--{title}"},
            "x": [length for length, _ in bars.values()],
            "y": [places[name] for name in bars],
            "text": [label for _, label in bars.values()],
            "textposition": "outside",
            "cliponaxis": False,
            "hovertext": [literal(name) for name in bars],
            "hoverinfo": "text",
            "constraintext": "none",
        }
        for title, bars in series.items()
    ]
    ticks: dict[str, Any] = {
        "tickvals": list(places.values()),
        "ticktext": [tick_label(name) for name in names],
    }
    lengths = [0, *(length for bars in series.values() for length, _ in bars.values())]
    room = 0.28 * (max(lengths) - min(lengths) or 1)
    ends = [min(lengths) - room if min(lengths) < 0 else 0, max(lengths) + room]
    return figure(
        traces,
        axis(visible=False, range=ends, fixedrange=True),
        axis(**ticks, range=[len(names) - 0.5, -0.5], showgrid=False, fixedrange=True, ticklabelstandoff=8),
        height=20 + len(names) * (14 + 17 * len(series)) + (0 if colour else 30),
        showlegend=not colour,
        bargap=0.3,
        barcornerradius=3,
    )


def importances(shares: Mapping[str, float]) -> Figure | None:
    ranked = sorted(shares.items(), key=lambda item: -item[1])
    if len(ranked) < 2 or not ranked[0][1] > 0:
        return None
    return _bars({"importance": {name: (part, f"{part:.0%}") for name, part in ranked}}, "--finished")


def mixture(result: Result) -> Figure | None:
    params, series = stored_params(result), {}
    names = [name for name, entry in (result.space or {}).items() if "mixture" in entry]
    for model in ("default", "best"):
        values = params[result[model].trial] if result[model] else {}
        shares = {
            source if len(names) == 1 else f"{name}: {source}": part
            for name in names
            for source, part in values.get(name, {}).items()
        }
        if not names and model == "best" and result.best:  # The shares were fixed.
            shares = {use.name: use.share for use in tables.source_uses(result) if use.share is not None}
        if len(shares) > 1:
            series[model] = {source: (part, wording.share(part)) for source, part in shares.items()}
    return _bars(series) if series else None


def by_source(result: Result) -> Figure | None:
    series = {
        model: {
            name: (v, wording.score(v)) for name, v in values.items() if v is not None and math.isfinite(v)
        }
        for model, values in tables.by_source(result)[1].items()
    }
    return _bars(series) if series else None


def time_spent(result: Result) -> Figure | None:
    parts = {name: seconds for name, seconds in seconds_by_activity(result).items() if seconds > 0}
    total = sum(parts.values())
    bars = {
        name: (seconds, f"{wording.duration(seconds)}  ({seconds / total:.0%})")
        for name, seconds in parts.items()
    }
    return _bars({"time": bars}, "--finished") if bars else None


def seconds_by_activity(result: Result) -> dict[str, float]:
    """With several workers, their seconds add up to more than the study took."""
    in_segments = sum(segment.seconds for segment in result.segments)
    if described := description_of(result):
        waiting, evaluating = result.wait_seconds or 0, result.eval_seconds or 0
        parts = {
            "starting": described.startup_seconds,
            "training": max(0, result.train_seconds - waiting),
            "waiting for data": waiting,
            "evaluating": evaluating,
            "pausing and resuming": max(0, in_segments - result.train_seconds - evaluating),
            "the verdict": conclusion_of(result).verdict_seconds or 0,
        }
    else:
        in_steps = sum(segment.loop_seconds for segment in result.segments)
        rest = "the rest of the objective" if in_steps else "the objective"
        parts = {"in trial.steps()": in_steps, rest: max(0, in_segments - in_steps)}
    return parts | {"search and the rest": max(0, (result.seconds or 0) - sum(parts.values()))}

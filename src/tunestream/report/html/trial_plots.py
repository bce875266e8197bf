"""The plots in which a point is a trial. A few traces hold all of them, so thousands draw quickly."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from tunestream import wording
from tunestream.config.models import candidate_name
from tunestream.report.html.figure import (
    Figure,
    ScoreScale,
    Trace,
    axis,
    figure,
    log_axis,
    scatter,
    tick_label,
    upright_line,
)
from tunestream.report.html.run_axis import RunAxis
from tunestream.store.result import Result, TrialResult, models_of, ranking_of, scores_of, stored_params
from tunestream.store.trial_result import search_curve
from tunestream.verdict import importance

_KINDS = ("paused", "finished", "default", "best")
"""In the order of drawing. Each is also the name of a colour."""
_SYMBOLS = {"default": "diamond", "best": "star"}
_SIZES = {"paused": 7, "finished": 9, "default": 11, "best": 15}


def kind_of(result: Result, trial: TrialResult) -> str:
    if trial.state == "finished":
        for name in ("best", "default"):
            if result[name] and result[name].trial == trial.number:
                return name
    return trial.state


class TrialPlots:
    """Each point carries its trial's number, from which the page makes the text to show on hover."""

    def __init__(self, result: Result) -> None:
        self._result, self._params = result, stored_params(result)
        self._metric, self._ranking = wording.metric_name(result.metric), ranking_of(result)
        self._kinds = [kind_of(result, trial) for trial in result.trials]
        self._x = RunAxis.of(result)
        self._shrink = 1.0 if len(result.trials) < 300 else 0.6
        self._default = result.default and result.default.value
        self._base = scores_of(result, "base").validation
        self._bases: dict[str | None, float | None] = {m.name: m.base for m in models_of(result)}
        self._bases = self._bases or {None: self._base}
        finished = [trial for trial in result.trials if trial.state == "finished"]
        self._full_runs = {t.number: at for t in finished for at in search_curve(t) if at[0] <= result.steps}

    def _model_of(self, trial: TrialResult) -> str | None:
        return None if None in self._bases else candidate_name(trial.params)

    def _scale(self, values: Sequence[float | None], *keep: float | None) -> ScoreScale:
        scores, kept = [v for v in values if v is not None], [v for v in keep if v is not None]
        return ScoreScale.around(scores, maximize=self._ranking.maximizes, keep=kept)

    def _points(self, kind: str, points: Sequence[tuple[Any, Any, Any]], **more: Any) -> Trace:
        """Each of `points` is x, y and (trial, step, score)."""
        size = _SIZES.get(kind, 8) * (1 if kind in _SYMBOLS else self._shrink)
        marker = {"color": f"--{kind}", "size": size, "symbol": _SYMBOLS.get(kind, "circle")}
        marker |= {"line": {"color": "--card", "width": 1 if size > 6 else 0}} | more.pop("marker", {})
        tips = [tip for *_, tip in points]
        return scatter("markers", points, name=kind, marker=marker, hoverinfo="none", customdata=tips) | more

    def _tip(self, trial: int, step: int, value: float | None) -> list[Any]:
        return [trial, self._x.at(step), wording.score(value)]

    def _scatter(
        self, points: Sequence[tuple[str, Any, int, int, float | None]], scale: ScoreScale
    ) -> list[Trace]:
        """Each of `points` is kind, x, trial, step and score."""
        by_kind: dict[str, list[Any]] = {kind: [] for kind in ("off", "diverged", "failed", *_KINDS)}
        for kind, x, trial, step, value in points:
            shown = scale.holds(value)
            if shown or value is not None or kind in ("diverged", "failed"):
                by_kind[kind if shown or value is None else "off"].append(
                    (x, value if shown else scale.off_scale, self._tip(trial, step, value))
                )
        arrow = {"symbol": "triangle-down" if self._ranking.maximizes else "triangle-up", "color": "--paused"}
        looks: dict[str, dict[str, Any]] = {
            "off": {"name": "off the scale", "marker": arrow},
            "diverged": {"marker": {"symbol": "x"}},
            "failed": {"marker": {"symbol": "square"}},
        }
        return [self._points(kind, found, **looks.get(kind, {})) for kind, found in by_kind.items()]

    def against_budget(self) -> Figure:
        result, loss = self._result, self._ranking.loss
        charges: dict[str | None, float] = {model.name: model.charge for model in models_of(result)}
        costs = (s.cost * charges.get(self._model_of(result.trials[s.trial]), 1) for s in result.segments)
        spent = [cost / result.steps for cost in accumulate(costs)]
        points = []
        leaders: list[tuple[float, float]] = []
        for x, segment in zip(spent, result.segments, strict=True):
            finished = segment.state == "finished"
            kind = self._kinds[segment.trial] if finished else segment.state
            # Scores from early pauses are far worse, and would flatten the line that this plot is for.
            if segment.state != "paused" or not result.best:
                points.append((kind, round(x, 4), segment.trial, segment.stop, segment.value))
            # One that scored better than the winner was refused by the guard, and never led.
            value = segment.value or 0.0
            counts = finished and result.best and loss(value) >= loss(result.best.value)
            if counts and (not leaders or loss(value) < loss(leaders[-1][1])):
                leaders.append((round(x, 4), value))
        scale = self._scale([point[-1] for point in points], self._default, *(value for _, value in leaders))
        leaders += [(spent[-1], value) for _, value in leaders[-1:]]
        look = {"color": "--best", "width": 2.5, "shape": "hv"}
        line = scatter("lines", leaders, name="best so far", hoverinfo="skip", line=look)
        traces = self._scatter(points, scale)
        traces.insert(-3, line)
        x_axis = axis("budget spent, in full runs", range=[0, 1.03 * (spent[-1] or 1)])
        return figure(traces, x_axis, scale.axis(self._metric))

    def curves(self) -> Figure:
        trials, steps = self._result.trials, self._result.steps
        values = [value for trial in trials for _, value in trial.curve]
        finalists = [t for t, kind in zip(trials, self._kinds, strict=True) if kind in _SYMBOLS]
        scale = self._scale(values, *self._bases.values(), *(trial.value for trial in finalists))
        # Every trial starts as its base model.
        origins = {name: [(0, base, None)] for name, base in self._bases.items() if base is not None}
        origin = [point for points in origins.values() for point in points]
        by_kind: dict[str, list[Any]] = {kind: [] for kind in ("failed", "diverged", *_KINDS)}
        for trial, kind in zip(trials, self._kinds, strict=True):
            points = [
                (self._x.at(step), scale.off_scale if y is None else y, self._tip(trial.number, step, y))
                for step, y in trial.curve
                if step > 0
            ]
            if points:
                by_kind[kind] += [*origins.get(self._model_of(trial), ()), *points, (None, None, None)]
        traces = [self._curve(kind, points) for kind, points in by_kind.items()]
        first = min((step for trial in trials for step, _ in trial.curve if step > 0), default=steps)
        is_log = steps >= 10 * first and not origin
        x_axis = axis(self._x.title, **(log_axis(first, steps) if is_log else {}))
        traces.append(self._points("base", origin, marker={"size": 13}))
        return self._x.mark_kept(self._result, figure(traces, x_axis, scale.axis(self._metric)))

    def _curve(self, kind: str, points: list[Any]) -> Trace:
        width = {"best": 3, "default": 2, "finished": 1.6}.get(kind, 1)
        marker: dict[str, Any] = {"size": 10 if kind == "default" else 3 + 1.6 * width, "line": {"width": 0}}
        marker |= {"symbol": {"default": "diamond", "diverged": "x"}.get(kind, "circle")}
        faint = {"opacity": 0.75 * self._shrink} if kind not in _KINDS[1:] else {}
        # From the base to the end in one segment, a solid line would pass for a slow start.
        is_unseen = kind in _SYMBOLS and self._base is not None and len(points) == 3
        line = {"color": f"--{kind}", "width": width, "dash": "dot" if is_unseen else "solid"}
        return self._points(kind, points, mode="lines+markers", line=line, marker=marker, **faint)

    def parameters(self) -> dict[str, Figure]:
        """By title, of full runs only, since short ones may rank otherwise. Each source's share has one."""
        result, plots = self._result, {}
        scale = self._scale([value for _, value in self._full_runs.values()])
        for name in importance.searched(result) if self._full_runs else ():
            entry = result.space[name]
            for source in entry.get("mixture", ()):
                shares = axis(tickformat=".0%", range=[-0.05, 1.05])
                plots[f"{name}: {source}"] = self._parameter(name, lambda v, s=source: v[s], shares, scale)
            if "choices" in entry:
                plots[name] = self._choices(name, entry["choices"], scale)
            elif "low" in entry:
                x_axis = log_axis(entry["low"], entry["high"]) if entry["log"] else {}
                plots[name] = self._parameter(name, lambda value: value, x_axis, scale)
        return plots

    def required(self) -> dict[str, Figure]:
        """By title: the finished trials' scores against each value that is required, with its bounds."""
        finished = [trial for trial in self._result.trials if trial.state == "finished"]
        scale, plots = self._scale([], *(trial.value for trial in finished)), {}
        for name, conditions in self._ranking.describe_require().items():
            points = [
                (self._kinds[trial.number], x, trial.number, trial.step, trial.value)
                for trial in finished
                if isinstance(x := trial.records.get(name), int | float) and math.isfinite(x)
            ]
            rules = (rule for rule in self._ranking.require if rule.name == name)
            bounds = [upright_line(rule.bound, "--failed", "dash") for rule in rules]
            plots[f"{name} {' and '.join(conditions)}"] = figure(
                self._scatter(points, scale), axis(name), scale.axis(), showlegend=False, shapes=bounds
            )
        return plots

    def _choices(self, name: str, choices: list[Any], scale: ScoreScale) -> Figure:
        places = {importance.key(choice): index for index, choice in enumerate(choices)}
        shown = range(0, len(choices), 1 + len(choices) // 16)
        x_axis = axis(
            tickvals=list(shown),
            ticktext=[tick_label(wording.setting(choices[index])) for index in shown],
            range=[-0.5, len(choices) - 0.5],
            showgrid=False,
        )
        return self._parameter(name, lambda value: places[importance.key(value)], x_axis, scale, jitter=0.4)

    def _parameter(
        self, name: str, place: Callable[..., float], x_axis: Figure, scale: ScoreScale, jitter: float = 0
    ) -> Figure:
        points = []
        for trial, params, kind in zip(self._result.trials, self._params, self._kinds, strict=True):
            if name in params:
                # Multiples of the golden ratio spread evenly, however many there are.
                x = place(params[name]) + round(jitter * ((trial.number * 0.618 + 0.5) % 1 - 0.5), 3)
                points.append((kind, x, trial.number, *self._full_runs.get(trial.number, (trial.step, None))))
        return figure(self._scatter(points, scale), x_axis, scale.axis(), showlegend=False)

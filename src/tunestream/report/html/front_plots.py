"""With several objectives: the finished trials in each pair of them, and the Pareto front."""

import math
from itertools import combinations

from tunestream import wording
from tunestream.report.html.figure import Figure, axis, figure, log_axis, scatter
from tunestream.store.result import Result, ranking_of

_LOOKS = {"finished": ("--paused", 8), "front": ("--best", 11)}


def front_plots(result: Result) -> dict[str, Figure]:
    """By title."""
    pairs = combinations(ranking_of(result).objectives, 2)
    return {f"{y} against {x}": _plot(result, x, y) for y, x in pairs if result.front}


def _plot(result: Result, x: str, y: str) -> Figure:
    ranking, front = ranking_of(result), {entry.trial for entry in result.front}
    trials = [
        trial
        for trial in result.trials
        if trial.state == "finished" and all(map(math.isfinite, ranking.other_losses(trial.records)))
    ]
    trials.sort(key=lambda trial: trial.records[x])
    traces = []
    for name, (colour, size) in _LOOKS.items():
        own = [trial for trial in trials if (trial.number in front) == (name == "front")]
        # The line bounds what the front dominates.
        line = {"color": colour, "width": 1.5, "shape": "hv" if ranking.objectives[x] == "minimize" else "vh"}
        traces.append(
            scatter(
                "lines+markers" if name == "front" and len(ranking.objectives) == 2 else "markers",
                [(trial.records[x], trial.records[y]) for trial in own],
                name=name,
                marker={"color": colour, "size": size},
                line=line,
                hoverinfo="none",
                customdata=[[trial.number, trial.step, wording.score(trial.value)] for trial in own],
            )
        )
    axes = []
    for name in (x, y):
        low, high = (end(trial.records[name] for trial in trials) for end in (min, max))
        axes.append(axis(name, **(log_axis(low, high) if 0 < 30 * low < high else {})))
    return figure(traces, *axes)

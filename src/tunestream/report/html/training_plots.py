"""The training loss, gradient norm and learning rate of fine-tuning trials, and a task's own series."""

from tunestream.report.html.figure import Figure, ScoreScale, Trace, axis, figure, scatter
from tunestream.report.html.run_axis import RunAxis
from tunestream.report.html.trial_plots import kind_of
from tunestream.store.result import Result, ranked_trials
from tunestream.store.trial_result import TrialResult, series_of

_MOST_TRIALS = 30
TITLES = {
    "loss": "training loss",
    "grad_norm": "gradient norm, before clipping",
    "answer_tokens": "tokens in an answer",
    "flat_groups": "share of groups whose rewards don't differ",
}


def training_plots(result: Result) -> dict[str, Figure]:
    """By id. The leading trials and the default are drawn."""
    ranked = enumerate(ranked_trials(result))
    trials = [t for place, t in ranked if t.history and (place < _MOST_TRIALS or not t.number)]
    x, plots = RunAxis.of(result), {}
    for name in series_of(trials[0].history[0]) if trials else ():
        values = [point[name] for trial in trials for point in trial.history]
        shown = [point[name] for point in trials[0].history]
        y_axis = (
            ScoreScale.around(values, maximize=False, keep=shown).axis()
            if name in ("loss", "grad_norm")
            else axis(rangemode="tozero")
        )
        # The winner may be the default trained on, whose first stretch it shares: draw the default last.
        ordered = sorted(trials, key=lambda trial: {"best": 1, "default": 2}.get(kind_of(result, trial), 0))
        traces = [_line(result, trial, name, x) for trial in ordered]
        plots[f"training-{name}"] = x.mark_kept(
            result, figure(traces, axis(x.title), y_axis, showlegend=False)
        )
    return plots


def _line(result: Result, trial: TrialResult, name: str, x: RunAxis) -> Trace:
    kind = kind_of(result, trial)
    leads = kind in ("best", "default")
    points = [(x.at(point["step"]), point[name]) for point in trial.history]
    look = {"opacity": 1 if leads else 0.5, "line": {"color": f"--{kind}", "width": 1.5 if leads else 1}}
    return scatter("lines", points, name=f"trial {trial.number}", hoverinfo="name+y", **look)
